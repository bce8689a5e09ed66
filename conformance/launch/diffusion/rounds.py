"""Lets a law loop over the rollouts of a diffusion launch, and say in which run and rollout it found a violation.

Most laws judge two runs of the shrunk job: `exact` in fp32, and `native` in the launch's own dtype. The last rollout of
`native` has a NaN reward, so most laws leave that rollout out. The package's docstring explains the other runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.recipe import ANOTHER_NETWORK
from trainconform.fixtures.probes.launch.paths import Stage, path_of
from trainconform.fixtures.sweeps.trial import NotCovered, NotReached, Violation, part


def stopped_early(run: RunSeen) -> bool:
    """Whether the run died or hung before its end.

    Stopping on the rollout with the NaN reward does not count, since a job may refuse that reward. If a job dies there,
    the suite runs it again without the NaN, and keeps the first run only if the second ends well.
    """
    return bool(run.raised or run.stuck) and not (run.rounds and run.rounds[-1].has_nan_reward)


def finished_rollouts(launch: LaunchSeen, *, with_nan_reward: bool = False) -> Iterator[tuple[RunSeen, Round]]:
    """Yields each rollout of the exact and the native run that was trained to its end, together with its run.

    If either run stopped early, this raises `NotReached` after the last one. The law must not pass then, since it might
    have broken on the missing rollouts.
    """
    for run in (launch.exact, launch.native):
        finished = run.rounds[:-1] if stopped_early(run) else run.rounds[: run.recipe.rollouts]
        for rollout in finished:
            if with_nan_reward or not rollout.has_nan_reward:
                yield run, rollout
    if stopped_early(launch.exact) or stopped_early(launch.native):
        raise NotReached


def skip_if_model_is_frozen(launch: LaunchSeen, subject: str) -> None:
    """Reports `subject` as not covered, if the job trains some other network than the diffusion model."""
    if launch.exact.recipe.algorithm == ANOTHER_NETWORK:
        raise NotCovered({subject: "the job keeps the diffusion model frozen, and trains a network of its own"})


@contextmanager
def locating_violations(
    launch: LaunchSeen, run: RunSeen, rollout: Round | None = None, *, stage: Stage
) -> Iterator[None]:
    """Adds the run and the rollout to each violation that is raised or flagged in this block.

    Leave out `rollout` for a check of the whole run. The report shows a table with a row for each rollout and a column
    for each stage of the data path, and `stage` is the column to mark as broken.

    The block is a `part`, so while violations are gathered, a raised one ends only this block.
    """

    def locate(violation: Violation) -> None:
        where = run.name if rollout is None else f"{run.name}, rollout {rollout.number}"
        violation.summary += f" ({where})"
        violation.figures = [path_of(launch, mark=(run, rollout, stage)), *violation.figures]

    # A pin identifies the run by its field in `LaunchSeen`, such as "exact". `run.name` is for people, and may change.
    run_field = next((name for name, value in vars(launch).items() if value is run), "")
    rollout_number = None if rollout is None else rollout.number
    with part(run_field, rollout_number, amend=locate):
        yield
