"""Computes the gradient that one step of a launch should have, from its rewards and the weights of that moment."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from trainconform.conformance.judging import blame, tolerance
from trainconform.conformance.judging.expected import Expected
from trainconform.conformance.judging.sides import sides_taken
from trainconform.conformance.launch.declaring import label
from trainconform.conformance.launch.diffusion.scores import scores
from trainconform.contract.data import Rollout
from trainconform.contract.formulas import POLICY, Formula
from trainconform.contract.launches import RunSeen, Update
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.contract.observation import Observation, Step, Weights, pairs_of
from trainconform.contract.policies import Launch
from trainconform.contract.recipe import Recipe
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.families.base import dtype_of
from trainconform.fixtures.sweeps.trial import Violation
from trainconform.objective import ScoredPair
from trainconform.reference.gradient import Score
from trainconform.reference.objectives import pairs
from trainconform.reference.objectives.pairs import edges
from trainconform.reference.update import clipped_by_norm
from trainconform.reports.figures import Figure

# What each setting is when its option is off.
SWITCHED_OFF: dict[str, object] = {
    "clip_range": math.inf,
    "advantage_limit": math.inf,
    "kl_beta": 0.0,
    "max_grad_norm": math.inf,
    "recomputes_old_log_probs": False,
}
# An option counts as judged only if switching it off moves the gradient by more than this many tolerances.
LEAST_EFFECT = 10
_MOST_PAIRS_BLAMED = 64


class _Oracle:
    """The oracle's scores and gradient for the pairs of one step, in one dtype."""

    def __init__(
        self,
        seen: Observation[Rollout],
        weights: Weights,
        members: Mapping[int, float],
        run: RunSeen,
        dtype: torch.dtype,
    ) -> None:
        self._seen, self._pairs, self._members = seen, pairs_of(seen.samples), members
        self.scorer, self._at_the_start = (
            oracle.scorer(seen.recipe, run.declared, at_weights, dtype, seen.device, run.checkpoint)
            for at_weights in (weights, seen.weights)
        )
        self.scores = scores(self.scorer, seen, members)

    @cached_property
    def _recomputed(self) -> Mapping[int, Score]:
        with torch.no_grad():
            return (
                self.scores
                if self.scorer == self._at_the_start
                else scores(self._at_the_start, self._seen, self._members)
            )

    def scored(self, number: int, recipe: Recipe, score: Score | None = None) -> ScoredPair:
        sample, step = self._pairs[number]
        old = self._recomputed[number].log_prob if recipe.recomputes_old_log_probs else sample.log_probs[step]
        return (score or self.scores[number]).pair(old.item(), sample.advantage, recipe)

    def gradient(
        self, recipe: Recipe, formulas: Formulas, held_at: Mapping[int, float], terms: Collection[str] | None = None
    ) -> torch.Tensor:
        """Gives the gradient before its norm is clipped. `held_at` has the log-ratios of the pairs on an edge."""
        losses = [
            share * pairs.loss(edges.at_log_ratio(self.scored(number, recipe), held_at.get(number)), formulas, terms)
            for number, share in self._members.items()
        ]
        # The division comes after the backward pass, since in fp16 the gradient of the mean would underflow.
        return self.scorer.model.gradient(torch.stack(losses).sum()) / len(losses)


def _pair_weights(step: Step, policy: Launch) -> dict[int, float]:
    """Gives the weight of each pair of the step, where 1 is its weight in a plain mean over the step."""
    members = dict.fromkeys(sorted(step.members), 1.0)
    if policy.zero_advantages == "left-out":
        batches = [rows for forward in step.forwards if (rows := forward.positive_rows)]
        members |= {row: len(members) / len(batches) / len(rows) for rows in batches for row in rows if row is not None}
    return members


class ExpectedInLaunch(Expected):
    def __init__(
        self,
        seen: Observation[Rollout],
        number: int,
        run: RunSeen,
        flags: Mapping[str, str],
        gradient_before: torch.Tensor | None,
    ) -> None:
        """The oracle takes the same pairs into the step as the trainer did."""
        super().__init__(seen, number)
        declared = run.declared
        self._recipe, self._flags, self._gradient_before = seen.recipe, flags, gradient_before
        self._members = _pair_weights(self.step, declared.policy(Launch))
        self._margin, self.drift = tolerance.MARGINS[seen.recipe.precision], tolerance.DRIFTS[seen.recipe.precision]
        self._exactly, self._rounding = (
            _Oracle(seen, self.step.weights, self._members, run, dtype)
            for dtype in (torch.float64, dtype_of(seen.recipe.precision))
        )
        self._formulas = declared.objective_file.of_pairs
        self._scored = {number: self._exactly.scored(number, self._recipe) for number in self._members}
        self._edges = {number: edge for number in self._members if (edge := self._edge_near(number))}
        self._sides = {number: self._scored[number].log_ratio.item() for number in self._edges}
        """For each pair on an edge, the log-ratio at which the oracle holds it."""
        self._whole = self._exactly.gradient(self._recipe, self._formulas, self._sides)
        if self._edges and not self.compare(got := self.step.gradients[0]).holds and got.isfinite().all():
            self._sides = sides_taken(got, self._whole, self._edges, self._change)
            self._whole = self._exactly.gradient(self._recipe, self._formulas, self._sides)
            del self._rounded

    def _edge_near(self, number: int) -> edges.Edge | None:
        """Gives the edge, such as a clip's, that lies within rounding of the pair. It may count on either side."""
        pair, rounded = self._scored[number], self._rounding.scored(number, self._recipe)
        noise = abs(pair.log_ratio.item() - rounded.log_ratio.item())
        return edges.edge_within(self._margin.multiple * max(noise, self._margin.floor), pair, self._formulas)

    def _held(self, number: int, pair: ScoredPair) -> ScoredPair:
        return edges.at_log_ratio(pair, self._sides.get(number))

    @cached_property
    def _flat(self) -> set[int]:
        """The pairs whose policy term has no gradient."""
        return {n for n, pair in self._scored.items() if edges.is_flat(self._held(n, pair), self._formulas)}

    @property
    def clipped_ends(self) -> set[str]:
        """The ends of the clip range that some pair is plainly beyond."""
        flat = (self._scored[number] for number in self._flat - self._edges.keys())
        clipped = (pair for pair in flat if not edges.is_flat(edges.unclipped(pair), self._formulas))
        return {"upper" if pair.ratio > 1 else "lower" for pair in clipped}

    def _gradient_of(
        self, numbers: Collection[int], loss_of: Callable[[int, ScoredPair], torch.Tensor]
    ) -> torch.Tensor:
        """Gives what a loss of these pairs adds to the step. They are scored afresh, so that no other is run again."""
        scorer = self._exactly.scorer
        total = sum(
            self._members[number] * loss_of(number, self._exactly.scored(number, self._recipe, score))
            for number, score in scores(scorer, self.seen, numbers).items()
        )
        return scorer.model.gradient(torch.as_tensor(total)) / len(self._members)

    def _change(self, number: int, log_ratio: float) -> torch.Tensor:
        """Gives what is added to the gradient if a pair on an edge is held at another log-ratio."""
        if log_ratio == self._sides[number]:
            return torch.zeros_like(self._whole)

        def difference(number: int, pair: ScoredPair) -> torch.Tensor:
            moved, held = edges.at_log_ratio(pair, log_ratio), self._held(number, pair)
            return pairs.loss(moved, self._formulas) - pairs.loss(held, self._formulas)

        return self._gradient_of([number], difference)

    def _share(self, numbers: Collection[int]) -> torch.Tensor:
        """Gives what the policy terms of these pairs add to the gradient if they are not clipped.

        An advantage of 0 counts as 1, so that `blame` can tell if the trainer gave such a pair any weight.
        """

        def policy_term(number: int, pair: ScoredPair) -> torch.Tensor:
            counting = edges.released(pair, self._formulas) if number in self._flat else self._held(number, pair)
            return pairs.loss(counting, self._formulas, [POLICY])

        return self._gradient_of(numbers, policy_term)

    @cached_property
    def _rounded(self) -> torch.Tensor:
        """The oracle's gradient in the trainer's dtype.

        Its norm is clipped without torch's epsilon, so that the tolerance covers a trainer with that epsilon or
        without.
        """
        whole = self._rounding.gradient(self._recipe, self._formulas, self._sides)
        return clipped_by_norm(whole, self._recipe.max_grad_norm, eps=0)

    @property
    def exact(self) -> torch.Tensor:
        return clipped_by_norm(self._whole, self._recipe.max_grad_norm)

    @property
    def is_clipped_by_norm(self) -> bool:
        return float(self._whole.norm()) > self._recipe.max_grad_norm

    @cached_property
    def _least_scale(self) -> float:
        """A floor for the scale of errors. The right gradient is zero if all pairs are clipped or at advantage 0."""
        live = (
            number
            for number, pair in self._scored.items()
            if pair.advantage and not edges.is_flat(edges.released(pair, self._formulas), self._formulas)
        )
        first = next(live, None)
        return 1e-6 if first is None else min(float(self._share([first]).norm()) / 4, self._recipe.max_grad_norm)

    def compare(self, gradient: torch.Tensor, against: torch.Tensor | None = None) -> tolerance.Comparison:
        return tolerance.compare(
            gradient, self.exact, self._rounded, self._margin, against=against, least_scale=self._least_scale
        )

    def _without(self, setting: str) -> torch.Tensor:
        recipe = replace(self._recipe, **{setting: SWITCHED_OFF[setting]})  # type: ignore[arg-type]
        # Without the recomputing the ratios are others, so that the sides which were found do not apply.
        held_at = {} if setting == "recomputes_old_log_probs" else self._sides
        whole = self._whole if setting == "max_grad_norm" else self._exactly.gradient(recipe, self._formulas, held_at)
        return clipped_by_norm(whole, recipe.max_grad_norm)

    def differs_from(self, gradient: torch.Tensor) -> bool:
        return self.compare(gradient).share > LEAST_EFFECT

    def is_moved_by(self, setting: str) -> bool:
        """Whether the option changes this step's gradient by far more than the tolerance."""
        return self.differs_from(self._without(setting))

    def without_formula(self, formula: Formula) -> torch.Tensor:
        """Gives the gradient as it would be if this term or weight were not declared."""
        whole = self._exactly.gradient(self._recipe, self._formulas.without(formula), self._sides)
        return clipped_by_norm(whole, self._recipe.max_grad_norm)

    def _units(self) -> tuple[str, dict[int, list[int]]]:
        """Gives the units that blame is fitted on, each with its pairs.

        These are single pairs in a small step. In a large step that would take minutes, so each sample stands for its
        unclipped pairs.
        """
        if len(self._members) <= _MOST_PAIRS_BLAMED:
            return "pair", {number: [number] for number in self._members}
        owners = [at for at, sample in enumerate(self.seen.samples) for _ in sample.steps or ()]
        by_sample, clipped = defaultdict(list), {number for number in self._flat if self._scored[number].advantage}
        for number in self._members.keys() - clipped:
            by_sample[owners[number]].append(number)
        return "sample", by_sample

    def _other_terms(self, scale: float) -> Iterator[tuple[str, torch.Tensor, float]]:
        for term in (term for term in pairs.names(self._recipe, self._formulas) if term != POLICY):
            gradient = self._exactly.gradient(self._recipe, self._formulas, self._sides, [term])
            yield f"the {term} term", scale * gradient, 1.0
        if self._gradient_before is not None and self._gradient_before.shape == self.exact.shape:
            yield "the gradient of the step before", self._gradient_before, 0.0

    def blame(self, gradient: torch.Tensor) -> tuple[str, list[Figure]]:
        for setting in switched_on(self._recipe):
            if self.compare(gradient, against=self._without(setting)).holds:
                return f"it is the gradient without {self._flags.get(setting, setting)}", []
        for formula in (formula for formula in self._formulas if formula.terms):
            if self.compare(gradient, against=self.without_formula(formula)).holds:
                return f"it is the gradient without {label(formula)}", []
        scale = float(self.exact.norm() / self._whole.norm()) if self.is_clipped_by_norm else 1.0
        kind, units = self._units()
        shares = {unit: scale * self._share(numbers) for unit, numbers in sorted(units.items())}
        right = {unit: float(numbers[0] not in self._flat) for unit, numbers in units.items()}
        fitted = blame.fit(gradient, shares, right, kind, [blame.Term(*term) for term in self._other_terms(scale)])
        return (fitted.describe(), [fitted.weights]) if fitted else ("", [])


def require_no_gradient(step: Step, update: Update, number: int) -> None:
    """Requires that a step without forwards has no gradient. Forwards on unknown latents fail `launch.trains-once`."""
    if not step.forwards and any(gradient.any() for gradient in step.gradients):
        summary, got = f"step {number} has a gradient, and no forward that it could come from", "one that is not zero"
        raise Violation(summary, kind="stale-gradient", expected="no gradient", got=got, line=update.line)


def switched_on(recipe: Recipe) -> list[str]:
    return [setting for setting, off in SWITCHED_OFF.items() if getattr(recipe, setting) != off]
