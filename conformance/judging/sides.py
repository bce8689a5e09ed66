"""Tells on which side of an edge a trainer had the pairs that lie within rounding of one. Either side is right."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from trainconform.contract.lazy import torch
from trainconform.reference.objectives.pairs.edges import Edge


def sides_taken(
    got: torch.Tensor, expected: torch.Tensor, edges: Mapping[int, Edge], change: Callable[[int, float], torch.Tensor]
) -> dict[int, float]:
    """Gives for each pair the log-ratio at which the oracle comes nearest to the gradient `got`, by least squares.

    `change` gives what is added to `expected` if a pair is held at a log-ratio. The trainer may have clipped the
    norm, so the fit has a common scale.
    """
    weakest = {number: change(number, edge.weaker) for number, edge in edges.items()}
    certain = expected + torch.stack(list(weakest.values())).sum(0)
    # If every pair is on an edge, all that is left here is rounding, to which no scale may be fitted.
    certain = certain * (certain.norm() > 1e-9 * expected.norm())
    jumps = [change(number, edge.stronger) - weakest[number] for number, edge in edges.items()]
    scale, *weights = torch.linalg.lstsq(torch.stack([certain, *jumps], 1), got[:, None]).solution[:, 0].tolist()
    return {
        number: edge.weaker if weight < (scale or 1) / 2 else edge.stronger
        for (number, edge), weight in zip(edges.items(), weights, strict=True)
    }
