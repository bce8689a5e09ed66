"""The loss of a language model, one sequence at a time, and what each sequence's sum is divided by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict

from trainconform.contract import policies
from trainconform.contract.data import Completion
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.contract.policies import Tokens
from trainconform.contract.recipe import LossOptions
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.objective import ScoredTokens
from trainconform.reference.families import causal
from trainconform.reference.model import Model
from trainconform.reference.objectives import tokens


def scored(model: Model, completion: Completion, objective: LossOptions) -> ScoredTokens:
    """The tokens that are not masked. The sampler stands in for the reference model, of which there is none here."""
    distribution = causal.distribution(model, completion.prompt, completion.tokens, 1.0)
    log_prob, mask = causal.chosen(distribution, completion.tokens)[completion.mask], completion.mask
    old, ones = log_prob.new_tensor(completion.log_probs)[mask], torch.ones_like(log_prob)
    options, advantage = TokenRecipe(**asdict(objective)), completion.advantage * ones
    return ScoredTokens(log_prob, old, old, advantage, ones, options, policies.Objective(), distribution[mask])


def summed_loss(model: Model, completion: Completion, objective: LossOptions, formulas: Formulas) -> torch.Tensor:
    return torch.stack(list(tokens.losses(scored(model, completion, objective), formulas).values())).sum()


def depends_on_split(policy: Tokens) -> bool:
    return policy.aggregation == "token-mean" and policy.denominator == "micro-batch"


def divisor(
    sequence: int, micro_batches: Sequence[Sequence[int]], step_size: int, counts: Sequence[int], policy: Tokens
) -> float:
    """What the summed token losses of one sequence are divided by.

    `micro_batches` are those of its step on all ranks. `counts` has the unmasked tokens of every sequence.
    """
    step = {member for batch in micro_batches for member in batch}
    if policy.aggregation == "token-sum":
        return 1
    if policy.aggregation == "token-mean":
        if policy.denominator == "step":
            return sum(counts[member] for member in step)
        pool = next(b for b in micro_batches if sequence in b) if depends_on_split(policy) else range(len(counts))
        return sum(counts[member] for member in pool) * step_size / len(pool)
    sequences = step_size if policy.empty_sequences == "counted" else sum(counts[member] > 0 for member in step)
    return sequences * (counts[sequence] if policy.aggregation == "sequence-mean" else policy.divisor)
