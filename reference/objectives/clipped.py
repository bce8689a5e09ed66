"""The clipped policy gradient."""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.contract.recipe import Objective
from trainconform.reference.objectives.scored import Scored


def surrogate(ratio: torch.Tensor, advantage: torch.Tensor | float, objective: Objective) -> torch.Tensor:
    """max(−A·min(ρ, c), −A·clip(ρ)). The dual clip c lies above the clip range, so it bears only on A < 0."""
    unclipped, clipped = ratio.clamp(max=objective.dual_clip), ratio.clamp(*objective.clip_bounds)
    return torch.maximum(-advantage * unclipped, -advantage * clipped)


def loss(sample: Scored, objective: Objective) -> torch.Tensor:
    limit = objective.advantage_limit
    return surrogate(sample.ratio, max(-limit, min(limit, sample.advantage)), objective)
