"""Computes the loss of each token for `objective.py`, for the actor (the language model) and for the critic.

The job's `TokenRecipe` chooses among the variants that the `objective` laws try, such as PPO, GSPO or CISPO.
"""

import torch
from torch import Tensor

from trainconform.contract.token_recipe import TokenRecipe
from trainconform.reference.trainer.rows import Rows, log_probs, outputs


def _exp(log_ratio: Tensor) -> Tensor:
    """Caps the exponent, because an overflow would turn even a masked token's 0 into NaN."""
    return log_ratio.clamp(max=20).exp()


def corrected(rows: Rows, recipe: TokenRecipe) -> tuple[Tensor, Tensor]:
    """Returns the importance weights that correct for the sampler's log-probs, and the mask after any rejection."""
    gap = (rows.old - rows.sampled) * rows.mask
    weights = _exp(gap.sum(1, keepdim=True).expand_as(gap) if recipe.correction == "sequence" else gap)
    bounded = weights.clamp(*recipe.correction_bounds)
    if recipe.correction == "none" or recipe.beyond_bounds == "reject":
        return torch.ones_like(gap), rows.mask & (bounded == weights)
    return bounded * (bounded == weights) if recipe.beyond_bounds == "zero" else bounded, rows.mask


def _policy_loss(log_prob: Tensor, rows: Rows, recipe: TokenRecipe) -> Tensor:
    """Returns each token's clipped surrogate loss, times the importance weight that `corrected` gave it."""
    log_ratio = log_prob - rows.old
    if recipe.surrogate == "gspo":
        log_ratio = (log_ratio * rows.mask).sum(1, keepdim=True) / rows.mask.sum(1, keepdim=True).clamp(min=1)
    ratio, advantage = _exp(log_ratio), rows.advantages
    above = recipe.clip_range if recipe.clip_range_high is None else recipe.clip_range_high
    clipped = ratio.clamp(1 - recipe.clip_range, 1 + above)
    if recipe.surrogate == "cispo":
        gain: Tensor = clipped.detach() * advantage * log_prob
    else:
        gain = torch.minimum(ratio * advantage, clipped * advantage)
        gain = torch.where((advantage < 0) & (ratio > recipe.dual_clip), gain.detach(), gain)
    weighted: Tensor = -gain * rows.weights
    return weighted


def _kl(log_prob: Tensor, rows: Rows, recipe: TokenRecipe) -> Tensor:
    """Estimates the KL divergence from the reference model at each token, by the recipe's estimator."""
    gap: Tensor = rows.reference - log_prob
    if recipe.kl_estimator == "k3":
        return _exp(gap) - gap - 1
    return {"k1": -gap, "k2": 0.5 * gap * gap, "abs": gap.abs()}[recipe.kl_estimator]


def actor_losses(model: torch.nn.Module, recipe: TokenRecipe, rows: Rows) -> Tensor:
    log_prob, entropy = log_probs(model, rows, recipe.temperature)
    kl = _kl(log_prob, rows, recipe) * (_exp(log_prob - rows.old) if recipe.kl_by_ratio else 1)
    return _policy_loss(log_prob, rows, recipe) + recipe.kl_beta * kl - recipe.entropy_bonus * entropy


def critic_losses(critic: torch.nn.Module, recipe: TokenRecipe, rows: Rows) -> Tensor:
    """Returns PPO's clipped value loss. `rows.values` holds the critic's values from before this batch's steps."""
    values = outputs(critic, rows)[..., 0]
    near = values.clamp(rows.values - recipe.value_clip_range, rows.values + recipe.value_clip_range)
    return 0.5 * torch.maximum((values - rows.returns).square(), (near - rows.returns).square())


def aggregated(losses: Tensor, rows: Rows, tokens: Tensor, sequences: Tensor, recipe: TokenRecipe) -> Tensor:
    """Returns a micro-batch's share of the loss of a step that has `tokens` and `sequences` over all ranks."""
    sums: Tensor = (losses * rows.mask).sum(1)
    if recipe.aggregation == "token-mean":
        return sums.sum() / tokens
    if recipe.aggregation == "sequence-mean":
        means: Tensor = sums / rows.length.clamp(min=1)
        return means.sum() / sequences
    return sums.sum() / (sequences * recipe.divisor if recipe.aggregation == "constant-divisor" else 1)
