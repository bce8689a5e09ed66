"""Goes through a launch's rollouts, and says in which one a law broke."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.fixtures.probes.launch.paths import Stage, path_of
from trainconform.fixtures.sweeps.trial import NotReached, Violation, part


def stopped_early(run: RunSeen) -> bool:
    """Whether the run died or hung before its end.

    Stopping on a NaN reward does not count. Such a run is kept only if the job ends well without that reward.
    """
    return bool(run.raised or run.stuck) and not (run.rounds and run.rounds[-1].has_nan_reward)


def rounds(seen: LaunchSeen, *, with_nan_reward: bool = False) -> Iterator[tuple[RunSeen, Round]]:
    """Yields the rollouts that were trained to their end.

    If a run stopped early, it then raises `NotReached`, since the law might have broken on the missing rollouts.
    """
    for run in (seen.exact, seen.native):
        for rollout in run.rounds[: -1 if stopped_early(run) else run.recipe.rollouts]:
            if with_nan_reward or not rollout.has_nan_reward:
                yield run, rollout
    if stopped_early(seen.exact) or stopped_early(seen.native):
        raise NotReached


@contextmanager
def within(seen: LaunchSeen, run: RunSeen, rollout: Round | None, stage: Stage) -> Iterator[None]:
    """A `part` whose violations name the run and the rollout, and mark `stage` in the picture of the launch.

    A pin identifies the run by its field in `seen`, since the run's name is for people and may change.
    """

    def locate(violation: Violation) -> None:
        violation.summary += f" ({run.name}{'' if rollout is None else f', rollout {rollout.number}'})"
        violation.figures = [path_of(seen, (run, rollout, stage)), *violation.figures]

    role = next((name for name, value in vars(seen).items() if value is run), "")
    with part(role, rollout and rollout.number, amend=locate):
        yield
