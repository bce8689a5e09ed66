"""Goes through a launch's rollouts, and says in which one a law broke."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.fixtures.engine.trial import NotReached, Violation, part
from trainconform.fixtures.probes.paths import Stage, path_of


def stopped_early(run: RunSeen) -> bool:
    """On a NaN reward a job may refuse to go on. Such a run is kept only if it ends well without that reward."""
    return bool(run.raised or run.stuck) and not (run.rounds and run.rounds[-1].has_nan_reward)


def rounds(seen: LaunchSeen, *, with_nan_reward: bool = False) -> Iterator[tuple[RunSeen, Round]]:
    """Those that were trained to their end. A law that held on these may still break on those that were not."""
    for run in (seen.exact, seen.native):
        for own in run.rounds[: -1 if stopped_early(run) else run.recipe.rollouts]:
            if with_nan_reward or not own.has_nan_reward:
                yield run, own
    if stopped_early(seen.exact) or stopped_early(seen.native):
        raise NotReached


@contextmanager
def within(seen: LaunchSeen, run: RunSeen, own: Round | None, stage: Stage) -> Iterator[None]:
    """A `part` of a launch. A pin knows the run by its field of `seen`, since its name is for people to read."""

    def locate(violation: Violation) -> None:
        violation.summary += f" ({run.name}{'' if own is None else f', rollout {own.number}'})"
        violation.figures = [path_of(seen, (run, own, stage)), *violation.figures]

    role = next((name for name, value in vars(seen).items() if value is run), "")
    with part(role, own and own.number, amend=locate):
        yield
