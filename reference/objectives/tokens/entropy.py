"""The entropy bonus, over the whole vocabulary."""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import ScoredTokens, term


@term("entropy")
def loss(tokens: ScoredTokens) -> torch.Tensor:
    """−c·H"""
    return tokens.options.entropy_bonus * (tokens.distribution.exp() * tokens.distribution).sum(-1)
