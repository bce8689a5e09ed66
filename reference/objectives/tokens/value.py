"""The critic's loss: PPO's clipped squared error between its values and the returns.

A critic is trained only under GAE. `objective.critic` and `launch.gradient` compare its gradient with this loss's.
"""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.contract.policies import Objective
from trainconform.contract.token_recipe import TokenRecipe


def loss(
    value: torch.Tensor, old_value: torch.Tensor, target: torch.Tensor, recipe: TokenRecipe, policy: Objective
) -> torch.Tensor:
    """Returns the greater of two squared errors: that of the value, and that of the value held near the old one."""
    clipped = old_value + (value - old_value).clamp(-recipe.value_clip_range, recipe.value_clip_range)
    squared_error = torch.maximum((value - target).abs(), (clipped - target).abs()) ** 2
    return squared_error / 2 if policy.value_loss == "halved" else squared_error
