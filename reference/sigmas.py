"""Says which noise levels (sigmas) training must use for the timesteps of a rollout.

They must be the sampler's. With others a step is scored under another Gaussian than it was drawn from, and its ratio is
not 1 even before the first update. The `sigmas` laws check that, and the oracle scores with this table.
"""

from collections.abc import Sequence

from trainconform.contract.policies import Sigmas


def table(
    timesteps: Sequence[float], stored: Sequence[float] | None, num_train_timesteps: int, policy: Sigmas
) -> list[float]:
    """Returns the sampler's stored sigmas, or else the timesteps scaled to [0, 1].

    Step i goes from sigma i to sigma i + 1, so scaled timesteps get a final 0 for the last step, unless they have one.
    """
    if stored is not None and policy.source == "stored":
        return list(stored)
    sigmas = [timestep / num_train_timesteps for timestep in timesteps]
    return sigmas if sigmas[-1] == 0 else [*sigmas, 0.0]
