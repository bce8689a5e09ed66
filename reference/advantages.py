"""Group-relative advantages."""

import math
from collections.abc import Sequence

from trainconform.contract.policies import Advantages


def _mean(values: Sequence[float]) -> float:
    return math.fsum(values) / len(values)


def divisor(group: Sequence[float], batch: Sequence[float], policy: Advantages) -> float:
    if policy.std == "none":
        return 1.0
    values = group if policy.std_scope == "group" else batch
    mean = _mean(values)
    squares = math.fsum((value - mean) ** 2 for value in values)
    return math.sqrt(squares / (len(values) - (policy.std == "sample"))) + policy.eps


def advantages(group: Sequence[float], batch: Sequence[float], policy: Advantages) -> list[float]:
    """For the rewards of one group, within the whole batch."""
    mean, by = _mean(group), divisor(group, batch, policy)
    return [(reward - mean) / by for reward in group]
