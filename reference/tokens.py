"""Computes a language model's loss on one completion whose advantage is given, for the `tokens` contract.

Those laws ask only what a trainer divides its losses by. The loss is therefore returned as a plain sum, and
`conformance/judging/sequences.py` divides it.
"""

from __future__ import annotations

from dataclasses import asdict

from trainconform.contract import policies
from trainconform.contract.data import Completion
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.contract.recipe import LossOptions
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.objective import ScoredTokens
from trainconform.reference.families import causal
from trainconform.reference.model import Model
from trainconform.reference.objectives import tokens


def _scored(model: Model, completion: Completion, options: LossOptions) -> ScoredTokens:
    """Scores the unmasked tokens. This contract has no reference model, so the sampler stands in for it."""
    distribution = causal.distribution(model, completion.prompt, completion.tokens, 1.0)
    log_prob = causal.chosen(distribution, completion.tokens)[completion.mask]
    sampled = log_prob.new_tensor(completion.log_probs)[completion.mask]
    ones = torch.ones_like(log_prob)
    return ScoredTokens(
        log_prob=log_prob,
        old_log_prob=sampled,
        reference_log_prob=sampled,
        advantage=completion.advantage * ones,
        correction=ones,
        options=TokenRecipe(**asdict(options)),
        conventions=policies.Objective(),
        vocabulary_log_probs=distribution[completion.mask],
    )


def summed_loss(model: Model, completion: Completion, options: LossOptions, formulas: Formulas) -> torch.Tensor:
    """Returns the sum over all terms and all unmasked tokens."""
    losses = tokens.losses(_scored(model, completion, options), formulas)
    return torch.stack(list(losses.values())).sum()
