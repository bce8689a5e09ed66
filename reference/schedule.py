"""Which pairs of a shard each optimizer step and micro-batch gets."""

from trainconform.contract.policies import Schedule
from trainconform.reference.objection import Objection


def forbidden(pairs_per_step: int, size: int, policy: Schedule) -> Objection | None:
    if pairs_per_step % size and policy.ragged == "refuse":
        return Objection("ragged-step", "a step that the micro-batch size does not divide")
    return None


def step_pairs(pairs_per_step: int, step: int) -> range:
    return range(step * pairs_per_step, (step + 1) * pairs_per_step)


def sizes(pairs_per_step: int, size: int) -> list[int]:
    full, tail = divmod(pairs_per_step, size)
    return [size] * full + ([tail] if tail else [])


def fits(pairs: int, steps: int, micro_batch_size: int, policy: Schedule) -> bool:
    """Whether a shard of so many pairs makes a schedule."""
    return not (pairs % steps or forbidden(pairs // steps, micro_batch_size, policy))
