"""Explains a wrong gradient, by fitting it as a weighted sum of the right gradients of its samples and loss terms.

A weight other than 1 then tells the user which samples or which term the trainer counts wrongly.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trainconform.contract.lazy import torch
from trainconform.reports.figures import Weights

# A fit explains a gradient if it leaves at most this share of it over.
_EXPLAINED = 0.01
_MOST_PHRASES = 6


class Term(NamedTuple):
    """A part of the gradient that belongs to no single sample, such as that of the KL term."""

    name: str
    share: torch.Tensor
    """What it adds to the gradient at weight 1."""
    right_weight: float


class Fit(NamedTuple):
    weights: Weights
    odd_terms: dict[str, float]
    """The fitted weight of each loss term whose weight is not the right one."""

    @property
    def explains(self) -> bool:
        return self.weights.residual <= _EXPLAINED

    def describe(self, otherwise: str = "the forward or the log-probability differs") -> str:
        """Returns a sentence such as "pairs 8 and 9 weigh 1.67, the rest 0.83".

        `otherwise` is the conclusion to draw if no weighting explains the gradient.
        """
        unit = self.weights.unit
        residual = self.weights.residual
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
    """Fits the gradient `got` by least squares. Returns None if it is not finite, or there is nothing to fit it with.

    `shares` holds what the policy term of each item, such as a pair or a sequence, adds to the gradient at weight 1.
    `expected` holds the weight that each item should have, and an item that it lacks should have none.
    """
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
    term_weights = zip(terms, solution[len(items) :].tolist(), strict=True)
    return Fit(weights, {term.name: weight for term, weight in term_weights if round(weight, 2) != term.right_weight})


def _subject_and_verb(unit: str, labels: list[int]) -> str:
    if len(labels) == 1:
        return f"{unit} {labels[0]} weighs"
    return f"{unit}s {', '.join(map(str, labels[:-1]))} and {labels[-1]} weigh"


def _odd_weights(weights: Weights) -> list[str]:
    """Returns a phrase for each set of items that weigh alike, or no phrase if every weight is right."""
    alike: dict[tuple[float, float], list[int]] = defaultdict(list)
    for label, expected, got in zip(weights.labels, weights.expected, weights.got, strict=True):
        if expected or round(got, 2):
            # Rounding twice makes 0.875 with a little noise always fall to one side. Adding 0.0 turns -0.0 into 0.0.
            alike[round(round(got, 3), 2) + 0.0, expected].append(label)
    if all(got == expected for got, expected in alike):
        return []
    # The largest group that should weigh 1 comes last, where it can be called "the rest".
    groups = sorted(alike.items(), key=lambda group: (group[0][1] == 1, len(group[1])))
    phrases = [
        f"{_subject_and_verb(weights.unit, labels)} {got:.2f}" + ("" if expected == 1 else f" (should be {expected:g})")
        for (got, expected), labels in groups
    ]
    (last_weight, last_expected), last_labels = groups[-1]
    if last_expected == 1 and len(last_labels) > 1 and sum(map(len, alike.values())) == len(weights.labels):
        subject = "the rest" if len(groups) > 1 else f"every {weights.unit} weighs"
        phrases[-1] = f"{subject} {last_weight:.2f}"
    if len(phrases) > _MOST_PHRASES:
        return [*phrases[: _MOST_PHRASES - 1], f"and {len(phrases) - _MOST_PHRASES + 1} more weights"]
    return phrases
