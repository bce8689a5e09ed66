"""The loss terms of a language model. Each gives one loss for each trained token of one sequence."""

from __future__ import annotations

from collections.abc import Callable

from trainconform.contract import policies
from trainconform.contract.lazy import torch
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.reference.objectives import POLICY
from trainconform.reference.objectives.tokens import entropy, kl, surrogate
from trainconform.reference.objectives.tokens.scored import ScoredTokens

Term = Callable[[ScoredTokens, TokenRecipe, policies.Objective], "torch.Tensor"]
KL, ENTROPY = "KL", "the entropy bonus"


def terms(recipe: TokenRecipe) -> dict[str, Term]:
    """Those that are switched on, by the name that blame gives them."""
    on: dict[str, Term] = {POLICY: surrogate.loss}
    if recipe.kl_beta:
        on[KL] = kl.loss
    if recipe.entropy_bonus:
        on[ENTROPY] = entropy.loss
    return on
