"""Tokens at which the gradient jumps, such as at a clip's edge, where either side is right.

Such a token excuses only its own term. That term's slope may lie anywhere between the two sides, so the trainer's
gradient may differ from the oracle's along that token's own gradient, by that much, and in no other direction.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from trainconform.contract.lazy import torch

# More than fp32 can be off by in a log-probability.
_NUDGE = 2e-5
# Over a nudge, a smooth loss bends by about _NUDGE² of its slope. What bends by far more has an edge there.
_LEAST_JUMP = 1e-7
_MOST_SWEEPS = 500

Losses = Callable[["torch.Tensor"], Mapping[str, "torch.Tensor"]]
"""From the scores of a sequence's tokens to each term's loss for each of them."""


class Undecided(NamedTuple):
    direction: torch.Tensor
    """The gradient of the token's score."""
    lowest: float
    highest: float
    """The trainer's gradient may have any multiple of `direction` between these two more than the oracle's."""


def _slopes(scores: torch.Tensor, losses_of: Losses) -> dict[str, torch.Tensor]:
    free = scores.detach().requires_grad_()
    return {
        term: torch.autograd.grad(losses.sum(), free, retain_graph=True, materialize_grads=True)[0]
        for term, losses in losses_of(free).items()
    }


def leeway(
    scores: torch.Tensor, losses_of: Losses, other_slopes: Mapping[str, Sequence[torch.Tensor]]
) -> dict[str, tuple[torch.Tensor, torch.Tensor]]:
    """By term: how far below and above the oracle's each token's slope may lie. For nearly all, both are 0."""
    below, at, above = (_slopes(scores + nudge, losses_of) for nudge in (-_NUDGE, 0.0, _NUDGE))
    bounds = {}
    for term, slope in at.items():
        jumps = (below[term] + above[term] - 2 * slope).abs() > _LEAST_JUMP * (1 + slope.abs())
        sides = [torch.where(jumps, side[term], math.nan) for side in (below, above)]
        changes = (torch.stack([slope, *sides, *other_slopes.get(term, ())]) - slope).nan_to_num(0.0)
        bounds[term] = changes.amin(0), changes.amax(0)
    return bounds


def explained(error: torch.Tensor, undecided: Sequence[Undecided]) -> torch.Tensor:
    """The part of `error` that these tokens can account for: a least-squares fit within their bounds."""
    if not undecided:
        return torch.zeros_like(error)
    basis = torch.stack([token.direction for token in undecided], dim=1)
    lowest, highest = error.new_tensor([(token.lowest, token.highest) for token in undecided]).T
    free = torch.linalg.lstsq(basis, error[:, None], driver="gelsd").solution[:, 0]
    weights, gram, pull = free.clamp(lowest, highest), basis.T @ basis, basis.T @ error
    # Once some weights are held at their bounds, the others are no longer the best, so each is refitted in turn.
    for _ in range(_MOST_SWEEPS):
        before = weights.clone()
        for token in gram.diagonal().nonzero().flatten().tolist():
            best = weights[token] + (pull[token] - gram[token] @ weights) / gram[token, token]
            weights[token] = best.clamp(lowest[token], highest[token])
        if (weights - before).norm() <= 1e-9 * weights.norm():
            break
    fitted: torch.Tensor = basis @ weights
    return fitted
