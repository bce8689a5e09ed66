"""The critic's loss."""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.contract.token_recipe import TokenRecipe


def loss(value: torch.Tensor, old_value: torch.Tensor, target: torch.Tensor, recipe: TokenRecipe) -> torch.Tensor:
    """The squared error: of the value, or of the value held near the old one, whichever is greater."""
    held = old_value + (value - old_value).clamp(-recipe.value_clip_range, recipe.value_clip_range)
    return torch.maximum((value - target).abs(), (held - target).abs()) ** 2
