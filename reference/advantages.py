"""Computes group-relative advantages, as in GRPO: each reward less its group's mean, over a standard deviation.

The `advantages` laws compare a trainer's values with these, and the gradient laws start from them. Correct trainers
differ in the kind of standard deviation and in the place of its epsilon, so the declared policy chooses both.
"""

import math
from collections.abc import Sequence

from trainconform.contract.formulas import Formula
from trainconform.contract.policies import Advantages
from trainconform.reference.objectives.calling import declared_advantages

FURTHER_ARGUMENTS = ("rollout", "spread")
"""What a declared formula may take besides the rewards of its group."""


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def divisor(group: Sequence[float], batch: Sequence[float], policy: Advantages) -> float:
    """Returns the standard deviation that a group's rewards are divided by, with the epsilon in its declared place."""
    if policy.std == "none":
        return 1.0
    values = group if policy.std_scope == "group" else batch
    mean = _mean(values)
    squares = math.fsum((value - mean) ** 2 for value in values)
    variance = squares / (len(values) - 1 if policy.std == "sample" else len(values))
    if policy.eps_form == "under-root":
        return math.sqrt(variance + policy.eps)
    if policy.eps_form == "floor":
        return max(math.sqrt(variance), policy.eps)
    return math.sqrt(variance) + policy.eps


def advantages(
    group: Sequence[float], batch: Sequence[float], policy: Advantages, baseline: str = "group"
) -> list[float]:
    """Returns an advantage for each reward of `group`. `batch` holds the rewards of all groups."""
    mean = _mean(group if baseline == "group" else batch)
    spread = divisor(group, batch, policy)
    return [(reward - mean) / spread for reward in group]


def as_declared(formula: Formula, group: Sequence[float], batch: Sequence[float], policy: Advantages) -> list[float]:
    """Returns the advantages that a user's formula gives. Its argument `spread` is 1 if the divisor would be 0."""
    pool = group if policy.std_scope == "group" else batch
    spread = divisor(group, batch, policy) if len(pool) > 1 else 0.0
    further = {"rollout": batch, "spread": spread or 1.0}
    return declared_advantages(formula, group, {name: value for name, value in further.items() if formula.takes(name)})
