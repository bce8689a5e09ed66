"""The oracle's scores of many pairs at once, and the advantages that their rewards give."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from trainconform.contract.data import Rollout
from trainconform.contract.launches import Round, RunSeen
from trainconform.contract.observation import Observation, pairs_of
from trainconform.contract.policies import Advantages
from trainconform.reference.advantages import advantages, as_declared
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
    batch, formula = [sample.reward for sample in samples], run.declared.objective_file.of_pairs.advantages
    for group in groups(run, samples):
        rewards = [batch[number] for number in group]
        if formula:
            values = as_declared(formula, rewards, batch, policy)
        elif len(set(rewards if run.recipe.baseline == "group" else batch)) > 1:
            copies = run.recipe.pairs_per_sample - run.recipe.skipped_last if run.recipe.std_counts_pairs else 1
            values = advantages(rewards * copies, batch * copies, policy, run.recipe.baseline)[: len(group)]
        else:
            # Rewards that are all equal have no spread to divide by, and teach nothing.
            continue
        for number, advantage in zip(group, values, strict=True):
            samples[number] = replace(samples[number], advantage=advantage)
    if run.recipe.whitens and any(values := [sample.advantage for sample in samples]):
        # Where the mean is 0 but for rounding, as it is without a declared formula, an advantage of 0 stays one.
        keeps_zeros = abs(math.fsum(values)) <= 1e-9 * math.fsum(map(abs, values))
        samples = [
            sample if keeps_zeros and not sample.advantage else replace(sample, advantage=new)
            for sample, new in zip(samples, advantages(values, values, policy, "batch"), strict=True)
        ]
    return replace(rollout.seen, samples=samples)
