"""Finds edges: the ratios at which a pair's gradient jumps, as at the end of a clip range.

Rounding may put a pair that lies near an edge on either side of it, and both sides are then right. Edges are found
numerically, so that those of a user's formulas are found too.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from trainconform.contract.formulas import POLICY
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.objective import ScoredPair
from trainconform.reference.objectives import pairs

# Over a distance d in the log-ratio, a smooth loss bends by about d² of its slope. What bends far more has an edge.
_FAR_MORE = 10
_LEAST_JUMP, _SURE_JUMP = 1e-6, 0.25
_BISECTIONS = 12


class Edge(NamedTuple):
    """Two log-ratios, one on each side of an edge. One is the pair's own, and the other lies just across the edge."""

    weaker: float
    """The log-ratio on the side with the smaller gradient, such as the clipped side."""
    stronger: float


def at_log_ratio(pair: ScoredPair, log_ratio: float | None) -> ScoredPair:
    """Returns the pair with its old log-prob moved so that it has this log-ratio, or unchanged for None.

    This is called holding the pair at a log-ratio. The result is in fp64, so rounding cannot move it across an edge.
    """
    if log_ratio is None:
        return pair
    log_prob = pair.log_prob.double()
    return pair._replace(log_prob=log_prob, old_log_prob=log_prob.detach() - log_ratio)


def _slopes(pair: ScoredPair, formulas: Formulas, terms: Collection[str]) -> torch.Tensor:
    """Returns the derivatives of the loss by the log-probability and by each element of the mean, as one vector."""
    log_prob, mean = pair.log_prob.detach().requires_grad_(), pair.mean.detach().requires_grad_()
    loss = pairs.loss(pair._replace(log_prob=log_prob, mean=mean), formulas, terms)
    slopes = torch.autograd.grad(loss, [log_prob, mean], materialize_grads=True)
    return torch.cat([slope.double().flatten() for slope in slopes])


def _slopes_at(log_ratio: float, pair: ScoredPair, formulas: Formulas) -> torch.Tensor:
    """Returns `_slopes` at another log-ratio. The suite's KL term does not depend on the ratio, and is left out."""
    return _slopes(at_log_ratio(pair, log_ratio), formulas, {POLICY, *formulas.changed_terms})


def is_flat(pair: ScoredPair, formulas: Formulas) -> bool:
    """Whether the pair's policy term has no gradient, as when it is clipped or its advantage is 0."""
    return not _slopes(pair, formulas, [POLICY]).any()


def unclipped(pair: ScoredPair) -> ScoredPair:
    return pair._replace(options=replace(pair.options, clip_range=math.inf, clip_range_high=None))


def released(pair: ScoredPair, formulas: Formulas) -> ScoredPair:
    """Returns a flat pair (see `is_flat`) as it would be if it had a gradient.

    The clip is lifted, and an advantage of 0 becomes 1. That gradient shows whether a trainer trained on the pair.
    """
    pair = unclipped(pair)._replace(advantage=pair.advantage if pair.advantage else pair.advantage + 1)
    # A declared term may have a clip that no option moves.
    return at_log_ratio(pair, 0.0) if formulas and is_flat(pair, formulas) else pair


def edge_within(slack: float, pair: ScoredPair, formulas: Formulas) -> Edge | None:
    """Returns the edge that lies no further than `slack` from the pair's log-ratio, if there is one."""
    log_ratio = pair.log_ratio.item()
    below, middle, above = (_slopes_at(log_ratio + shift, pair, formulas) for shift in (-slack, 0.0, slack))
    bend = (below + above - 2 * middle).norm()
    least_jump = min(_LEAST_JUMP + _FAR_MORE * slack**2, _SURE_JUMP) * max(below.norm(), middle.norm(), above.norm())
    if not bend > least_jump:
        return None
    low, high = log_ratio - slack, log_ratio + slack
    for _ in range(_BISECTIONS):
        # The cut is off the middle, since exactly on an edge torch may give the mean of both sides' slopes.
        cut = low + 0.49 * (high - low)
        slopes = _slopes_at(cut, pair, formulas)
        if (slopes - below).norm() < (slopes - above).norm():
            low = cut
        else:
            high = cut
    low, high = min(low, log_ratio), max(high, log_ratio)
    return Edge(low, high) if below.norm() < above.norm() else Edge(high, low)
