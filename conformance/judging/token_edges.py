"""Allows for tokens at which the gradient jumps, as at a clip's edge, where either side is right.

Without this, the `objective` laws would fail a correct trainer whenever rounding clips a token that the oracle does
not. Such a token excuses little: the slope of its loss may lie anywhere between those of the two sides. The trainer's
gradient may differ from the oracle's by that much along the token's own gradient, and in no other direction.

`pairs.py` instead picks one side for each diffusion pair, but tokens are too many for that search.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trainconform.contract.lazy import torch
from trainconform.reference.token_weights import LossesByTerm, loss_slopes

# More than fp32 can be off by in a log-probability.
_NUDGE = 2e-5
# Over a nudge, a smooth loss bends by about _NUDGE² of its slope. What bends by far more has an edge there.
_LEAST_JUMP = 1e-7
_MOST_SWEEPS = 500


class EdgeToken(NamedTuple):
    """A token whose slope may lawfully differ from the oracle's."""

    direction: torch.Tensor
    """The gradient of the token's score."""
    lowest: float
    highest: float
    """The trainer's gradient may exceed the oracle's by `direction` times any number from `lowest` to `highest`."""


def leeway(
    scores: torch.Tensor, losses_of: LossesByTerm, other_slopes: Mapping[str, Sequence[torch.Tensor]]
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """Returns, for each term, how far below and above the oracle's each token's slope may lie. Mostly both are 0.

    `other_slopes` has further slopes that are lawful, with NaN for the tokens to which they do not apply.
    """
    below, middle, above = (loss_slopes(scores + nudge, losses_of) for nudge in (-_NUDGE, 0.0, _NUDGE))
    bounds = {}
    for term, slope in middle.items():
        jumps = (below[term] + above[term] - 2 * slope).abs() > _LEAST_JUMP * (1 + slope.abs())
        sides = [torch.where(jumps, side[term], math.nan) for side in (below, above)]
        changes = (torch.stack([slope, *sides, *other_slopes.get(term, ())]) - slope).nan_to_num(0.0)
        bounds[term] = changes.amin(0), changes.amax(0)
    return bounds


def explained_error(error: torch.Tensor, edge_tokens: Sequence[EdgeToken]) -> torch.Tensor:
    """Returns the part of `error` that these tokens can account for, by a least-squares fit within their bounds."""
    if not edge_tokens:
        return torch.zeros_like(error)
    basis = torch.stack([token.direction for token in edge_tokens], dim=1)
    lowest, highest = error.new_tensor([(token.lowest, token.highest) for token in edge_tokens]).T
    unbounded = torch.linalg.lstsq(basis, error[:, None], driver="gelsd").solution[:, 0]
    weights = unbounded.clamp(lowest, highest)
    gram = basis.T @ basis
    projections = basis.T @ error
    # Once some weights are held at their bounds, the others are no longer the best, so each is refitted in turn.
    for _ in range(_MOST_SWEEPS):
        before = weights.clone()
        for token in gram.diagonal().nonzero().flatten().tolist():
            best = weights[token] + (projections[token] - gram[token] @ weights) / gram[token, token]
            weights[token] = best.clamp(lowest[token], highest[token])
        if (weights - before).norm() <= 1e-9 * weights.norm():
            break
    fitted: torch.Tensor = basis @ weights
    return fitted
