"""Computes the gradient that one GRPO step of a diffusion launch should have, from the weights of that moment.

The loss is the mean over the step's pairs, where a pair is one denoising step of one sample. The base classes in
`judging.pairs` hold what applies to any GRPO step. This module adds what a whole launch needs: it clips the norm, can
recompute the old log-probs, and tells which options make a difference to the gradient.

An **edge** is a ratio at which a pair's gradient jumps, such as an end of the clip range. Rounding may put a pair on
either **side** of it, so the oracle holds such a pair at a log-ratio on the trainer's side. A pair is **flat** if its
policy term has no gradient, because it is clipped or its advantage is 0.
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
# In a step with more pairs than this, a wrong gradient is traced to samples and not to single pairs.
_MOST_PAIRS_BLAMED = 64


class _BatchingOracle(PairOracle):
    """Scores the pairs in batches, and differentiates the whole step in one backward pass."""

    def __init__(
        self,
        scorer: Scorer,
        members: Mapping[int, float],
        formulas: Formulas,
        observation: Observation[Rollout],
        first_scorer: Scorer,
    ) -> None:
        """`first_scorer` has the weights from before the rollout's first step, which give recomputed old log-probs."""
        super().__init__(scorer, members, formulas)
        self._observation = observation
        self._recipe = observation.recipe
        self._pairs = pairs_of(observation.samples)
        self._first_scorer = first_scorer
        self._scores = scores(scorer, observation, members)

    def with_loss(self, recipe: Recipe, formulas: Formulas) -> _BatchingOracle:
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
            return scores(self._first_scorer, self._observation, self.members)

    def _as_pair(self, pair_number: int, score: Score) -> ScoredPair:
        sample, denoising_step = self._pairs[pair_number]
        old_log_prob = (
            self._first_scores[pair_number].log_prob
            if self._recipe.recomputes_old_log_probs
            else sample.log_probs[denoising_step]
        )
        return score.pair(old_log_prob.item(), sample.advantage, self._recipe)

    def scored(self, pair_number: int) -> ScoredPair:
        return self._as_pair(pair_number, self._scores[pair_number])

    def scored_apart(self, pair_numbers: Collection[int]) -> dict[int, ScoredPair]:
        fresh_scores = scores(self.scorer, self._observation, pair_numbers)
        return {pair_number: self._as_pair(pair_number, score) for pair_number, score in fresh_scores.items()}

    def step_gradient(self, held_at: Mapping[int, float], terms: tuple[str, ...] | None = None) -> torch.Tensor:
        losses = [
            weight
            * pairs.loss(edges.at_log_ratio(self.scored(pair_number), held_at.get(pair_number)), self.formulas, terms)
            for pair_number, weight in self.members.items()
        ]
        # The division comes after the backward pass, since in fp16 the gradient of the mean would underflow.
        return self.scorer.model.gradient(torch.stack(losses).sum()) / len(losses)


def _pair_weights(step: Step, policy: Launch) -> dict[int, float]:
    """Returns the weight of each pair of the step, where 1 is its weight in a plain mean over the step."""
    weights = dict.fromkeys(sorted(step.members), 1.0)
    if policy.zero_advantages == "left-out":
        # A trainer that leaves out samples with an advantage of 0 has micro-batches of different sizes. It takes the
        # mean of their means, so a pair in a small micro-batch weighs more.
        batches = [rows for forward in step.forwards if (rows := forward.positive_rows)]
        pair_count = len(weights)
        weights |= {
            pair: pair_count / len(batches) / len(batch) for batch in batches for pair in batch if pair is not None
        }
    return weights


class ExpectedInLaunch(ExpectedOfPairs):
    """The gradient that one optimizer step should have, and the means to explain a wrong one.

    The oracle takes the same pairs into the step as the trainer did. `launch.trains-once` judges that choice of pairs.
    """

    _exact_oracle: _BatchingOracle

    def __init__(
        self,
        observation: Observation[Rollout],
        step_number: int,
        run: RunSeen,
        flags: Mapping[str, str],
        previous_gradient: torch.Tensor | None,
    ) -> None:
        """`flags` names the option behind each setting. `previous_gradient` is the trainer's, in the step before."""
        step = observation.steps[step_number]
        pair_weights = _pair_weights(step, run.declared.policy(Launch))
        scorers, first_scorers = (
            oracle.exact_and_rounded_scorers(
                observation.recipe, run.declared, weights, observation.device, run.checkpoint
            )
            for weights in (step.weights, observation.weights)
        )
        exact_oracle, rounded_oracle = (
            _BatchingOracle(scorer, pair_weights, run.declared.objective_file.of_pairs, observation, first_scorer)
            for scorer, first_scorer in zip(scorers, first_scorers, strict=True)
        )
        super().__init__(observation, step_number, exact_oracle, rounded_oracle)
        self._recipe = observation.recipe
        self._flags = flags
        self._previous_gradient = previous_gradient
        self._margin = tolerance.MARGINS[observation.recipe.precision]
        self.drift = tolerance.DRIFTS[observation.recipe.precision]
        self._choose_sides()

    def _edge_near(self, pair_number: int) -> edges.Edge | None:
        slack = self._margin.multiple * max(self._log_ratio_noise(pair_number), self._margin.floor)
        return edges.edge_within(slack, self._exact_oracle.scored(pair_number), self._formulas)

    @cached_property
    def _least_scale(self) -> float:
        """The least norm that errors are measured against, which is a quarter of one pair's share of the gradient.

        If all pairs are flat, the right gradient is 0, and an error relative to it would mean nothing.
        """
        for pair_number in self.members:
            pair = self._exact_oracle.scored(pair_number)
            if pair.advantage and not edges.is_flat(edges.released(pair, self._formulas), self._formulas):
                return min(float(self._policy_share([pair_number]).norm()) / 4, self._recipe.max_grad_norm)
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
        for pair_number in self.members:
            if pair_number not in self._edges and self._is_flat(pair_number):
                pair = self._exact_oracle.scored(pair_number)
                if not edges.is_flat(edges.unclipped(pair), self._formulas):
                    ends.add("upper" if pair.ratio > 1 else "lower")
        return ends

    def _without_setting(self, setting: str) -> torch.Tensor:
        """Returns the gradient as it would be with this setting's option switched off."""
        if setting == "max_grad_norm":
            return self._exact_sum
        # Other old log-probs give other ratios, so the sides that were chosen for pairs near an edge do not apply.
        held_at = {} if setting == "recomputes_old_log_probs" else self._sides
        variant = self._exact_oracle.with_loss(with_option_off(self._recipe, setting), self._formulas)
        return clipped_by_norm(variant.step_gradient(held_at), self._recipe.max_grad_norm)

    def _without_formula(self, formula: Formula) -> torch.Tensor:
        """Returns the gradient as it would be if this term or weight were not declared."""
        variant = self._exact_oracle.with_loss(self._recipe, self._formulas.without(formula))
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
            return "pair", {pair_number: [pair_number] for pair_number in self.members}
        sample_of_pair = [index for index, sample in enumerate(self.seen.samples) for _ in sample.steps or ()]
        by_sample = defaultdict(list)
        for pair_number in self.members:
            is_clipped = self._exact_oracle.scored(pair_number).advantage and self._is_flat(pair_number)
            if not is_clipped:
                by_sample[sample_of_pair[pair_number]].append(pair_number)
        return "sample", by_sample

    def blame(self, gradient: torch.Tensor) -> tuple[str, list[Figure]]:
        """Explains a wrong gradient, in words and figures.

        It first tries whether the trainer ignored one option or formula. Otherwise it fits the weight that the trainer
        gave to each pair, and to the gradient of the step before, which should have been cleared.
        """
        expected = self.gradient
        if omission := expected.blame_omission(gradient, self._gradients_without()):
            return omission, []
        stale_terms = []
        if self._previous_gradient is not None and self._previous_gradient.shape == expected.exact.shape:
            stale_terms.append(blame.Term("the gradient of the step before", self._previous_gradient, right_weight=0.0))
        unit, items = self._items_to_blame()
        fitted = self._fit(gradient, items, unit, scale=expected.factor, further_terms=stale_terms)
        return (fitted.describe(), [fitted.weights]) if fitted else ("", [])
