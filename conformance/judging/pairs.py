"""The gradient of a diffusion step: that of the mean of its pairs' losses."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain

from trainconform.conformance.judging import blame, tolerance
from trainconform.conformance.judging.expected import Expected, closest, require_step_count
from trainconform.conformance.judging.sides import sides_taken
from trainconform.contract.data import Rollout
from trainconform.contract.formulas import POLICY
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Observation, pairs_of
from trainconform.contract.policies import Declared, Gradient
from trainconform.contract.recipe import LossOptions
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.checkpoints.families.base import dtype_of
from trainconform.fixtures.sweeps.trial import Remark, Violation, flag, part, relevant
from trainconform.objective import ScoredPair
from trainconform.reference import guidance
from trainconform.reference.gradient import Scorer
from trainconform.reference.objectives import pairs
from trainconform.reference.objectives.pairs import edges
from trainconform.reference.schedule import step_pairs
from trainconform.reports.figures import Figure

# How far rounding may move a log-ratio, in fp32 and in a narrow dtype.
_SLACK, _NARROW_SLACK = 2e-5, 0.03


class ExpectedOfPairs(Expected):
    def __init__(self, seen: Observation[Rollout], number: int, members: Sequence[int], declared: Declared) -> None:
        """`members` are the numbers of the pairs that the step is to train on."""
        super().__init__(seen, number)
        self.members, self._objective = members, seen.recipe.part(LossOptions)
        self._pairs = [oracle.TrainPair.of(*pair) for pair in pairs_of(seen.samples)]
        self._exactly, self._rounding = (
            oracle.scorer(seen.recipe, declared, self.step.weights, dtype, seen.device)
            for dtype in (torch.float64, dtype_of(seen.recipe.precision))
        )
        self._formulas = declared.objective_file.of_pairs
        self._edges = self._find_edges()
        self._sides = {number: self._scored(self._exactly, number).log_ratio.item() for number in self._edges}
        """For each pair on an edge, the log-ratio at which the oracle holds it."""
        if self._edges and not self.compare(got := self.step.gradients[0]).holds and got.isfinite().all():
            self._sides = sides_taken(got, self.exact, self._edges, self._change)
            del self.exact, self.rounded

    def _scored(self, scorer: Scorer, number: int) -> ScoredPair:
        pair = self._pairs[number]
        old_log_prob, advantage = pair.rollout.log_probs[pair.step].item(), pair.rollout.advantage
        return oracle.score_alone(scorer, pair).pair(old_log_prob, advantage, self._objective)

    def _find_edges(self) -> dict[int, edges.Edge]:
        """The cases keep away from the edges that the options give, but a declared formula may have others."""
        if not self._formulas.changed_terms:
            return {}
        slack = min(_SLACK if self.seen.recipe.precision == "fp32" else _NARROW_SLACK, self._objective.clip_range / 2)
        found = {n: edges.edge_within(slack, self._scored(self._exactly, n), self._formulas) for n in self.members}
        return {number: edge for number, edge in found.items() if edge}

    def _share(self, scorer: Scorer, number: int, log_ratio: float | None, term: str | None = None) -> torch.Tensor:
        """What one pair adds to the step, if it is held at `log_ratio` or else left at its own."""
        pair = self._pairs[number]
        old_log_prob, advantage = pair.rollout.log_probs[pair.step].item(), pair.rollout.advantage
        gradient = oracle.gradient_alone(
            scorer, pair, old_log_prob, advantage, self._objective, self._formulas, term, log_ratio
        )
        return gradient / len(self.members)

    def _sum(self, scorer: Scorer, held_at: Mapping[int, float], term: str | None = None) -> torch.Tensor:
        return torch.stack([self._share(scorer, n, held_at.get(n), term) for n in self.members]).sum(0)

    def _change(self, number: int, log_ratio: float) -> torch.Tensor:
        return self._share(self._exactly, number, log_ratio) - self._share(self._exactly, number, self._sides[number])

    def _counts(self, number: int) -> bool:
        """Whether its policy term has a gradient."""
        return bool(self._share(self._exactly, number, self._sides.get(number), POLICY).any())

    def _share_if_it_counts(self, number: int) -> torch.Tensor:
        """What its policy term adds to the step, or would add if it were not clipped."""
        if self._counts(number):
            return self._share(self._exactly, number, self._sides.get(number), POLICY)
        if not (pair := self._scored(self._exactly, number)).advantage:
            return torch.zeros_like(self.exact)
        loss = pairs.loss(edges.released(pair, self._formulas), self._formulas, [POLICY])
        return self._exactly.model.gradient(loss) / len(self.members)

    @cached_property
    def exact(self) -> torch.Tensor:
        return self._sum(self._exactly, self._sides)

    @cached_property
    def rounded(self) -> torch.Tensor:
        """At the trainer's dtype. Rounding may not move a pair across the clip's edge, or the noise would be huge."""
        held_at = {}
        for number in self.members if self.seen.recipe.precision != "fp32" else ():
            exact, rounded = (self._scored(scorer, number) for scorer in (self._exactly, self._rounding))
            if edges.edge_within(abs(exact.log_ratio - rounded.log_ratio).item() + _SLACK, exact, self._formulas):
                held_at[number] = exact.log_ratio.item()
        return self._sum(self._rounding, held_at | self._sides)

    @cached_property
    def _least_scale(self) -> float:
        """Where all is clipped the right gradient is zero, and gives no scale."""
        norms = (
            float(
                self._share(self._exactly, number, self._sides.get(number)).norm()
                or self._share_if_it_counts(number).norm()
            )
            for number in self.members
        )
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
        shares = {number: self._share_if_it_counts(number) for number in range(len(self._pairs))}
        right = {number: float(self._counts(number)) for number in self.members}
        other_terms = [
            blame.Term(f"the {term} term", self._sum(self._exactly, self._sides, term), 1)
            for term in pairs.names(self._objective, self._formulas)
            if term != POLICY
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
