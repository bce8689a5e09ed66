"""Computes the gradient that one step of a launch should have, from its rewards and the weights of that moment."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from trainconform.conformance.judging import blame, tolerance
from trainconform.conformance.judging.expected import Expected
from trainconform.conformance.launch.diffusion.scores import scores
from trainconform.contract.data import Rollout
from trainconform.contract.launches import Update
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Observation, Step, Weights, pairs_of
from trainconform.contract.policies import Declared, Launch
from trainconform.contract.recipe import Recipe
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.families.base import dtype_of
from trainconform.fixtures.engine.trial import Violation
from trainconform.reference import objectives
from trainconform.reference.gradient import Score
from trainconform.reference.objectives import POLICY
from trainconform.reference.objectives.scored import Scored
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
_LEAST_EFFECT = 10
_MOST_PAIRS_BLAMED = 64


class _Oracle:
    """The oracle's scores and gradient for the pairs of one step, in one dtype."""

    def __init__(
        self,
        seen: Observation[Rollout],
        weights: Weights,
        members: Mapping[int, float],
        declared: Declared,
        dtype: torch.dtype,
    ) -> None:
        self._seen, self._pairs, self._members = seen, pairs_of(seen.samples), members
        self.scorer, self._at_the_start = (
            oracle.scorer(seen.recipe, declared, at_weights, dtype, seen.device)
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

    def scored(self, number: int, recipe: Recipe, score: Score | None = None) -> Scored:
        (sample, step), (log_prob, gaussian) = self._pairs[number], score or self.scores[number]
        old = self._recomputed[number].log_prob if recipe.recomputes_old_log_probs else sample.log_probs[step]
        return Scored(log_prob, old.item(), sample.advantage, gaussian)

    def gradient(self, recipe: Recipe, clipped: Collection[int] | None = None, term: str | None = None) -> torch.Tensor:
        """Gives the gradient before its norm is clipped.

        If `clipped` is given, exactly those pairs count as clipped.
        """
        unclipped, zeroed = replace(recipe, clip_range=math.inf), replace(recipe, advantage_limit=0.0)
        losses = [
            share
            * objectives.loss(
                self.scored(n, recipe), recipe if clipped is None else zeroed if n in clipped else unclipped, term
            )
            for n, share in self._members.items()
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
        declared: Declared,
        flags: Mapping[str, str],
        gradient_before: torch.Tensor | None,
    ) -> None:
        """The oracle takes the same pairs into the step as the trainer did."""
        super().__init__(seen, number)
        self._recipe, self._flags, self._gradient_before = seen.recipe, flags, gradient_before
        self._members = _pair_weights(self.step, declared.policy(Launch))
        self._margin, self.drift = tolerance.MARGINS[seen.recipe.precision], tolerance.DRIFTS[seen.recipe.precision]
        self._exactly, self._rounding = (
            _Oracle(seen, self.step.weights, self._members, declared, dtype)
            for dtype in (torch.float64, dtype_of(seen.recipe.precision))
        )
        self._clipped, self._on_the_edge = self._sort_pairs()
        self._whole = self._exactly.gradient(self._recipe)
        if self._on_the_edge and not self.compare(self.step.gradients[0]).holds:
            self._follow_the_trainer_on_the_edge()

    def _sort_pairs(self) -> tuple[set[int], list[int]]:
        """Gives the clipped pairs, and those within rounding of the clip's edge, which may count either way."""
        clipped, on_the_edge, unclipped = set(), [], replace(self._recipe, clip_range=math.inf)
        for number in self._members:
            sample, rounded = (in_dtype.scored(number, self._recipe) for in_dtype in (self._exactly, self._rounding))
            noise = abs(sample.ratio.log().item() - rounded.ratio.log().item())
            slack = self._margin.multiple * max(noise, self._margin.floor)
            around = sample._replace(
                log_prob=sample.log_prob.item() + torch.tensor([-slack, 0, slack], dtype=torch.float64)
            )
            below, at, above = (
                objectives.loss(around, self._recipe, POLICY) != objectives.loss(around, unclipped, POLICY)
            ).tolist()
            if at:
                clipped.add(number)
            if below != above:
                on_the_edge.append(number)
        return clipped, on_the_edge

    @property
    def clipped_ends(self) -> set[str]:
        """The ends of the clip range that some pair is plainly beyond."""
        ratios = [self._exactly.scored(n, self._recipe).ratio for n in self._clipped - set(self._on_the_edge)]
        return {"upper" if ratio > 1 else "lower" for ratio in ratios}

    def _share(self, numbers: Collection[int]) -> torch.Tensor:
        """Gives what the policy terms of these pairs add to the gradient if they are not clipped.

        An advantage of 0 counts as 1, so that `blame` can tell if the trainer gave such a pair any weight.
        """
        unclipped, scorer = replace(self._recipe, clip_range=math.inf), self._exactly.scorer
        fresh_scores = scores(scorer, self.seen, numbers)
        samples = [self._exactly.scored(number, unclipped, fresh_scores[number]) for number in numbers]
        losses = [
            objectives.loss(sample._replace(advantage=sample.advantage or 1.0), unclipped, POLICY) for sample in samples
        ]
        total = sum(self._members[number] * loss for number, loss in zip(numbers, losses, strict=True))
        return scorer.model.gradient(torch.as_tensor(total)) / len(self._members)

    def _follow_the_trainer_on_the_edge(self) -> None:
        """Finds by least squares which pairs on the clip's edge the trainer clipped, and expects the same."""
        certain = self._exactly.gradient(self._recipe, self._clipped | set(self._on_the_edge))
        shares, got = [self._share([number]) for number in self._on_the_edge], self.step.gradients[0]
        if got.isfinite().all():
            scale, *weights = (
                torch.linalg.lstsq(torch.stack([certain, *shares], 1), got[:, None]).solution[:, 0].tolist()
            )
            left_out = {
                number for number, weight in zip(self._on_the_edge, weights, strict=True) if weight < (scale or 1) / 2
            }
            self._clipped = self._clipped - set(self._on_the_edge) | left_out
            self._whole = self._exactly.gradient(self._recipe, self._clipped)
            del self._rounded

    @cached_property
    def _rounded(self) -> torch.Tensor:
        """The oracle's gradient in the trainer's dtype.

        Its norm is clipped without torch's epsilon, so that the tolerance covers a trainer with that epsilon or
        without.
        """
        return clipped_by_norm(self._rounding.gradient(self._recipe, self._clipped), self._recipe.max_grad_norm, eps=0)

    @property
    def exact(self) -> torch.Tensor:
        return clipped_by_norm(self._whole, self._recipe.max_grad_norm)

    @property
    def is_clipped_by_norm(self) -> bool:
        return float(self._whole.norm()) > self._recipe.max_grad_norm

    @cached_property
    def _least_scale(self) -> float:
        """A floor for the scale of errors. The right gradient is zero if all pairs are clipped or at advantage 0."""
        pairs = pairs_of(self.seen.samples)
        live = [number for number in self._members if pairs[number][0].advantage]
        return min(float(self._share(live[:1]).norm()) / 4, self._recipe.max_grad_norm) if live else 1e-6

    def compare(self, gradient: torch.Tensor, against: torch.Tensor | None = None) -> tolerance.Comparison:
        return tolerance.compare(
            gradient, self.exact, self._rounded, self._margin, against=against, least_scale=self._least_scale
        )

    def _without(self, setting: str) -> torch.Tensor:
        recipe = replace(self._recipe, **{setting: SWITCHED_OFF[setting]})  # type: ignore[arg-type]
        whole = self._whole if setting == "max_grad_norm" else self._exactly.gradient(recipe)
        return clipped_by_norm(whole, recipe.max_grad_norm)

    def is_moved_by(self, setting: str) -> bool:
        """Whether the option changes this step's gradient by far more than the tolerance."""
        return self.compare(self._without(setting)).share > _LEAST_EFFECT

    def _units(self) -> tuple[str, dict[int, list[int]]]:
        """Gives the units that blame is fitted on, each with its pairs.

        These are single pairs in a small step. In a large step that would take minutes, so each sample stands for its
        unclipped pairs.
        """
        if len(self._members) <= _MOST_PAIRS_BLAMED:
            return "pair", {number: [number] for number in self._members}
        owners = [at for at, sample in enumerate(self.seen.samples) for _ in sample.steps or ()]
        by_sample = defaultdict(list)
        for number in set(self._members) - self._clipped:
            by_sample[owners[number]].append(number)
        return "sample", by_sample

    def _other_terms(self, scale: float) -> Iterator[tuple[str, torch.Tensor, float]]:
        for term in objectives.terms(self._recipe).keys() - {POLICY}:
            yield f"the {term} term", scale * self._exactly.gradient(self._recipe, term=term), 1.0
        if self._gradient_before is not None and self._gradient_before.shape == self.exact.shape:
            yield "the gradient of the step before", self._gradient_before, 0.0

    def blame(self, gradient: torch.Tensor) -> tuple[str, list[Figure]]:
        for setting in switched_on(self._recipe):
            if self.compare(gradient, against=self._without(setting)).holds:
                return f"it is the gradient without {self._flags.get(setting, setting)}", []
        scale = float(self.exact.norm() / self._whole.norm()) if self.is_clipped_by_norm else 1.0
        unit, units = self._units()
        shares = {label: scale * self._share(numbers) for label, numbers in sorted(units.items())}
        without_gradient = self._clipped | {
            n for n, (sample, _) in enumerate(pairs_of(self.seen.samples)) if not sample.advantage
        }
        right = {label: 0.0 if numbers[0] in without_gradient else 1.0 for label, numbers in units.items()}
        fitted = blame.fit(gradient, shares, right, unit, [blame.Term(*term) for term in self._other_terms(scale)])
        return (fitted.describe(), [fitted.weights]) if fitted else ("", [])


def require_no_gradient(step: Step, update: Update, number: int) -> None:
    """Requires that a step without forwards has no gradient. Forwards on unknown latents fail `launch.trains-once`."""
    if not step.forwards and any(gradient.any() for gradient in step.gradients):
        summary, got = f"step {number} has a gradient, and no forward that it could come from", "one that is not zero"
        raise Violation(summary, kind="stale-gradient", expected="no gradient", got=got, line=update.line)


def switched_on(recipe: Recipe) -> list[str]:
    return [setting for setting, off in SWITCHED_OFF.items() if getattr(recipe, setting) != off]
