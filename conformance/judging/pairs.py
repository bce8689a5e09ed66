"""Assembles the expected gradient of a diffusion GRPO step, which is that of the mean of its pairs' losses.

Two things hold for every such step, and are done here. A pair within rounding of a clip's edge may lawfully be clipped
or not, so the oracle takes the trainer's side, or a correct trainer would fail by chance. A wrong gradient is explained
by fitting a weight to each pair.

Subclasses compute the sum and set the tolerance: `loop_pairs.py` for a training loop that a probe calls, and
`launch/diffusion/pair_gradient.py` for a whole job.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property

from trainconform.conformance.judging import blame
from trainconform.conformance.judging.expected import Expected
from trainconform.contract.data import Rollout
from trainconform.contract.formulas import POLICY
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.contract.observation import Observation
from trainconform.objective import ScoredPair
from trainconform.reference.gradient import Scorer
from trainconform.reference.objectives import pairs
from trainconform.reference.objectives.pairs import edges


class PairOracle(ABC):
    """The oracle for the pairs of one step, in one dtype. A pair is known by its number in the rollout."""

    def __init__(self, scorer: Scorer, members: Mapping[int, float], formulas: Formulas) -> None:
        """`members` has the weight of each pair of the step, which is 1 in a plain mean."""
        self.scorer = scorer
        self.members = members
        self.formulas = formulas

    @abstractmethod
    def scored(self, number: int) -> ScoredPair:
        """Returns the pair as a loss term takes it."""

    @abstractmethod
    def step_gradient(self, held_at: Mapping[int, float], terms: tuple[str, ...] | None = None) -> torch.Tensor:
        """Returns the gradient of these loss terms, or of all. Each pair in `held_at` is held at that log-ratio."""

    def scored_apart(self, numbers: Collection[int]) -> dict[int, ScoredPair]:
        """Scores these pairs so that a backward pass through them runs through no other pair."""
        return {number: self.scored(number) for number in numbers}

    def share_of(self, numbers: Collection[int], loss_of: Callable[[int, ScoredPair], torch.Tensor]) -> torch.Tensor:
        """Returns what any loss of these pairs adds to the step's gradient, or would add if they were its members."""
        total = sum(
            self.members.get(number, 1.0) * loss_of(number, pair) for number, pair in self.scored_apart(numbers).items()
        )
        return self.scorer.model.gradient(torch.as_tensor(total)) / len(self.members)


class ExpectedOfPairs(Expected):
    """A subclass sets the tolerance, and must end its constructor with `_choose_sides`."""

    def __init__(
        self, seen: Observation[Rollout], number: int, exact_oracle: PairOracle, rounded_oracle: PairOracle
    ) -> None:
        super().__init__(seen, number)
        self._exact_oracle = exact_oracle
        self._rounded_oracle = rounded_oracle
        self._formulas = exact_oracle.formulas
        self.members = list(exact_oracle.members)
        self._edges: dict[int, edges.Edge] = {}
        """The pairs that lie within rounding of an edge, such as a clip's. Either side of it is right for them."""
        self._sides: dict[int, float] = {}
        """For each of those pairs, the log-ratio at which the oracle holds it."""

    @abstractmethod
    def _edge_near(self, number: int) -> edges.Edge | None:
        """Returns the edge that rounding may have moved the pair across, if there is one."""

    def _sides_when_rounded(self) -> Mapping[int, float]:
        """Returns the log-ratios at which pairs are held while the oracle runs in the trainer's dtype."""
        return self._sides

    @cached_property
    def _exact_sum(self) -> torch.Tensor:
        return self._exact_oracle.step_gradient(self._sides)

    @cached_property
    def _rounded_sum(self) -> torch.Tensor:
        return self._rounded_oracle.step_gradient(self._sides_when_rounded())

    def _log_ratio_noise(self, number: int) -> float:
        """Returns how far the trainer's dtype moves the pair's log-ratio."""
        exact, rounded = self._exact_oracle.scored(number), self._rounded_oracle.scored(number)
        return abs(exact.log_ratio.item() - rounded.log_ratio.item())

    def _choose_sides(self) -> None:
        """Holds each pair near an edge on the oracle's side of it, or on the trainer's if the gradients then differ."""
        self._edges = {number: edge for number in self.members if (edge := self._edge_near(number))}
        self._sides = {number: self._exact_oracle.scored(number).log_ratio.item() for number in self._edges}
        got = self.step.gradients[0]
        if self._edges and not self.compare(got).holds and got.isfinite().all():
            self._sides = self._sides_nearest_to(got)
            del self._exact_sum, self._rounded_sum

    def _sides_nearest_to(self, got: torch.Tensor) -> dict[int, float]:
        """Returns the sides with which the oracle comes nearest to the gradient `got`, by least squares.

        The trainer may have clipped the gradient's norm, so the fit has a common scale.
        """
        to_weaker = {number: self._change_if_held(number, edge.weaker) for number, edge in self._edges.items()}
        certain = self._exact_sum + torch.stack(list(to_weaker.values())).sum(0)
        if not certain.norm() > 1e-9 * self._exact_sum.norm():
            # Every pair is on an edge. All that is left is rounding, to which no scale may be fitted.
            certain = torch.zeros_like(certain)
        jumps = [
            self._change_if_held(number, edge.stronger) - to_weaker[number] for number, edge in self._edges.items()
        ]
        scale, *weights = torch.linalg.lstsq(torch.stack([certain, *jumps], 1), got[:, None]).solution[:, 0].tolist()
        return {
            number: edge.weaker if weight < (scale or 1) / 2 else edge.stronger
            for (number, edge), weight in zip(self._edges.items(), weights, strict=True)
        }

    def _on_its_side(self, number: int, pair: ScoredPair) -> ScoredPair:
        return edges.at_log_ratio(pair, self._sides.get(number))

    def _change_if_held(self, number: int, log_ratio: float) -> torch.Tensor:
        """Returns what is added to the gradient if a pair near an edge is held at another log-ratio."""
        if log_ratio == self._sides[number]:
            return torch.zeros_like(self._exact_sum)

        def difference(number: int, pair: ScoredPair) -> torch.Tensor:
            moved = pairs.loss(edges.at_log_ratio(pair, log_ratio), self._formulas)
            return moved - pairs.loss(self._on_its_side(number, pair), self._formulas)

        return self._exact_oracle.share_of([number], difference)

    def _is_flat(self, number: int) -> bool:
        """Whether the pair's policy term has no gradient, as when it is clipped or its advantage is 0."""
        return edges.is_flat(self._on_its_side(number, self._exact_oracle.scored(number)), self._formulas)

    def _policy_share(self, numbers: Sequence[int]) -> torch.Tensor:
        """Returns what the policy terms of these pairs add to the gradient.

        A flat pair counts as if it were not flat, so that a fit can tell whether the trainer gave it any weight.
        """

        def policy_term(number: int, pair: ScoredPair) -> torch.Tensor:
            pair = edges.released(pair, self._formulas) if self._is_flat(number) else self._on_its_side(number, pair)
            return pairs.loss(pair, self._formulas, [POLICY])

        return self._exact_oracle.share_of(numbers, policy_term)

    def _fit(
        self,
        gradient: torch.Tensor,
        items: Mapping[int, Sequence[int]],
        unit: str = "pair",
        scale: float = 1.0,
        further_terms: Sequence[blame.Term] = (),
    ) -> blame.Fit | None:
        """Fits a wrong gradient with a weight for each item's pairs, and one for each loss term beside the policy's.

        `unit` says what an item is, and `scale` is the factor that norm clipping has put on the gradient.
        """
        shares = {label: scale * self._policy_share(numbers) for label, numbers in sorted(items.items())}
        right_weights = {
            label: float(numbers[0] in self.members and not self._is_flat(numbers[0]))
            for label, numbers in items.items()
        }
        terms = [
            blame.Term(f"the {term} term", scale * self._exact_oracle.step_gradient(self._sides, (term,)), 1.0)
            for term in pairs.names(self.seen.recipe, self._formulas)
            if term != POLICY
        ]
        return blame.fit(gradient, shares, right_weights, unit, [*terms, *further_terms])
