"""The on-policy gradient of a language model, one sequence at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trainconform.contract.lazy import torch
from trainconform.contract.policies import Tokens


class Score(NamedTuple):
    log_probs: list[float]
    gradient: torch.Tensor
    """Of the sum of the unmasked log-probabilities, as one fp64 vector on the CPU."""


def score(model: torch.nn.Module, prompt: list[int], tokens: list[int], mask: list[bool]) -> Score:
    """Alone and unpadded, in the model's dtype."""
    parameters = list(model.parameters())
    logits = model(torch.tensor([prompt + tokens], device=parameters[0].device)).logits[0]
    before = [logits[len(prompt) + at - 1] for at in range(len(tokens))]
    log_probs = [row[token] - row.logsumexp(0) for row, token in zip(before, tokens, strict=True)]
    total = torch.stack([log_prob * kept for log_prob, kept in zip(log_probs, mask, strict=True)]).sum()
    parts = torch.autograd.grad(total, parameters)
    return Score([value.item() for value in log_probs], torch.cat([part.flatten() for part in parts]).cpu().double())


def depends_on_split(policy: Tokens) -> bool:
    return policy.aggregation == "token-mean" and policy.denominator == "micro-batch"


def divisor(
    sequence: int, micro_batches: Sequence[Sequence[int]], step_size: int, counts: Sequence[int], policy: Tokens
) -> float:
    """What the summed token losses of one sequence are divided by.

    `micro_batches` are those of its step on all ranks. `counts` has the unmasked tokens of every sequence.
    """
    step = [member for batch in micro_batches for member in batch]
    if policy.aggregation == "token-sum":
        return 1
    if policy.aggregation == "token-mean":
        if policy.denominator == "step":
            return sum(counts[member] for member in step)
        pool = next(b for b in micro_batches if sequence in b) if depends_on_split(policy) else range(len(counts))
        return sum(counts[member] for member in pool) * step_size / len(pool)
    sequences = step_size if policy.empty_sequences == "counted" else sum(counts[member] > 0 for member in step)
    return sequences * (counts[sequence] if policy.aggregation == "sequence-mean" else policy.divisor)
