"""Gives the expected gradient of each step of a diffusion training loop, where the case supplies the advantages.

The `gradient`, `guidance` and `ranks` laws compare a trainer's gradients with these. Their many cases reuse the same
few pairs, so each pair's gradient is computed alone and cached. `pairs.py` has the part that launches share.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain

from trainconform.conformance.judging import tolerance
from trainconform.conformance.judging.expected import closest, require_step_count
from trainconform.conformance.judging.pairs import ExpectedOfPairs, PairOracle
from trainconform.contract.data import Rollout
from trainconform.contract.formulas import POLICY
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.contract.observation import Observation, pairs_of
from trainconform.contract.policies import Declared, Gradient
from trainconform.contract.recipe import LossOptions
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.sweeps.trial import Remark, Violation, flag, part, relevant
from trainconform.objective import ScoredPair
from trainconform.reference import guidance
from trainconform.reference.gradient import Scorer
from trainconform.reference.objectives.pairs import edges
from trainconform.reference.schedule import step_pairs
from trainconform.reports.figures import Figure

# How far rounding may move a log-ratio, in fp32 and in a narrow dtype.
_SLACK, _NARROW_SLACK = 2e-5, 0.03


class _CachingOracle(PairOracle):
    """Differentiates each pair alone, so that other cases with that pair find its gradient in the cache."""

    def __init__(
        self,
        scorer: Scorer,
        members: Sequence[int],
        formulas: Formulas,
        pairs: Sequence[oracle.TrainPair],
        options: LossOptions,
    ) -> None:
        super().__init__(scorer, dict.fromkeys(members, 1.0), formulas)
        self._pairs = pairs
        self._options = options

    def scored(self, number: int) -> ScoredPair:
        pair = self._pairs[number]
        old_log_prob = pair.rollout.log_probs[pair.step].item()
        return oracle.score_alone(self.scorer, pair).pair(old_log_prob, pair.rollout.advantage, self._options)

    def pair_share(
        self, number: int, held_at: Mapping[int, float], terms: tuple[str, ...] | None = None
    ) -> torch.Tensor:
        """Returns what one pair adds to `step_gradient`."""
        pair = self._pairs[number]
        old_log_prob = pair.rollout.log_probs[pair.step].item()
        log_ratio = held_at.get(number)
        gradient = oracle.gradient_alone(
            self.scorer, pair, old_log_prob, pair.rollout.advantage, self._options, self.formulas, terms, log_ratio
        )
        return gradient / len(self.members)

    def step_gradient(self, held_at: Mapping[int, float], terms: tuple[str, ...] | None = None) -> torch.Tensor:
        return torch.stack([self.pair_share(number, held_at, terms) for number in self.members]).sum(0)


class ExpectedInLoop(ExpectedOfPairs):
    _exact_oracle: _CachingOracle

    def __init__(self, seen: Observation[Rollout], number: int, members: Sequence[int], declared: Declared) -> None:
        """`members` are the numbers of the pairs that the step is to train on."""
        pairs = [oracle.TrainPair.of(*pair) for pair in pairs_of(seen.samples)]
        exact_oracle, rounded_oracle = (
            _CachingOracle(scorer, members, declared.objective_file.of_pairs, pairs, seen.recipe.part(LossOptions))
            for scorer in oracle.exact_and_rounded_scorers(
                seen.recipe, declared, seen.steps[number].weights, seen.device
            )
        )
        super().__init__(seen, number, exact_oracle, rounded_oracle)
        self._is_fp32 = seen.recipe.precision == "fp32"
        self._choose_sides()

    def _edge_near(self, number: int) -> edges.Edge | None:
        # The cases keep away from the edges that the options give, so only a declared formula can put one near.
        if not self._formulas.changed_terms:
            return None
        slack = min(_SLACK if self._is_fp32 else _NARROW_SLACK, self.seen.recipe.clip_range / 2)
        return edges.edge_within(slack, self._exact_oracle.scored(number), self._formulas)

    def _sides_when_rounded(self) -> Mapping[int, float]:
        """Also holds the pairs that a narrow dtype would move across the clip's edge, which would inflate the noise."""
        if self._is_fp32:
            return self._sides
        held_at = {}
        for number in self.members:
            pair = self._exact_oracle.scored(number)
            if edges.edge_within(self._log_ratio_noise(number) + _SLACK, pair, self._formulas):
                held_at[number] = pair.log_ratio.item()
        return held_at | self._sides

    def _policy_share(self, numbers: Sequence[int]) -> torch.Tensor:
        """Reads the cache where it can. Unlike in a launch, a flat pair with an advantage of 0 adds nothing."""
        (number,) = numbers
        if not self._is_flat(number):
            return self._exact_oracle.pair_share(number, self._sides, (POLICY,))
        if not self._exact_oracle.scored(number).advantage:
            return torch.zeros_like(self._exact_sum)
        return super()._policy_share(numbers)

    @cached_property
    def _least_scale(self) -> float:
        """A quarter of the smallest pair's share. Where all is clipped the right gradient is 0, and gives no scale."""
        norms = (
            float(self._exact_oracle.pair_share(number, self._sides).norm() or self._policy_share([number]).norm())
            for number in self.members
        )
        return min(filter(None, norms), default=0.0) / 4

    def compare(self, gradient: torch.Tensor, against: torch.Tensor | None = None) -> tolerance.Comparison:
        recipe = self.seen.recipe
        margin = tolerance.MARGINS[recipe.precision]
        if not self._is_fp32 and self._exact_oracle.scorer.guides():
            # The outputs for the two texts round independently, and guidance multiplies the error of each.
            scale = guidance.scale(recipe.guidance_scale, recipe.true_cfg_scale)
            margin = margin._replace(floor=margin.floor * max(1.0, math.hypot(scale, scale - 1)))
        return tolerance.compare(
            gradient, self._exact_sum, self._rounded_sum, margin, against=against, least_scale=self._least_scale
        )

    def blame(self, gradient: torch.Tensor) -> tuple[str, list[Figure]]:
        # Every pair of the rollout is in the fit, since the trainer may have let in those of another step.
        fitted = self._fit(gradient, {number: [number] for number in range(len(pairs_of(self.seen.samples)))})
        if fitted is None:
            return "", []
        family = diffusion(self.seen.recipe.family)
        masks = (family.texts_in(forward.inputs).mask for forward in self.step.forwards)
        padding_may_leak = not fitted.explains and any(mask is not None and not mask.all() for mask in masks)
        library_fault = family.library_fault() if padding_may_leak else ""
        return library_fault or fitted.describe(), [fitted.weights]


def expected_steps(seen: Observation[Rollout], declared: Declared) -> list[ExpectedInLoop]:
    """Returns what is expected of each step, and flags steps that do not share out the pairs equally.

    Each step should train on the next pairs in order. Under the order `any`, or if the number of steps is wrong, its
    gradient is held against the pairs that it was seen with.
    """
    pair_count = len(pairs_of(seen.samples))
    has_right_step_count = require_step_count(seen)
    shares: list[Sequence[int]] = [sorted(step.members) for step in seen.steps]
    if has_right_step_count and declared.policy(Gradient).order != "any":
        shares = [step_pairs(pair_count // len(seen.steps), step) for step in range(len(seen.steps))]
    elif sorted(chain(*shares)) != list(range(pair_count)) or len(set(map(len, shares))) > 1:
        expected = "each pair in one step, and as many in each"
        flag(Violation("the steps do not share out the pairs", kind="shares", expected=expected, got=shares))
    return [ExpectedInLoop(seen, step, share, declared) for step, share in enumerate(shares) if share]


def require_same_gradients(
    seen: Observation[Rollout], other_run: Observation[Rollout], declared: Declared, summary: str
) -> Remark:
    """Requires that two runs of one case give the same gradient in every step."""
    steps = expected_steps(seen, declared)
    with part("compared"):
        other_steps = expected_steps(other_run, declared)
    # A trainer that shuffles may have given the other run's steps other pairs.
    relevant([(step.number, step.members) for step in steps] == [(step.number, step.members) for step in other_steps])
    return closest(step.require(summary, same_as=other_run) for step in steps)
