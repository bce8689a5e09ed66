"""Computes the advantages that the samples of a diffusion rollout should get, from their rewards and the options.

The suite does not record the trainer's own advantages. It computes the right ones here, so a trainer with wrong
advantages shows up by its gradient.
"""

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
    """Returns the indices of the samples in each group.

    A prompt may come twice in one rollout. Its samples then form one large group if the trainer is declared to group
    "by-id", and otherwise two groups of the usual size.
    """
    by_prompt = defaultdict(list)
    for number, sample in enumerate(samples):
        by_prompt[sample.prompt].append(number)
    if run.declared.policy(Advantages).groups == "by-id":
        return list(by_prompt.values())
    size = run.recipe.group_size
    return [numbers[start : start + size] for numbers in by_prompt.values() for start in range(0, len(numbers), size)]


def _whitened(samples: list[Rollout], policy: Advantages) -> list[Rollout]:
    """Returns the samples with their advantages normalised once more, over the whole rollout."""
    values = [sample.advantage for sample in samples]
    if not any(values):
        return samples
    # Unless the user declares a formula, the advantages have a mean of 0 up to rounding. Subtracting that mean must not
    # turn an advantage of 0 into a tiny one, since some trainers leave out exactly the samples whose advantage is 0.
    has_zero_mean = abs(math.fsum(values)) <= 1e-9 * math.fsum(map(abs, values))
    return [
        sample if has_zero_mean and not sample.advantage else replace(sample, advantage=whitened)
        for sample, whitened in zip(samples, advantages(values, values, policy, "batch"), strict=True)
    ]


def with_advantages(run: RunSeen, rollout: Round) -> Observation[Rollout]:
    """Returns the rollout's observation, with the oracle's advantage on each sample."""
    recipe = run.recipe
    policy = run.declared.policy(Advantages)
    declared_formula = run.declared.objective_file.of_pairs.advantages
    samples = list(rollout.seen.samples)
    all_rewards = [sample.reward for sample in samples]
    for group in groups_of(run, samples):
        group_rewards = [all_rewards[number] for number in group]
        baseline_rewards = group_rewards if recipe.baseline == "group" else all_rewards
        if declared_formula:
            group_advantages = as_declared(declared_formula, group_rewards, all_rewards, policy)
        elif len(set(baseline_rewards)) > 1:
            # Some trainers take the std over pairs, so that each reward counts once for every trained step.
            copies = recipe.pairs_per_sample - recipe.skipped_last if recipe.std_counts_pairs else 1
            of_all_copies = advantages(group_rewards * copies, all_rewards * copies, policy, recipe.baseline)
            group_advantages = of_all_copies[: len(group)]
        else:
            # Rewards that are all equal have no spread to divide by, so these samples keep an advantage of 0.
            continue
        for number, advantage in zip(group, group_advantages, strict=True):
            samples[number] = replace(samples[number], advantage=advantage)
    return replace(rollout.seen, samples=_whitened(samples, policy) if recipe.whitens else samples)
