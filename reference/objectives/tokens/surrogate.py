"""The policy term: PPO, GSPO or CISPO, weighted for the sampler."""

from __future__ import annotations

from trainconform.contract import policies
from trainconform.contract.lazy import torch
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.reference.objectives import clipped
from trainconform.reference.objectives.tokens.scored import ScoredTokens


def _ratio(tokens: ScoredTokens, recipe: TokenRecipe, policy: policies.Objective) -> torch.Tensor:
    if recipe.surrogate == "sequence":
        return tokens.log_ratio.sum().exp().expand_as(tokens.log_prob)
    if recipe.surrogate != "gspo":
        return tokens.log_ratio.exp()
    of_sequence = tokens.log_ratio.mean().exp()
    if policy.gspo == "sequence":
        return of_sequence.expand_as(tokens.log_prob)
    probability = tokens.log_prob.exp()
    return of_sequence.detach() * probability / probability.detach()


def loss(tokens: ScoredTokens, recipe: TokenRecipe, policy: policies.Objective) -> torch.Tensor:
    ratio = _ratio(tokens, recipe, policy)
    if recipe.surrogate != "cispo":
        return tokens.weight * clipped.surrogate(ratio, tokens.advantage, recipe)
    low, high = recipe.clip_bounds
    held = ratio.detach().clamp(low if policy.cispo_clips == "both-sides" else None, high)
    return -tokens.weight * held * tokens.advantage * tokens.log_prob
