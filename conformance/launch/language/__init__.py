"""The launch laws for a language job. Each module that is listed here judges the law that it is named for.

They work on each token's weight, which is how strongly a step's gradient raises that token's log-probability. Only
`gradient` needs to know the loss.
"""

from trainconform.conformance.launch.language import (  # noqa: F401
    endings,
    gradient,
    groups,
    on_policy,
    options,
    prompts,
    reference,
    resume,
    rewards,
    tokens,
    trains_once,
    update,
    weight_sync,
)
