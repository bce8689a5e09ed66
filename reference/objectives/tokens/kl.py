"""Estimates of the KL divergence from the reference model, from the sampled tokens alone."""

from __future__ import annotations

from trainconform.contract import policies
from trainconform.contract.lazy import torch
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.reference.objectives.tokens.scored import ScoredTokens


def loss(tokens: ScoredTokens, recipe: TokenRecipe, policy: policies.Objective) -> torch.Tensor:
    gap = tokens.log_prob - tokens.reference_log_prob
    estimate = {"k1": gap, "k2": gap**2 / 2, "k3": (-gap).expm1() + gap, "abs": gap.abs()}[recipe.kl_estimator]
    return recipe.kl_beta * (estimate * tokens.log_ratio.exp() if recipe.kl_by_ratio else estimate)
