"""Works out how much each token weighs in a language model's optimizer step.

A token's weight is the slope of its loss by its log-probability, over the divisor that the loss aggregation gives its
sequence. The divisor is where a trainer's gradient most easily comes to depend on its micro-batches or its ranks. The
`tokens` and `objective` laws build the right gradient with it, and `launch.gradient` compares the weights themselves.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from trainconform.contract import policies
from trainconform.contract.formulas import ENTROPY, POLICY
from trainconform.contract.lazy import torch
from trainconform.contract.objective_file import Formulas
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.objective import ScoredTokens
from trainconform.reference.objectives import combining, tokens

LossesByTerm = Callable[["torch.Tensor"], Mapping[str, "torch.Tensor"]]
"""Maps the scores of a sequence's tokens (log-probs, or a critic's values) to each term's loss for each token."""


def aggregation_of(term: str, recipe: TokenRecipe, policy: policies.Objective) -> policies.Tokens:
    """Returns how the token losses of one term of the objective become one number."""
    if term == ENTROPY and policy.entropy == "micro-batch-mean":
        return policies.Tokens(denominator="micro-batch")
    is_published_gspo = term == POLICY and recipe.surrogate == "gspo" and policy.gspo_aggregation == "sequence-mean"
    return policies.Tokens(
        aggregation="sequence-mean" if is_published_gspo else recipe.aggregation,
        divisor=recipe.divisor,
        denominator=policy.denominator,
        empty_sequences=policy.empty_sequences,
    )


def depends_on_split(policy: policies.Tokens) -> bool:
    """Whether the loss changes with the way that a step is split into micro-batches."""
    return policy.aggregation == "token-mean" and policy.denominator == "micro-batch"


def divisor(
    sequence: int,
    micro_batches: Sequence[Sequence[int]],
    step_size: int,
    token_counts: Sequence[int],
    policy: policies.Tokens,
) -> float:
    """Returns what the summed token losses of one sequence are divided by.

    `micro_batches` has the sequences of the step on all ranks, and `step_size` is how many the step should have.
    `token_counts` has the number of unmasked tokens for every sequence of the generation batch.
    """
    step = {member for batch in micro_batches for member in batch}
    if policy.aggregation == "token-sum":
        return 1
    if policy.aggregation == "token-mean":
        if policy.denominator == "step":
            return sum(token_counts[member] for member in step)
        # The mean length in the micro-batch or in the generation batch stands for that in the step.
        pool: Sequence[int] = range(len(token_counts))
        if depends_on_split(policy):
            pool = next(batch for batch in micro_batches if sequence in batch)
        return sum(token_counts[member] for member in pool) * step_size / len(pool)
    sequences = step_size if policy.empty_sequences == "counted" else sum(token_counts[member] > 0 for member in step)
    return sequences * (token_counts[sequence] if policy.aggregation == "sequence-mean" else policy.divisor)


class StepMember(NamedTuple):
    """A sample in a step of a launch, as far as it bears on the divisors."""

    micro_batch: object
    tokens: int
    """How many of its tokens are trained on."""
    tokens_in_rollout: Sequence[int]
    """That count for each sample of its rollout."""


def divisors(members: Sequence[StepMember], policy: policies.Tokens) -> list[float]:
    """Returns `divisor` for each member of a step. The members may come from different rollouts."""
    if policy.aggregation == "token-mean" and policy.denominator == "generation-batch":
        return [divisor(0, [], len(members), member.tokens_in_rollout, policy) for member in members]
    by_micro_batch = defaultdict(list)
    for number, member in enumerate(members):
        by_micro_batch[member.micro_batch].append(number)
    micro_batches = list(by_micro_batch.values())
    token_counts = [member.tokens for member in members]
    return [divisor(number, micro_batches, len(members), token_counts, policy) for number in range(len(members))]


def loss_slopes(scores: torch.Tensor, losses_of: LossesByTerm) -> dict[str, torch.Tensor]:
    """Returns the derivative of each term's summed loss by each token's score."""
    leaf = scores.detach().requires_grad_()
    with torch.enable_grad():
        return {
            term: torch.autograd.grad(losses.sum(), leaf, retain_graph=True, materialize_grads=True)[0]
            for term, losses in losses_of(leaf).items()
        }


def log_prob_weights(scored: ScoredTokens, formulas: Formulas) -> dict[str, torch.Tensor]:
    """Returns, for each term, how much the summed loss of one sample falls as each token's log-probability rises.

    The suite's entropy bonus is no function of the sampled tokens' probabilities, and is left out.
    """
    scored = scored._replace(options=replace(scored.options, entropy_bonus=0.0))
    slopes = loss_slopes(scored.log_prob, lambda log_prob: tokens.losses(scored._replace(log_prob=log_prob), formulas))
    return {term: -slope for term, slope in slopes.items()}


def entropy_weights(scored: ScoredTokens, formulas: Formulas) -> torch.Tensor:
    """Returns how much the summed loss of one sample falls as the entropy at each token rises."""
    bonus = torch.full_like(scored.log_prob, 0.0 if ENTROPY in formulas.terms else scored.options.entropy_bonus)
    return combining.weighted(bonus, ENTROPY, scored, formulas)
