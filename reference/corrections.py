"""Computes the importance weights that correct for a sampler whose probabilities differ from the trainer's.

In each function, `old` has the trainer's log-probs of one sequence's unmasked tokens, and `sampled` the sampler's.
"""

import math
from collections.abc import Sequence

from trainconform.contract.token_recipe import TokenRecipe


def weights(old: Sequence[float], sampled: Sequence[float], recipe: TokenRecipe) -> list[float | None]:
    """Returns each token's importance weight, or None for a token that is rejected."""
    return [_bounded(math.exp(log_weight), recipe) for log_weight in _log_weights(old, sampled, recipe)]


def ranges(
    old: Sequence[float], sampled: Sequence[float], recipe: TokenRecipe, doubt: float
) -> list[tuple[float, float]]:
    """Returns the least and the most that each token may weigh, if rounding moves each of `old` by up to `doubt`."""
    # A sequence's weight sums the errors of its tokens. These are independent, so the sum grows as the root.
    reach = doubt * {"sequence": math.sqrt(len(old)), "token": 1.0}.get(recipe.correction, 0.0)
    token_ranges = []
    for log_weight in _log_weights(old, sampled, recipe):
        least, most = math.exp(log_weight - reach), math.exp(log_weight + reach)
        extremes = [least, most, *(bound for bound in recipe.correction_bounds if least < bound < most)]
        bounded = [_bounded(weight, recipe) or 0.0 for weight in extremes]
        token_ranges.append((min(bounded), max(bounded)))
    return token_ranges


def _log_weights(old: Sequence[float], sampled: Sequence[float], recipe: TokenRecipe) -> list[float]:
    """Returns the logarithm of each token's weight, before the bounds are applied."""
    gaps = [of_trainer - of_sampler for of_trainer, of_sampler in zip(old, sampled, strict=True)]
    if recipe.correction == "token":
        return gaps
    return [math.fsum(gaps) if recipe.correction == "sequence" else 0.0] * len(gaps)


def _bounded(weight: float, recipe: TokenRecipe) -> float | None:
    """Caps, zeroes or rejects a weight that lies beyond the recipe's bounds. None means that it is rejected."""
    low, high = recipe.correction_bounds
    if recipe.correction == "none":
        return 1.0
    if recipe.beyond_bounds == "cap":
        return min(max(weight, low), high)
    if low <= weight <= high:
        return weight if recipe.beyond_bounds == "zero" else 1.0
    return 0.0 if recipe.beyond_bounds == "zero" else None
