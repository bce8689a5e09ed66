"""Computes the importance weights that correct for a sampler whose probabilities differ from the trainer's.

An inference engine computes slightly other log-probs than the trainer does on the same weights, and some recipes weigh
each token's loss by the ratio of the two. `objective.corrections` and `launch.gradient` need those weights to know the
right gradient.

In each function, `old` has the trainer's log-probs of one sequence's unmasked tokens, and `sampled` the sampler's.
"""

import math
from collections.abc import Sequence

from trainconform.contract.token_recipe import TokenRecipe


def weights(old: Sequence[float], sampled: Sequence[float], recipe: TokenRecipe) -> list[float | None]:
    """Returns each token's importance weight, or None for a token that is rejected."""
    return [_bounded(math.exp(log_weight), recipe) for log_weight in _log_weights(old, sampled, recipe)]


def ranges(
    old: Sequence[float], sampled: Sequence[float], recipe: TokenRecipe, log_prob_error: float
) -> list[tuple[float, float]]:
    """Returns the lowest and highest weight of each token, if each of `old` may be off by `log_prob_error`.

    A correct trainer's log-probs differ from the oracle's by rounding, so any weight in this range must be accepted.
    A rejected token counts as having weight 0.
    """
    # A sequence's log-weight sums its tokens' errors. They are taken to be independent, so n of them grow as sqrt(n).
    log_weight_error = log_prob_error * {"sequence": math.sqrt(len(old)), "token": 1.0}.get(recipe.correction, 0.0)
    token_ranges = []
    for log_weight in _log_weights(old, sampled, recipe):
        lowest, highest = math.exp(log_weight - log_weight_error), math.exp(log_weight + log_weight_error)
        # A weight may jump to 0 at a bound, so the bounds within the range are candidates as well as its two ends.
        candidates = [lowest, highest, *(bound for bound in recipe.correction_bounds if lowest < bound < highest)]
        bounded = [_bounded(weight, recipe) or 0.0 for weight in candidates]
        token_ranges.append((min(bounded), max(bounded)))
    return token_ranges


def _log_weights(old: Sequence[float], sampled: Sequence[float], recipe: TokenRecipe) -> list[float]:
    """Returns the logarithm of each token's weight, before the bounds are applied."""
    log_ratios = [of_trainer - of_sampler for of_trainer, of_sampler in zip(old, sampled, strict=True)]
    if recipe.correction == "token":
        return log_ratios
    return [math.fsum(log_ratios) if recipe.correction == "sequence" else 0.0] * len(log_ratios)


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
