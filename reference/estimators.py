"""Turns a language model's rewards into advantages, by GRPO, RLOO, REINFORCE++ or GAE.

The `objective` laws and `launch.gradient` start from these, and never from the trainer's own advantages, so that a
wrong estimator shows as a wrong gradient.

Only unmasked tokens are steps of an episode. A masked token, such as a tool's output, gets no advantage.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from trainconform.contract.formulas import Formula
from trainconform.contract.policies import Advantages, Objective
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.reference import advantages as grpo

Baseline = Literal["mean", "median", "lower median"]
_BASELINES: Mapping[Baseline, Callable[[Sequence[float]], float]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "lower median": statistics.median_low,
}


class Episode(NamedTuple):
    """One sequence as an RL episode. Each list has an entry for each unmasked token."""

    rollout: int
    """The number of its rollout. Sequences of one rollout share a reward, which counts once in their group."""
    reward: float
    """The reward, which is earned on the last token."""
    times: Sequence[int]
    """The time step of each token, by which REINFORCE++ discounts. See `discount_times`."""
    penalties: Sequence[float]
    """The KL penalties that are subtracted from the reward."""
    values: Sequence[float]
    """The critic's value before each token."""

    @property
    def score(self) -> float:
        return self.reward - math.fsum(self.penalties)

    @property
    def token_rewards(self) -> list[float]:
        last = len(self.penalties) - 1
        return [(self.reward if index == last else 0.0) - penalty for index, penalty in enumerate(self.penalties)]


def discount_times(positions: Sequence[int], policy: Objective) -> Sequence[int]:
    """Returns `Episode.times` for the unmasked tokens at these positions of a completion.

    Trainers differ on whether the masked tokens between them let time pass, so the policy says which.
    """
    return positions if policy.discount == "by-position" else range(len(positions))


def _discounted_sums(terms: Sequence[float], times: Sequence[int], factor: float) -> list[float]:
    """Returns, for each time, the discounted sum of the terms from that time on."""
    timed = list(zip(times, terms, strict=True))
    return [math.fsum(factor ** (time - now) * term for time, term in timed if time >= now) for now in times]


def _gae(episode: Episode, recipe: TokenRecipe) -> list[float]:
    values = [*episode.values, 0.0]
    td_errors = [
        reward + recipe.gamma * values[index + 1] - values[index] for index, reward in enumerate(episode.token_rewards)
    ]
    return _discounted_sums(td_errors, range(len(td_errors)), recipe.gamma * recipe.gae_lambda)


def value_targets(episode: Episode, recipe: TokenRecipe, policy: Objective) -> list[float]:
    """Returns the returns that the critic is trained towards."""
    if policy.value_targets == "without-kl-reward":
        episode = episode._replace(penalties=[0.0] * len(episode.penalties))
    return [advantage + value for advantage, value in zip(_gae(episode, recipe), episode.values, strict=True)]


def _whitened(rows: list[list[float]], eps: float = 0.0) -> list[list[float]]:
    """Shifts and scales the values of all rows together, to a mean of 0 and a standard deviation of 1."""
    values = [value for row in rows for value in row]
    mean, std = statistics.fmean(values), statistics.stdev(values) + eps
    return [[(value - mean) / std if std else 0.0 for value in row] for row in rows]


def _compared_within_groups(
    groups: Sequence[Sequence[float]],
    recipe: TokenRecipe,
    policy: Advantages,
    formula: Formula | None,
    baseline: Baseline = "mean",
) -> list[list[float]]:
    batch = [score for group in groups for score in group]

    def group_advantages(group: Sequence[float]) -> list[float]:
        if formula:
            return grpo.as_declared(formula, group, batch, policy)
        if len(set(group)) == 1:
            return [0.0] * len(group)
        if recipe.estimator == "rloo":
            # Each sample's baseline is the mean of the other samples.
            return [score - (sum(group) - score) / (len(group) - 1) for score in group]
        spread = grpo.divisor(group, batch, policy) if recipe.estimator == "grpo" else 1.0
        return [(score - _BASELINES[baseline](group)) / spread for score in group]

    return list(map(group_advantages, groups))


def sample_advantages(
    groups: Sequence[Sequence[float]],
    recipe: TokenRecipe,
    policy: Advantages,
    formula: Formula | None = None,
    baseline: Baseline = "mean",
) -> list[list[float]]:
    """Returns one advantage for each score in the groups of a batch. Whitening counts each sample once."""
    rows = _compared_within_groups(groups, recipe, policy, formula, baseline)
    return _whitened(rows, policy.eps) if recipe.whitens and any(map(any, rows)) else rows


def _unwhitened_token_advantages(
    episodes: Sequence[Episode], recipe: TokenRecipe, policy: Advantages, formula: Formula | None
) -> list[list[float]]:
    if recipe.estimator == "gae" and not formula:
        return [_gae(episode, recipe) for episode in episodes]
    if recipe.estimator == "reinforce++" and not formula:
        return [_discounted_sums(episode.token_rewards, episode.times, recipe.gamma) for episode in episodes]
    scores = list({episode.rollout: episode.score for episode in episodes}.values())
    groups = [scores[start : start + recipe.group_size] for start in range(0, len(scores), recipe.group_size)]
    by_rollout = [advantage for row in _compared_within_groups(groups, recipe, policy, formula) for advantage in row]
    return [[by_rollout[episode.rollout]] * len(episode.penalties) for episode in episodes]


def token_advantages(
    episodes: Sequence[Episode], recipe: TokenRecipe, policy: Advantages, formula: Formula | None = None
) -> list[list[float]]:
    """Returns one advantage for each token of a batch's episodes. Whitening counts each token once.

    The episodes of one prompt must be neighbours. A declared `formula` takes the place of the estimator.
    """
    rows = _unwhitened_token_advantages(episodes, recipe, policy, formula)
    return _whitened(rows) if recipe.whitens else rows
