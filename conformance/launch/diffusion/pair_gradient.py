"""Computes the gradient that one GRPO step of a launch should have, from the weights of that moment.

Beyond what `judging.pairs` does for any step, a launch clips the norm, may recompute its old log-probs, and is asked
which of its options make a difference.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

from trainconform.conformance.judging import blame, tolerance
from trainconform.conformance.judging.pairs import ExpectedOfPairs, PairOracle
from trainconform.conformance.launch.declaring import label
from trainconform.conformance.launch.diffusion.clipped_gradient import ClippedGradient, switched_on, with_option_off
from trainconform.conformance.launch.diffusion.scores import scores
from trainconform.contract.data import Rollout
from trainconform.contract.formulas import Formula
from trainconform.contract.launches import RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.contract.observation import Observation, Step, pairs_of
from trainconform.contract.policies import Launch
from trainconform.contract.recipe import Recipe
from trainconform.fixtures import oracle
from trainconform.objective import ScoredPair
from trainconform.reference.gradient import Score, Scorer
from trainconform.reference.objectives import pairs
from trainconform.reference.objectives.pairs import edges
from trainconform.reference.update import clipped_by_norm
from trainconform.reports.figures import Figure

GRPO_SETTINGS = ("clip_range", "advantage_limit", "kl_beta", "max_grad_norm", "recomputes_old_log_probs")
"""The settings that bear on the gradient, and that an option can switch off."""
_MOST_PAIRS_BLAMED = 64


class _BatchingOracle(PairOracle):
    """Scores the pairs in batches, and differentiates the whole step in one backward pass."""

    def __init__(
        self,
        scorer: Scorer,
        members: Mapping[int, float],
        formulas: Formulas,
        seen: Observation[Rollout],
        first_scorer: Scorer,
    ) -> None:
        """`first_scorer` has the weights from before the rollout's first step, which give recomputed old log-probs."""
        super().__init__(scorer, members, formulas)
        self._seen = seen
        self._recipe = seen.recipe
        self._pairs = pairs_of(seen.samples)
        self._first_scorer = first_scorer
        self._scores = scores(scorer, seen, members)

    def under(self, recipe: Recipe, formulas: Formulas) -> _BatchingOracle:
        """Returns the oracle for another loss on the same forwards."""
        variant = copy.copy(self)
        variant._recipe = recipe
        variant.formulas = formulas
        return variant

    @cached_property
    def _first_scores(self) -> Mapping[int, Score]:
        if self.scorer == self._first_scorer:
            return self._scores
        with torch.no_grad():
            return scores(self._first_scorer, self._seen, self.members)

    def _as_pair(self, number: int, score: Score) -> ScoredPair:
        sample, step = self._pairs[number]
        old = self._first_scores[number].log_prob if self._recipe.recomputes_old_log_probs else sample.log_probs[step]
        return score.pair(old.item(), sample.advantage, self._recipe)

    def scored(self, number: int) -> ScoredPair:
        return self._as_pair(number, self._scores[number])

    def scored_apart(self, numbers: Collection[int]) -> dict[int, ScoredPair]:
        fresh_scores = scores(self.scorer, self._seen, numbers)
        return {number: self._as_pair(number, score) for number, score in fresh_scores.items()}

    def step_gradient(self, held_at: Mapping[int, float], terms: tuple[str, ...] | None = None) -> torch.Tensor:
        losses = [
            weight * pairs.loss(edges.at_log_ratio(self.scored(number), held_at.get(number)), self.formulas, terms)
            for number, weight in self.members.items()
        ]
        # The division comes after the backward pass, since in fp16 the gradient of the mean would underflow.
        return self.scorer.model.gradient(torch.stack(losses).sum()) / len(losses)


def _pair_weights(step: Step, policy: Launch) -> dict[int, float]:
    """Returns the weight of each pair of the step, where 1 is its weight in a plain mean over the step."""
    weights = dict.fromkeys(sorted(step.members), 1.0)
    if policy.zero_advantages == "left-out":
        # Such a trainer's micro-batches differ in size, and it takes the mean of their means.
        batches = [rows for forward in step.forwards if (rows := forward.positive_rows)]
        weights |= {row: len(weights) / len(batches) / len(rows) for rows in batches for row in rows if row is not None}
    return weights


class ExpectedInLaunch(ExpectedOfPairs):
    """The oracle takes the same pairs into the step as the trainer did."""

    _exact_oracle: _BatchingOracle

    def __init__(
        self,
        seen: Observation[Rollout],
        number: int,
        run: RunSeen,
        flags: Mapping[str, str],
        previous_gradient: torch.Tensor | None,
    ) -> None:
        """`flags` names the option behind each setting. `previous_gradient` is the trainer's, in the step before."""
        step = seen.steps[number]
        members = _pair_weights(step, run.declared.policy(Launch))
        scorers, first_scorers = (
            oracle.exact_and_rounded_scorers(seen.recipe, run.declared, weights, seen.device, run.checkpoint)
            for weights in (step.weights, seen.weights)
        )
        exact_oracle, rounded_oracle = (
            _BatchingOracle(scorer, members, run.declared.objective_file.of_pairs, seen, first_scorer)
            for scorer, first_scorer in zip(scorers, first_scorers, strict=True)
        )
        super().__init__(seen, number, exact_oracle, rounded_oracle)
        self._recipe = seen.recipe
        self._flags = flags
        self._previous_gradient = previous_gradient
        self._margin = tolerance.MARGINS[seen.recipe.precision]
        self.drift = tolerance.DRIFTS[seen.recipe.precision]
        self._choose_sides()

    def _edge_near(self, number: int) -> edges.Edge | None:
        slack = self._margin.multiple * max(self._log_ratio_noise(number), self._margin.floor)
        return edges.edge_within(slack, self._exact_oracle.scored(number), self._formulas)

    @cached_property
    def _least_scale(self) -> float:
        """A quarter of one pair's share. If all pairs are flat, the right gradient is 0 and gives errors no scale."""
        for number in self.members:
            pair = self._exact_oracle.scored(number)
            if pair.advantage and not edges.is_flat(edges.released(pair, self._formulas), self._formulas):
                return min(float(self._policy_share([number]).norm()) / 4, self._recipe.max_grad_norm)
        return 1e-6

    @property
    def gradient(self) -> ClippedGradient:
        max_norm = self._recipe.max_grad_norm
        return ClippedGradient(
            self._exact_sum, self._rounded_sum, max_norm, least_scale=self._least_scale, margin=self._margin
        )

    def compare(self, gradient: torch.Tensor, against: torch.Tensor | None = None) -> tolerance.Comparison:
        return self.gradient.compare(gradient, against)

    def clipped_ends(self) -> set[str]:
        """Returns the ends of the clip range, "lower" and "upper", that some pair is plainly beyond."""
        ends = set()
        for number in self.members:
            if number not in self._edges and self._is_flat(number):
                pair = self._exact_oracle.scored(number)
                if not edges.is_flat(edges.unclipped(pair), self._formulas):
                    ends.add("upper" if pair.ratio > 1 else "lower")
        return ends

    def _without_setting(self, setting: str) -> torch.Tensor:
        """Returns the gradient as it would be with this setting's option switched off."""
        if setting == "max_grad_norm":
            return self._exact_sum
        # Without the recomputing the ratios change, so the sides that were chosen do not apply.
        held_at = {} if setting == "recomputes_old_log_probs" else self._sides
        variant = self._exact_oracle.under(with_option_off(self._recipe, setting), self._formulas)
        return clipped_by_norm(variant.step_gradient(held_at), self._recipe.max_grad_norm)

    def _without_formula(self, formula: Formula) -> torch.Tensor:
        """Returns the gradient as it would be if this term or weight were not declared."""
        variant = self._exact_oracle.under(self._recipe, self._formulas.without(formula))
        return clipped_by_norm(variant.step_gradient(self._sides), self._recipe.max_grad_norm)

    def is_moved_by_setting(self, setting: str) -> bool:
        return self.gradient.is_far_from(self._without_setting(setting))

    def is_moved_by_formula(self, formula: Formula) -> bool:
        return self.gradient.is_far_from(self._without_formula(formula))

    def _gradients_without(self) -> Iterator[tuple[str, torch.Tensor]]:
        for setting in switched_on(self._recipe, GRPO_SETTINGS):
            yield self._flags.get(setting, setting), self._without_setting(setting)
        for formula in self._formulas:
            if formula.terms:
                yield label(formula), self._without_formula(formula)

    def _items_to_blame(self) -> tuple[str, dict[int, list[int]]]:
        """Returns what kind of item gets a weight in the fit, and each item's pairs.

        The items are single pairs in a small step. In a large step that would take minutes, so each sample stands for
        its unclipped pairs.
        """
        if len(self.members) <= _MOST_PAIRS_BLAMED:
            return "pair", {number: [number] for number in self.members}
        sample_of_pair = [index for index, sample in enumerate(self.seen.samples) for _ in sample.steps or ()]
        by_sample = defaultdict(list)
        for number in self.members:
            is_clipped = self._exact_oracle.scored(number).advantage and self._is_flat(number)
            if not is_clipped:
                by_sample[sample_of_pair[number]].append(number)
        return "sample", by_sample

    def blame(self, gradient: torch.Tensor) -> tuple[str, list[Figure]]:
        expected = self.gradient
        if omission := expected.blame_omission(gradient, self._gradients_without()):
            return omission, []
        stale_terms = []
        if self._previous_gradient is not None and self._previous_gradient.shape == expected.exact.shape:
            stale_terms.append(blame.Term("the gradient of the step before", self._previous_gradient, 0.0))
        unit, items = self._items_to_blame()
        fitted = self._fit(gradient, items, unit, expected.factor, stale_terms)
        return (fitted.describe(), [fitted.weights]) if fitted else ("", [])
