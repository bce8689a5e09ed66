"""The scheduler's table on the training side."""

from collections.abc import Sequence

from trainconform.contract.policies import Sigmas


def table(
    timesteps: Sequence[float], stored: Sequence[float] | None, num_train_timesteps: int, policy: Sigmas
) -> list[float]:
    if stored is not None and policy.source == "stored":
        return list(stored)
    sigmas = [timestep / num_train_timesteps for timestep in timesteps]
    return sigmas if sigmas[-1] == 0 else [*sigmas, 0.0]
