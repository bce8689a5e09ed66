"""Finds the ratios at which a pair's gradient jumps, such as a clip's edge, whatever formulas its loss has."""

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
_NARROWINGS = 12


class Edge(NamedTuple):
    """A log-ratio on each side of it. On one side this is the pair's own, and on the other the nearest."""

    weaker: float
    stronger: float


def at_log_ratio(pair: ScoredPair, log_ratio: float | None) -> ScoredPair:
    """Holds the pair at that log-ratio, if one is given. It is in fp64, so that no rounding moves it across an edge."""
    if log_ratio is None:
        return pair
    log_prob = pair.log_prob.double()
    return pair._replace(log_prob=log_prob, old_log_prob=log_prob.detach() - log_ratio)


def _slopes(pair: ScoredPair, formulas: Formulas, terms: Collection[str]) -> torch.Tensor:
    """Of the loss, by the log-probability and then by each element of the mean."""
    log_prob, mean = pair.log_prob.detach().requires_grad_(), pair.mean.detach().requires_grad_()
    loss = pairs.loss(pair._replace(log_prob=log_prob, mean=mean), formulas, terms)
    slopes = torch.autograd.grad(loss, [log_prob, mean], materialize_grads=True)
    return torch.cat([slope.double().flatten() for slope in slopes])


def _slopes_at(log_ratio: float, pair: ScoredPair, formulas: Formulas) -> torch.Tensor:
    """The suite's own KL term does not depend on the ratio, and is left out."""
    return _slopes(at_log_ratio(pair, log_ratio), formulas, {POLICY, *formulas.changed_terms})


def is_flat(pair: ScoredPair, formulas: Formulas) -> bool:
    """Whether its policy term has no gradient, as when it is clipped or its advantage is 0."""
    return not _slopes(pair, formulas, [POLICY]).any()


def unclipped(pair: ScoredPair) -> ScoredPair:
    return pair._replace(options=replace(pair.options, clip_range=math.inf, clip_range_high=None))


def released(pair: ScoredPair, formulas: Formulas) -> ScoredPair:
    """Gives a flat pair as it would be if it counted: not clipped, and with an advantage of 1 in place of 0."""
    pair = unclipped(pair)._replace(advantage=pair.advantage if pair.advantage else pair.advantage + 1)
    # A declared term may have a clip that no option moves.
    return at_log_ratio(pair, 0.0) if formulas and is_flat(pair, formulas) else pair


def edge_within(slack: float, pair: ScoredPair, formulas: Formulas) -> Edge | None:
    """Gives the edge that lies no further than `slack` from the pair's log-ratio, if there is one."""
    here = pair.log_ratio.item()
    below, at, above = (_slopes_at(here + shift, pair, formulas) for shift in (-slack, 0.0, slack))
    least_jump = min(_LEAST_JUMP + _FAR_MORE * slack**2, _SURE_JUMP) * max(below.norm(), at.norm(), above.norm())
    if not (below + above - 2 * at).norm() > least_jump:
        return None
    low, high = here - slack, here + slack
    for _ in range(_NARROWINGS):
        # The cut is off the middle, since exactly on an edge torch may give the mean of both sides' slopes.
        slopes = _slopes_at(cut := low + 0.49 * (high - low), pair, formulas)
        low, high = (cut, high) if (slopes - below).norm() < (slopes - above).norm() else (low, cut)
    low, high = min(low, here), max(high, here)
    return Edge(low, high) if below.norm() < above.norm() else Edge(high, low)
