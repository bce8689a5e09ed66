"""From rewards to one advantage for each unmasked token. A masked token is no step of the episode."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from trainconform.contract.formulas import Formula
from trainconform.contract.policies import Advantages
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.reference import advantages as grpo


class Episode(NamedTuple):
    rollout: int
    """The rows of one rollout have one reward, which counts once in its group."""
    reward: float
    """It is earned on the last token."""
    times: Sequence[int]
    """For each token, by which REINFORCE++ discounts."""
    penalties: Sequence[float]
    values: Sequence[float]
    """The critic's, before each token."""

    @property
    def score(self) -> float:
        return self.reward - math.fsum(self.penalties)

    @property
    def rewards(self) -> list[float]:
        last = len(self.penalties) - 1
        return [(self.reward if at == last else 0.0) - penalty for at, penalty in enumerate(self.penalties)]


def _discounted(terms: Sequence[float], times: Sequence[int], factor: float) -> list[float]:
    timed = list(zip(times, terms, strict=True))
    return [math.fsum(factor ** (time - now) * term for time, term in timed if time >= now) for now in times]


def _gae(episode: Episode, recipe: TokenRecipe) -> list[float]:
    values = [*episode.values, 0.0]
    errors = [reward + recipe.gamma * values[at + 1] - values[at] for at, reward in enumerate(episode.rewards)]
    return _discounted(errors, range(len(errors)), recipe.gamma * recipe.gae_lambda)


def value_targets(episode: Episode, recipe: TokenRecipe) -> list[float]:
    return [advantage + value for advantage, value in zip(_gae(episode, recipe), episode.values, strict=True)]


def _whitened(rows: list[list[float]]) -> list[list[float]]:
    """Over the tokens of the whole batch."""
    everything = [value for row in rows for value in row]
    mean, std = statistics.fmean(everything), statistics.stdev(everything)
    return [[(value - mean) / std for value in row] for row in rows]


def _of_rollout(
    number: int, scores: list[float], recipe: TokenRecipe, policy: Advantages, formula: Formula | None
) -> float:
    place = number % recipe.group_size
    group = scores[number - place :][: recipe.group_size]
    if formula:
        return grpo.as_declared(formula, group, scores, policy)[place]
    if recipe.estimator == "grpo":
        return grpo.advantages(group, scores, policy)[place]
    baseline = group[:place] + group[place + 1 :] if recipe.estimator == "rloo" else group
    return scores[number] - statistics.fmean(baseline)


def _unwhitened(
    episodes: Sequence[Episode], recipe: TokenRecipe, policy: Advantages, formula: Formula | None
) -> list[list[float]]:
    if recipe.estimator == "gae" and not formula:
        return [_gae(own, recipe) for own in episodes]
    if recipe.estimator == "reinforce++" and not formula:
        return [_discounted(own.rewards, own.times, recipe.gamma) for own in episodes]
    scores = list({own.rollout: own.score for own in episodes}.values())
    return [[_of_rollout(own.rollout, scores, recipe, policy, formula)] * len(own.penalties) for own in episodes]


def advantages(
    episodes: Sequence[Episode], recipe: TokenRecipe, policy: Advantages, formula: Formula | None = None
) -> list[list[float]]:
    """The episodes of one prompt are neighbours. A declared `formula` takes the place of the estimator."""
    rows = _unwhitened(episodes, recipe, policy, formula)
    return _whitened(rows) if recipe.whitens else rows
