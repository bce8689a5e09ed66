"""Cuts a rank's pairs into optimizer steps, and each step into micro-batches, as ranges of indices."""


def schedule(pairs_per_step: int, steps: int, size: int) -> list[list[range]]:
    plan = []
    for step in range(steps):
        first = step * pairs_per_step
        end = first + pairs_per_step
        plan.append([range(start, min(start + size, end)) for start in range(first, end, size)])
    return plan
