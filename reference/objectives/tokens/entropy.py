"""The entropy bonus, over the whole vocabulary."""

from __future__ import annotations

from trainconform.contract import policies
from trainconform.contract.lazy import torch
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.reference.objectives.tokens.scored import ScoredTokens


def loss(tokens: ScoredTokens, recipe: TokenRecipe, policy: policies.Objective) -> torch.Tensor:
    """−c·H"""
    return recipe.entropy_bonus * (tokens.distribution.exp() * tokens.distribution).sum(-1)
