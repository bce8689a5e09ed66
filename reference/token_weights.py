"""The weight that each token has in one optimizer step of a language job, from the rewards up."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from trainconform.contract import policies
from trainconform.contract.formulas import ENTROPY, POLICY, Formula
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.objective import ScoredTokens
from trainconform.reference import advantages as grpo
from trainconform.reference.objectives import combining, tokens
from trainconform.reference.tokens import divisor

Baseline = Literal["mean", "median", "lower median"]
_BASELINES: Mapping[Baseline, Callable[[Sequence[float]], float]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "lower median": statistics.median_low,
}


def advantages(
    groups: Sequence[Sequence[float]],
    recipe: TokenRecipe,
    policy: policies.Advantages,
    baseline: Baseline = "mean",
    formula: Formula | None = None,
) -> list[list[float]]:
    """For the groups of one rollout. Under `rloo`, a sample's baseline leaves its own score out."""
    batch = [score for group in groups for score in group]

    def of_group(group: Sequence[float]) -> list[float]:
        if formula:
            return grpo.as_declared(formula, group, batch, policy)
        if len(set(group)) == 1:
            return [0.0] * len(group)
        if recipe.estimator == "rloo":
            return [score - (sum(group) - score) / (len(group) - 1) for score in group]
        spread = grpo.divisor(group, batch, policy) if recipe.estimator == "grpo" else 1.0
        return [(score - _BASELINES[baseline](group)) / spread for score in group]

    rows = list(map(of_group, groups))
    everything = [advantage for row in rows for advantage in row]
    if not (recipe.whitens and any(everything)):
        return rows
    mean, spread = statistics.fmean(everything), statistics.stdev(everything) + policy.eps
    return [[(advantage - mean) / spread for advantage in row] for row in rows]


def aggregation_of(term: str, recipe: TokenRecipe, policy: policies.Objective) -> policies.Tokens:
    """How the token losses of one term of the objective become one number."""
    if term == ENTROPY and policy.entropy == "micro-batch-mean":
        return policies.Tokens(denominator="micro-batch")
    is_as_published = term == POLICY and recipe.surrogate == "gspo" and policy.gspo_aggregation == "sequence-mean"
    return policies.Tokens(
        aggregation="sequence-mean" if is_as_published else recipe.aggregation,
        divisor=recipe.divisor,
        denominator=policy.denominator,
        empty_sequences=policy.empty_sequences,
    )


class Member(NamedTuple):
    """A sample of a step."""

    micro_batch: object
    tokens: int
    """How many are trained on."""
    tokens_in_rollout: Sequence[int]
    """The same, for each sample of its rollout."""


def divisors(members: Sequence[Member], policy: policies.Tokens) -> list[float]:
    """What the summed token losses of each member are divided by."""
    if policy.aggregation == "token-mean" and policy.denominator == "generation-batch":
        return [divisor(0, [], len(members), member.tokens_in_rollout, policy) for member in members]
    micro_batches: dict[object, list[int]] = {}
    for number, member in enumerate(members):
        micro_batches.setdefault(member.micro_batch, []).append(number)
    counts, batches = [member.tokens for member in members], list(micro_batches.values())
    return [divisor(number, batches, len(members), counts, policy) for number in range(len(members))]


def slopes(scored: ScoredTokens, formulas: Formulas) -> dict[str, torch.Tensor]:
    """By term: how much the summed loss of one sample falls as each token's log-probability rises.

    The suite's entropy bonus is no function of the sampled tokens' probabilities, and is left out.
    """
    free = scored.log_prob.detach().requires_grad_()
    with torch.enable_grad():
        losses = tokens.losses(
            scored._replace(log_prob=free, options=replace(scored.options, entropy_bonus=0.0)), formulas
        )
        return {name: -torch.autograd.grad(loss.sum(), free)[0] for name, loss in losses.items()}


def entropy_weights(scored: ScoredTokens, formulas: Formulas) -> torch.Tensor:
    """How much the summed loss of one sample falls as the entropy at each token rises."""
    bonus = torch.full_like(scored.log_prob, 0.0 if ENTROPY in formulas.terms else scored.options.entropy_bonus)
    return combining.weighted(bonus, ENTROPY, scored, formulas)
