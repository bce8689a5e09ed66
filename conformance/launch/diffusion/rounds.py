"""Iterates over a launch's rollouts, and adds to each violation the run and the rollout in which it happened."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.recipe import ANOTHER_NETWORK
from trainconform.fixtures.probes.launch.paths import Stage, path_of
from trainconform.fixtures.sweeps.trial import NotCovered, NotReached, Violation, part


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
        finished = run.rounds[:-1] if stopped_early(run) else run.rounds[: run.recipe.rollouts]
        for rollout in finished:
            if with_nan_reward or not rollout.has_nan_reward:
                yield run, rollout
    if stopped_early(seen.exact) or stopped_early(seen.native):
        raise NotReached


def skip_if_model_is_frozen(seen: LaunchSeen, subject: str) -> None:
    """Reports `subject` as not covered, if the job trains some other network than the diffusion model."""
    if seen.exact.recipe.algorithm == ANOTHER_NETWORK:
        raise NotCovered({subject: "the job keeps the diffusion model frozen, and trains a network of its own"})


@contextmanager
def within(seen: LaunchSeen, run: RunSeen, rollout: Round | None, stage: Stage) -> Iterator[None]:
    """Opens a `part` whose violations name the run and the rollout, and mark `stage` in the picture of the launch.

    A pin identifies the run by its field in `seen`, since the run's name is for people and may change.
    """

    def locate(violation: Violation) -> None:
        violation.summary += f" ({run.name}{'' if rollout is None else f', rollout {rollout.number}'})"
        violation.figures = [path_of(seen, (run, rollout, stage)), *violation.figures]

    role = next((name for name, value in vars(seen).items() if value is run), "")
    with part(role, rollout and rollout.number, amend=locate):
        yield
