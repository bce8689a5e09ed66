"""The gradient of a diffusion step: that of the mean of its pairs' losses."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain

from trainconform.conformance.judging import blame, tolerance
from trainconform.conformance.judging.expected import Expected, closest, require_step_count
from trainconform.contract.data import Rollout
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Observation, pairs_of
from trainconform.contract.policies import Declared, Gradient
from trainconform.contract.recipe import Objective
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.checkpoints.families.base import dtype_of
from trainconform.fixtures.engine.trial import Remark, Violation, flag, part, relevant
from trainconform.reference import guidance, objectives
from trainconform.reference.gradient import Scorer
from trainconform.reference.objectives import POLICY
from trainconform.reference.objectives.scored import Scored
from trainconform.reference.schedule import step_pairs
from trainconform.reports.figures import Figure


class ExpectedOfPairs(Expected):
    def __init__(self, seen: Observation[Rollout], number: int, members: Sequence[int], declared: Declared) -> None:
        """`members` are the numbers of the pairs that the step is to train on."""
        super().__init__(seen, number)
        self.members, self._objective = members, seen.recipe.part(Objective)
        self._pairs = [oracle.TrainPair.of(*pair) for pair in pairs_of(seen.samples)]
        self._exactly, self._rounding = (
            oracle.scorer(seen.recipe, declared, self.step.weights, dtype, seen.device)
            for dtype in (torch.float64, dtype_of(seen.recipe.precision))
        )

    def _share(self, scorer: Scorer, number: int, objective: Objective, term: str | None = None) -> torch.Tensor:
        """What one pair adds to the step."""
        pair = self._pairs[number]
        old_log_prob, advantage = pair.rollout.log_probs[pair.step].item(), pair.rollout.advantage
        return oracle.gradient_alone(scorer, pair, old_log_prob, advantage, objective, term) / len(self.members)

    def _sum(self, scorer: Scorer, objective_of: Mapping[int, Objective], term: str | None = None) -> torch.Tensor:
        return torch.stack([self._share(scorer, number, own, term) for number, own in objective_of.items()]).sum(0)

    def _is_clipped(self, number: int) -> bool:
        pair = self._pairs[number]
        log_prob = oracle.score_alone(self._exactly, pair).log_prob
        sample = Scored(log_prob, pair.rollout.log_probs[pair.step].item(), pair.rollout.advantage)
        with_clip, without = (objectives.loss(sample, own, POLICY) for own in (self._objective, self._unclipped))
        return bool(with_clip != without)

    @cached_property
    def _unclipped(self) -> Objective:
        return replace(self._objective, clip_range=math.inf)

    @cached_property
    def exact(self) -> torch.Tensor:
        return self._sum(self._exactly, dict.fromkeys(self.members, self._objective))

    @cached_property
    def rounded(self) -> torch.Tensor:
        """At the trainer's dtype. Rounding may not move a pair across the clip's edge, or the noise would be huge."""
        no_policy_term = replace(self._objective, advantage_limit=0.0)
        pinned = {number: no_policy_term if self._is_clipped(number) else self._unclipped for number in self.members}
        return self._sum(self._rounding, pinned)

    @cached_property
    def _least_scale(self) -> float:
        """Where all is clipped the right gradient is zero, and gives no scale."""
        counting = {n: self._unclipped if self._is_clipped(n) else self._objective for n in self.members}
        norms = (float(self._share(self._exactly, number, own).norm()) for number, own in counting.items())
        return min(filter(None, norms), default=0.0) / 4

    def compare(self, gradient: torch.Tensor, against: torch.Tensor | None = None) -> tolerance.Comparison:
        recipe = self.seen.recipe
        margin = tolerance.MARGINS[recipe.precision]
        if recipe.precision != "fp32" and self._exactly.guides():
            # The two sides round independently, and guidance multiplies each.
            scale = guidance.scale(recipe.guidance_scale, recipe.true_cfg_scale)
            margin = margin._replace(floor=margin.floor * max(1.0, math.hypot(scale, scale - 1)))
        return tolerance.compare(
            gradient, self.exact, self.rounded, margin, against=against, least_scale=self._least_scale
        )

    def blame(self, gradient: torch.Tensor) -> tuple[str, list[Figure]]:
        shares = {n: self._share(self._exactly, n, self._unclipped, POLICY) for n in range(len(self._pairs))}
        right = {number: 0.0 if self._is_clipped(number) else 1.0 for number in self.members}
        other_terms = [
            blame.Term(
                f"the {term} term", self._sum(self._exactly, dict.fromkeys(self.members, self._objective), term), 1
            )
            for term in objectives.terms(self._objective).keys() - {POLICY}
        ]
        fitted = blame.fit(gradient, shares, right, other_terms=other_terms)
        if fitted is None:
            return "", []
        family = diffusion(self.seen.recipe.family)
        masks = (family.texts_in(forward.inputs).mask for forward in self.step.forwards)
        padding_may_leak = not fitted.explains and any(mask is not None and not mask.all() for mask in masks)
        return (padding_may_leak and family.library_fault()) or fitted.describe(), [fitted.weights]


def expected_steps(seen: Observation[Rollout], declared: Declared) -> list[ExpectedOfPairs]:
    """Each step gets an equal share of the pairs: the next, or under the order `any` the one that was seen.

    Where the steps themselves are wrong, their gradients are still held against the pairs that they were seen with.
    """
    count, has_its_steps = len(pairs_of(seen.samples)), require_step_count(seen)
    shares: list[Sequence[int]] = [sorted(step.members) for step in seen.steps]
    if has_its_steps and declared.policy(Gradient).order != "any":
        shares = [step_pairs(count // len(seen.steps), step) for step in range(len(seen.steps))]
    elif sorted(chain(*shares)) != list(range(count)) or len(set(map(len, shares))) > 1:
        expected = "each pair in one step, and as many in each"
        flag(Violation("the steps do not share out the pairs", kind="shares", expected=expected, got=shares))
    return [ExpectedOfPairs(seen, step, share, declared) for step, share in enumerate(shares) if share]


def require_same(seen: Observation[Rollout], other: Observation[Rollout], declared: Declared, summary: str) -> Remark:
    """Two runs of one case give the same gradients."""
    steps = expected_steps(seen, declared)
    with part("compared"):
        others = expected_steps(other, declared)
    # A trainer that shuffles may have given the other run's steps other pairs.
    relevant([(step.number, step.members) for step in steps] == [(step.number, step.members) for step in others])
    return closest(step.require(summary, same_as=other) for step in steps)
