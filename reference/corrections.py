"""Corrects for a sampler whose probabilities are not the trainer's."""

import math
from collections.abc import Sequence

from trainconform.contract.token_recipe import TokenRecipe


def weights(old: Sequence[float], sampled: Sequence[float], recipe: TokenRecipe) -> list[float | None]:
    """From the log-probabilities of one sequence's unmasked tokens. None for a token that is rejected."""
    return [_bounded(math.exp(gap), recipe) for gap in _gaps(old, sampled, recipe)]


def ranges(
    old: Sequence[float], sampled: Sequence[float], recipe: TokenRecipe, doubt: float
) -> list[tuple[float, float]]:
    """The least and the most that each token may weigh, if each of `old` is off by chance, by up to `doubt`."""
    reach = doubt * (math.sqrt(len(old)) if recipe.correction == "sequence" else recipe.correction == "token")
    found = []
    for gap in _gaps(old, sampled, recipe):
        least, most = math.exp(gap - reach), math.exp(gap + reach)
        edges = [least, most, *(bound for bound in recipe.correction_bounds if least < bound < most)]
        bounded = [_bounded(weight, recipe) or 0.0 for weight in edges]
        found.append((min(bounded), max(bounded)))
    return found


def _gaps(old: Sequence[float], sampled: Sequence[float], recipe: TokenRecipe) -> list[float]:
    """The logarithm of each token's weight, before its bounds."""
    gaps = [own - other for own, other in zip(old, sampled, strict=True)]
    if recipe.correction == "token":
        return gaps
    return [math.fsum(gaps) if recipe.correction == "sequence" else 0.0] * len(gaps)


def _bounded(weight: float, recipe: TokenRecipe) -> float | None:
    low, high = recipe.correction_bounds
    if recipe.correction == "none":
        return 1.0
    if recipe.beyond_bounds == "cap":
        return min(max(weight, low), high)
    if low <= weight <= high:
        return weight if recipe.beyond_bounds == "zero" else 1.0
    return 0.0 if recipe.beyond_bounds == "zero" else None
