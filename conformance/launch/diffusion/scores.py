"""Has the oracle score many pairs of a rollout at once, which is far quicker than a forward for each.

A pair is one denoising step of one sample, and its number is its index in `pairs_of(samples)`. To score it is to run
the model on it, which gives its log-prob and whatever else the loss terms need.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from trainconform.contract.data import Rollout
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Observation, pairs_of
from trainconform.reference.gradient import Score, Scorer


def batches_without_padding(
    scorer: Scorer, pairs: Sequence[tuple[Rollout, int]], pair_numbers: Iterable[int]
) -> list[list[int]]:
    """Sorts the pairs' numbers into batches that can share a forward: one network, and equal text lengths."""
    batches = defaultdict(list)
    for number in pair_numbers:
        sample, step = pairs[number]
        negative_length = sample.negative.length if sample.negative else None
        batches[scorer.network(sample, step), sample.positive.length, negative_length].append(number)
    return list(batches.values())


def scores(scorer: Scorer, observation: Observation[Rollout], pair_numbers: Iterable[int]) -> dict[int, Score]:
    """Returns the score of each pair with one of these numbers."""
    pairs = pairs_of(observation.samples)
    return {
        number: score
        for batch in batches_without_padding(scorer, pairs, pair_numbers)
        for number, score in zip(batch, scorer.score([pairs[number] for number in batch]), strict=True)
    }


def log_probs(scorer: Scorer, observation: Observation[Rollout], pair_numbers: Sequence[int]) -> torch.Tensor:
    """Returns the log-probs of these pairs in their order, as an fp64 vector without a gradient."""
    with torch.no_grad():
        by_pair = scores(scorer, observation, pair_numbers)
    return torch.tensor([by_pair[number].log_prob.item() for number in pair_numbers], dtype=torch.float64)
