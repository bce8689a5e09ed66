"""Says how a rank's shard of train pairs is cut into optimizer steps and micro-batches.

The `schedule` laws compare a trainer's plan with this, and the `gradient` laws learn from it which pairs each step
should train on. A shard is one rank's share of the pairs.
"""

from trainconform.contract.policies import Schedule
from trainconform.reference.objection import Objection


def forbidden(pairs_per_step: int, size: int, policy: Schedule) -> Objection | None:
    """Returns why a trainer must refuse this micro-batch size, if it must."""
    if pairs_per_step % size and policy.ragged == "refuse":
        return Objection("ragged-step", "a step that the micro-batch size does not divide")
    return None


def step_pairs(pairs_per_step: int, step: int) -> range:
    return range(step * pairs_per_step, (step + 1) * pairs_per_step)


def sizes(pairs_per_step: int, size: int) -> list[int]:
    """Returns the sizes of a step's micro-batches: 7 pairs at a size of 3 give [3, 3, 1]."""
    full, tail = divmod(pairs_per_step, size)
    return [size] * full + ([tail] if tail else [])


def fits(pairs: int, steps: int, micro_batch_size: int, policy: Schedule) -> bool:
    """Whether a shard of so many pairs can be cut into these steps and micro-batches."""
    return not (pairs % steps or forbidden(pairs // steps, micro_batch_size, policy))
