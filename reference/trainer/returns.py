"""Estimates the advantage of each token for `objective.py`, by GRPO, RLOO, REINFORCE++ or GAE.

A prompt's samples may lie on several ranks, so group statistics and whitening are reduced over all ranks. Otherwise the
advantages would depend on how the batch was split.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from trainconform.contract.token_recipe import TokenRecipe
from trainconform.reference.trainer.advantages import advantages
from trainconform.reference.trainer.rows import Rows


def _whitened(values: Tensor, mask: Tensor) -> Tensor:
    """Shifts and scales the values, so that those under `mask` on all ranks have a mean of 0 and a std of 1."""
    kept = values[mask].double()
    moments = torch.stack([torch.ones_like(kept).sum(), kept.sum(), kept.square().sum()])
    dist.all_reduce(moments)
    count, total, squares = map(float, moments)
    return (values - total / count) / math.sqrt((squares - total**2 / count) / (count - 1) + 1e-8)


def _group_relative(scores: Tensor, rollouts: Tensor, recipe: TokenRecipe) -> Tensor:
    """Returns each row's advantage within its group. `rollouts` gives each row's place in the whole batch.

    The scores are gathered by a maximum and not a sum, since several rows or ranks may hold the same rollout.
    """
    all_scores = scores.new_full([recipe.prompts * recipe.group_size], -math.inf).index_put((rollouts,), scores)
    dist.all_reduce(all_scores, dist.ReduceOp.MAX)
    groups = all_scores.view(-1, recipe.group_size)
    relative = groups - groups.mean(1, keepdim=True)
    if recipe.estimator == "rloo":
        relative = relative * recipe.group_size / (recipe.group_size - 1)
    elif recipe.estimator == "grpo":
        labels = [row // recipe.group_size for row in range(groups.numel())]
        relative = scores.new_tensor(advantages(groups.flatten().tolist(), labels))
    return relative.flatten()[rollouts]


def _gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, decay: float) -> Tensor:
    """Computes generalised advantage estimation from the last token to the first, stepping over masked tokens."""
    result = torch.zeros_like(rewards)
    running = next_value = torch.zeros_like(rewards[:, 0])
    for column in reversed(range(rewards.shape[1])):
        error = rewards[:, column] + gamma * next_value - values[:, column]
        running = torch.where(mask[:, column], error + gamma * decay * running, running)
        next_value = torch.where(mask[:, column], values[:, column], next_value)
        result[:, column] = running
    return result


def estimate(outcomes: Tensor, rows: Rows, recipe: TokenRecipe) -> tuple[Tensor, Tensor]:
    """Returns the advantages and the critic's targets. `outcomes` holds the reward of each completion."""
    rewards = -recipe.reward_kl_beta * (rows.old - rows.reference) * rows.mask
    # The outcome goes to the last token. Columns lag `ids` by one (see `rows.py`), so that is the length less 2.
    rewards[range(len(outcomes)), (rows.ids != 0).sum(1) - 2] += outcomes
    if recipe.estimator == "gae":
        raw = _gae(rewards, rows.values, rows.mask, recipe.gamma, recipe.gae_lambda)
    elif recipe.estimator == "reinforce++":
        raw = _gae(rewards, torch.zeros_like(rewards), rows.mask, recipe.gamma, 1)
    else:
        raw = _group_relative(rewards.sum(1), rows.rollouts, recipe)[:, None].expand_as(rewards)
    return _whitened(raw, rows.mask & rows.is_local) if recipe.whitens else raw, raw + rows.values
