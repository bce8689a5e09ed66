"""The launch laws for a language job. Each module that is imported here judges the law that its docstring names.

Several work on each token's weight, which is how strongly a step's gradient raises that token's log-probability. It is
read off the recorded gradient, whatever the job's loss is, so only `gradient.py` needs that loss's formula.

The records that they read are defined in `contract/language_job.py`. `seen` holds all runs of one launch. A sample is
one completion of a prompt, and a group is the samples of one prompt. A `Row` is one occurrence of a sample in a
forward, and a `Trained` is what one backward pass did to a sample. A sample alone is that sample as the suite reruns
it, without padding or neighbours. A job has a `library` if it uses a training library whose options the suite knows.
Spare groups are those that a job draws beyond what a rollout needs, so that it can choose among them.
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
