"""Implements the `schedule` contract: cuts a rank's pairs into optimizer steps, and those into micro-batches."""


def schedule(pairs_per_step: int, steps: int, size: int) -> list[list[range]]:
    plan = []
    for step in range(steps):
        first = step * pairs_per_step
        end = first + pairs_per_step
        plan.append([range(start, min(start + size, end)) for start in range(first, end, size)])
    return plan
