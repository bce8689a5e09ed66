"""The laws that judge the launch of a diffusion trainer. A launch is a training script with its options.

The suite shrinks the job to a tiny model, runs it several times with rewards that it chooses, and records each run. The
functions here only read those records, and never call the trainer. `conformance/test_launch.py` declares the laws and
calls the modules that are imported below, one for each law (`endings` has two). The other modules are their helpers.

A law gets a `LaunchSeen`, called `launch` here, which holds these runs:

- `exact` runs in fp32, so that rounding cannot hide a small fault.
- `native` runs in the launch's own dtype, such as bf16. Its last rollout has a NaN reward, which the job may refuse but
  must not hang on.
- `resumed` starts from a saved checkpoint, to show whether training goes on as if it had never stopped.
- `long` is `exact` with more rollouts. It is made only if an EMA or the SDE window had not yet moved in `exact`.
- `all_equal` has a rollout whose rewards are all equal. It is made only for a trainer that leaves out samples with an
  advantage of 0, since that trainer then has nothing to train on.

These terms describe a run:

- The **recipe** is what the launch's options ask for. A **setting** is one of its fields, and an **option** is the
  trainer's flag for it. A **policy** is a declared choice on which correct trainers differ.
- A **rollout** (a `Round`) is one round of sampling and the training on it. `rollout.seen` is its **observation**: the
  samples, and the weights, forwards and gradient of each optimizer step.
- A **sample** is the denoising trajectory of one image. Its class is named `Rollout`. The samples of one prompt form a
  **group**.
- An **engine** is a separate sampling server, whose requests are in `rollout.served`. A trainer without one samples by
  itself, and its samples are described in `rollout.drawn`.
- The **SDE window** is the set of denoising steps that draw noise. A **pair** is one such step of one sample: a latent
  and the one that followed it. GRPO trains on pairs.
- A **row** is one item in a forward's batch. Objectives other than GRPO are judged by their rows, each of which is
  traced back to its sample. Under classifier-free guidance, a **positive** row has the prompt and a **negative** row
  has the negative prompt.
- The **oracle** is the suite's own computation of the right answer. It runs in fp64 (`exact`, where that names a tensor
  or a scorer) and in the trainer's dtype (`rounded`). The distance between the two sets the tolerance.

A law replies in these ways:

- `raise Violation(...)` reports a fault, and skips the rest of the enclosing `part` or `locating_violations` block. The
  law goes on after that block. `flag(violation)` reports a fault and goes on with the next statement. Going on matters,
  since a known fault must not hide a new one. Both need a caller that gathers violations (see
  `fixtures/sweeps/trial.py`). Without one, the first violation ends the law.
- A violation's `blame` is its likely cause, in words. Its `kind` and `evidence` go into a **pin**, the fingerprint by
  which a user accepts a known failure. Changing either would invalidate the pins that users have stored.
- `NotReached` says that the job stopped before the law could be judged. `NotCovered` says that the suite has no way to
  judge this job.
- A law that holds may return a `Remark`, whose `unjudged` lists what the runs could not show, with the reasons.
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
