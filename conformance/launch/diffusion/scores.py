"""The oracle's scores of many pairs at once, and the advantages that their rewards give."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from trainconform.contract.data import Rollout
from trainconform.contract.launches import Round, RunSeen
from trainconform.contract.observation import Observation, pairs_of
from trainconform.contract.policies import Advantages
from trainconform.reference.advantages import advantages
from trainconform.reference.gradient import Score, Scorer


def scores(scorer: Scorer, seen: Observation[Rollout], numbers: Iterable[int]) -> dict[int, Score]:
    """Scores the pairs with these numbers. Those with the same network and text lengths share one forward."""
    pairs, alike = pairs_of(seen.samples), defaultdict(list)
    for number in numbers:
        sample, step = pairs[number]
        lengths = sample.positive.length, sample.negative and sample.negative.length
        alike[scorer.network(sample, step), lengths].append(number)
    return {
        number: score
        for batch in alike.values()
        for number, score in zip(batch, scorer.score([pairs[number] for number in batch]), strict=True)
    }


def groups(run: RunSeen, samples: Iterable[Rollout]) -> list[list[int]]:
    """Gives the samples' numbers by group. A prompt that comes twice is one group if grouped by id, and else two."""
    by_prompt, size = defaultdict(list), run.recipe.group_size
    for number, sample in enumerate(samples):
        by_prompt[sample.prompt].append(number)
    if run.declared.policy(Advantages).groups == "by-id":
        return list(by_prompt.values())
    return [numbers[start : start + size] for numbers in by_prompt.values() for start in range(0, len(numbers), size)]


def with_advantages(run: RunSeen, rollout: Round) -> Observation[Rollout]:
    """Gives the rollout's observation with the advantages that the oracle computes from its rewards."""
    samples, policy = list(rollout.seen.samples), run.declared.policy(Advantages)
    batch = [sample.reward for sample in samples]
    for group in groups(run, samples):
        rewards = [batch[number] for number in group]
        # Rewards that are all equal have no spread to divide by, and teach nothing.
        if len(set(rewards if run.recipe.baseline == "group" else batch)) > 1:
            for number, advantage in zip(group, advantages(rewards, batch, policy, run.recipe.baseline), strict=True):
                samples[number] = replace(samples[number], advantage=advantage)
    if run.recipe.whitens and any(values := [sample.advantage for sample in samples]):
        whitened = advantages(values, values, policy, "batch")
        samples = [
            replace(sample, advantage=sample.advantage and new) for sample, new in zip(samples, whitened, strict=True)
        ]
    return replace(rollout.seen, samples=samples)
