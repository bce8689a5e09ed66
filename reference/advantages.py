"""Group-relative advantages."""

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
    if policy.std == "none":
        return 1.0
    values = group if policy.std_scope == "group" else batch
    mean = _mean(values)
    squares = math.fsum((value - mean) ** 2 for value in values)
    variance = squares / (len(values) - 1 if policy.std == "sample" else len(values))
    if policy.eps_form == "under-root":
        return math.sqrt(variance + policy.eps)
    return max(math.sqrt(variance), policy.eps) if policy.eps_form == "floor" else math.sqrt(variance) + policy.eps


def advantages(
    group: Sequence[float], batch: Sequence[float], policy: Advantages, baseline: str = "group"
) -> list[float]:
    """For the rewards of one group, within the whole batch."""
    mean, by = _mean(group if baseline == "group" else batch), divisor(group, batch, policy)
    return [(reward - mean) / by for reward in group]


def as_declared(formula: Formula, group: Sequence[float], batch: Sequence[float], policy: Advantages) -> list[float]:
    """The same by a user's formula. Where the rewards have no spread to divide by, it is given a spread of 1."""
    pool = group if policy.std_scope == "group" else batch
    further = {"rollout": batch, "spread": (len(pool) > 1 and divisor(group, batch, policy)) or 1.0}
    return declared_advantages(formula, group, {name: value for name, value in further.items() if formula.takes(name)})
