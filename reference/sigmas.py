"""Says which noise levels (sigmas) training must use for the timesteps of a rollout."""

from collections.abc import Sequence

from trainconform.contract.policies import Sigmas


def table(
    timesteps: Sequence[float], stored: Sequence[float] | None, num_train_timesteps: int, policy: Sigmas
) -> list[float]:
    """Returns the sampler's stored sigmas, or else the timesteps scaled to [0, 1] and ending in one zero."""
    if stored is not None and policy.source == "stored":
        return list(stored)
    sigmas = [timestep / num_train_timesteps for timestep in timesteps]
    return sigmas if sigmas[-1] == 0 else [*sigmas, 0.0]
