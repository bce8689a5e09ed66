"""Computes the advantages that the samples of a diffusion rollout should get, from their rewards and the options."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from trainconform.contract.data import Rollout
from trainconform.contract.launches import Round, RunSeen
from trainconform.contract.observation import Observation
from trainconform.contract.policies import Advantages
from trainconform.reference.advantages import advantages, as_declared


def groups_of(run: RunSeen, samples: Iterable[Rollout]) -> list[list[int]]:
    """Returns the samples' numbers by group. A prompt that comes twice is one group if grouped by id, and else two."""
    by_prompt = defaultdict(list)
    for number, sample in enumerate(samples):
        by_prompt[sample.prompt].append(number)
    if run.declared.policy(Advantages).groups == "by-id":
        return list(by_prompt.values())
    size = run.recipe.group_size
    return [numbers[start : start + size] for numbers in by_prompt.values() for start in range(0, len(numbers), size)]


def _whitened(samples: list[Rollout], policy: Advantages) -> list[Rollout]:
    values = [sample.advantage for sample in samples]
    if not any(values):
        return samples
    # Where the mean is 0 but for rounding, as it is without a declared formula, an advantage of 0 stays exactly 0.
    keeps_zeros = abs(math.fsum(values)) <= 1e-9 * math.fsum(map(abs, values))
    return [
        sample if keeps_zeros and not sample.advantage else replace(sample, advantage=whitened)
        for sample, whitened in zip(samples, advantages(values, values, policy, "batch"), strict=True)
    ]


def with_advantages(run: RunSeen, rollout: Round) -> Observation[Rollout]:
    """Returns the rollout's observation, with the oracle's advantage on each sample."""
    recipe = run.recipe
    policy = run.declared.policy(Advantages)
    formula = run.declared.objective_file.of_pairs.advantages
    samples = list(rollout.seen.samples)
    batch = [sample.reward for sample in samples]
    for group in groups_of(run, samples):
        rewards = [batch[number] for number in group]
        if formula:
            values = as_declared(formula, rewards, batch, policy)
        elif len(set(rewards if recipe.baseline == "group" else batch)) > 1:
            # Some trainers take the std over pairs, so that each reward counts once for every trained step.
            copies = recipe.pairs_per_sample - recipe.skipped_last if recipe.std_counts_pairs else 1
            values = advantages(rewards * copies, batch * copies, policy, recipe.baseline)[: len(group)]
        else:
            # Rewards that are all equal have no spread to divide by, and teach nothing.
            continue
        for number, advantage in zip(group, values, strict=True):
            samples[number] = replace(samples[number], advantage=advantage)
    return replace(rollout.seen, samples=_whitened(samples, policy) if recipe.whitens else samples)
