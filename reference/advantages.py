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
