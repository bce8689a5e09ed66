"""PPO's clipped loss, which the diffusion and the language objectives share."""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.contract.recipe import LossOptions


def clipped_loss(ratio: torch.Tensor, advantage: torch.Tensor, options: LossOptions) -> torch.Tensor:
    """Returns max(−A·min(ρ, c), −A·clip(ρ)). The dual clip c lies above the clip range, so it bears only on A < 0."""
    unclipped, clipped = ratio.clamp(max=options.dual_clip), ratio.clamp(*options.clip_bounds)
    return torch.maximum(-advantage * unclipped, -advantage * clipped)
