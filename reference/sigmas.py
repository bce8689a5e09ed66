"""The scheduler's table on the training side."""

from collections.abc import Sequence


def table(timesteps: Sequence[float], stored: Sequence[float] | None, num_train_timesteps: int) -> list[float]:
    if stored is not None:
        return list(stored)
    return [timestep / num_train_timesteps for timestep in timesteps] + [0.0]
