"""The entropy bonus of a language model, which rewards it for keeping its next-token distribution wide."""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import ScoredTokens, term


@term("entropy")
def loss(tokens: ScoredTokens) -> torch.Tensor:
    """Returns −c·H for each token, where c is the bonus and H the entropy. `distribution` holds log-probs."""
    return tokens.options.entropy_bonus * (tokens.distribution.exp() * tokens.distribution).sum(-1)
