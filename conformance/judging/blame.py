"""Explains a wrong gradient as a weighting of the right per-item gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trainconform.contract.lazy import torch
from trainconform.reports.figures import Weights

_EXPLAINED = 0.01
_MOST_PHRASES = 6


class Term(NamedTuple):
    """A part of the gradient that belongs to no one item."""

    name: str
    share: torch.Tensor
    right_weight: float


class Fit(NamedTuple):
    weights: Weights
    odd_terms: dict[str, float]
    """The weight of each term that has a wrong one."""

    @property
    def explains(self) -> bool:
        return self.weights.residual <= _EXPLAINED

    def describe(self, otherwise: str = "the forward or the log-probability differs") -> str:
        """As in "pairs 8 and 9 weigh 1.67, the rest 0.83"."""
        unit, residual = self.weights.unit, self.weights.residual
        if not self.explains:
            return f"no weighting of the {unit}s explains {residual:.0%} of the gradient, so {otherwise}"
        terms = [f"{name} weighs {weight:.2f}" for name, weight in self.odd_terms.items()]
        nothing_stands_out = f"every {unit} has its weight to two decimals, and {residual:.2g} is unexplained"
        return ", ".join(terms + _odd_weights(self.weights)) or nothing_stands_out


def fit(
    got: torch.Tensor,
    shares: Mapping[int, torch.Tensor],
    expected: Mapping[int, float],
    unit: str = "pair",
    other_terms: Sequence[Term] = (),
) -> Fit | None:
    """A least-squares fit. `shares` holds what each item's policy term adds to the gradient at weight 1."""
    items = {label: share for label, share in shares.items() if share.any()}
    terms = [term for term in other_terms if term.share.any()]
    columns = [*items.values(), *(term.share for term in terms)]
    if not columns or not got.isfinite().all() or got.shape != columns[0].shape:
        return None
    basis = torch.stack(columns, dim=1)
    solution = torch.linalg.lstsq(basis, got[:, None]).solution[:, 0]
    weights = Weights(
        unit=unit,
        labels=list(items),
        expected=[expected.get(label, 0.0) for label in items],
        got=solution[: len(items)].tolist(),
        residual=((got - basis @ solution).norm() / got.norm().clamp(min=1e-30)).item(),
    )
    of_terms = zip(terms, solution[len(items) :].tolist(), strict=True)
    return Fit(weights, {term.name: own for term, own in of_terms if round(own, 2) != term.right_weight})


def _listed(unit: str, labels: list[int]) -> str:
    if len(labels) == 1:
        return f"{unit} {labels[0]} weighs"
    return f"{unit}s {', '.join(map(str, labels[:-1]))} and {labels[-1]} weigh"


def _odd_weights(weights: Weights) -> list[str]:
    """A phrase for each set of items that weigh alike. None, if all are right."""
    alike: dict[tuple[float, float], list[int]] = defaultdict(list)
    for label, expected, got in zip(weights.labels, weights.expected, weights.got, strict=True):
        if expected or round(got, 2):
            # Twice, so that 0.875 with a little noise falls to one side.
            alike[round(round(got, 3), 2) + 0.0, expected].append(label)
    if all(got == expected for got, expected in alike):
        return []
    groups = sorted(alike.items(), key=lambda group: (group[0][1] == 1, len(group[1])))
    parts = [
        f"{_listed(weights.unit, labels)} {got:.2f}" + ("" if expected == 1 else f" (should be {expected:g})")
        for (got, expected), labels in groups
    ]
    (last_weight, last_expected), last_labels = groups[-1]
    if last_expected == 1 and len(last_labels) > 1 and sum(map(len, alike.values())) == len(weights.labels):
        parts[-1] = f"{'the rest' if len(groups) > 1 else f'every {weights.unit} weighs'} {last_weight:.2f}"
    if len(parts) > _MOST_PHRASES:
        return [*parts[: _MOST_PHRASES - 1], f"and {len(parts) - _MOST_PHRASES + 1} more weights"]
    return parts
