"""The policy term of diffusion GRPO: PPO's clipped loss, on an advantage that is clamped to its limit."""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import ScoredPair, term
from trainconform.reference.objectives.clipping import clipped_loss


@term("policy")
def loss(pair: ScoredPair) -> torch.Tensor:
    limit = pair.options.advantage_limit
    return clipped_loss(pair.ratio, pair.advantage.clamp(-limit, limit), pair.options)
