"""Corrects for a sampler whose probabilities are not the trainer's."""

import math
from collections.abc import Sequence

from trainconform.contract.token_recipe import TokenRecipe


def weights(old: Sequence[float], sampled: Sequence[float], recipe: TokenRecipe) -> list[float | None]:
    """From the log-probabilities of one sequence's unmasked tokens. None for a token that is rejected."""
    gaps = [own - other for own, other in zip(old, sampled, strict=True)]
    if recipe.correction == "none":
        return [1.0] * len(gaps)
    if recipe.correction == "sequence":
        gaps = [math.fsum(gaps)] * len(gaps)
    return [_bounded(math.exp(gap), recipe) for gap in gaps]


def _bounded(weight: float, recipe: TokenRecipe) -> float | None:
    low, high = recipe.correction_bounds
    if recipe.beyond_bounds == "cap":
        return min(max(weight, low), high)
    if low <= weight <= high:
        return weight if recipe.beyond_bounds == "zero" else 1.0
    return 0.0 if recipe.beyond_bounds == "zero" else None
