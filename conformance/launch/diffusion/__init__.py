"""The launch laws for a diffusion job. Each module that is listed here judges the law that it is named for.

GRPO trains on pairs, which are single denoising steps of its samples. Other objectives are judged on the rows of their
forwards, each traced back to its sample. A law that differs between the two chooses in its own module.
"""

from trainconform.conformance.launch.diffusion import (  # noqa: F401
    endings,
    gradient,
    groups,
    on_policy,
    options,
    resume,
    rewards,
    trains_once,
    update,
    weight_sync,
)
