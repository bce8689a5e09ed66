"""Judges `launch.runs` and `launch.same-collectives`: a diffusion job runs to its end, and no rank waits for ever."""

from __future__ import annotations

from trainconform.conformance.launch.diffusion.rounds import stopped_early, within
from trainconform.conformance.launch.endings import deadlock, death, hang
from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import LaunchSeen, RunSeen
from trainconform.fixtures.sweeps.trial import NotReached, Violation, flag


def _progress(run: RunSeen) -> list[int]:
    """Returns the number of steps in each rollout, which tells a pin how far the run came."""
    return [len(rollout.updates) for rollout in run.rounds]


def require_an_end(seen: LaunchSeen) -> None:
    for run in filter(None, (seen.exact, seen.native, seen.long)):
        owed = plural(run.recipe.rollouts, "rollout")
        with within(seen, run, None, "steps"):
            if stopped_early(run) and run.raised:
                raise death("dies", "the launch dies", owed, run.raised, progress=_progress(run))
            if stopped_early(run) and run.stuck:
                raise hang(run.stuck, owed, _progress(run))
            if len(run.rounds) != run.recipe.rollouts:
                got = "more" if len(run.rounds) > run.recipe.rollouts else len(run.rounds)
                summary = f"the launch does not make its {seen.option('rollouts')}"
                raise Violation(summary, kind="rollouts", expected=owed, got=got, evidence=_progress(run))
    if raised := seen.raised_on_long_text:
        flag(death("long-text", "the launch dies on a prompt of the real model's full length", "a forward", raised))
    if raised := seen.raised_in_evaluation:
        flag(death("evaluation", "the launch dies in its evaluation", "an evaluation", raised))
    # These two only warn, since a crash does no silent harm. The runs without such rewards have shown that nothing else
    # causes them.
    if seen.all_equal and (raised := seen.all_equal.raised):
        summary = "the launch dies on a rollout whose rewards are all equal"
        flag(death("equal-rewards", summary, "a step on nothing, or none", raised, only_warns=True))
    if (raised := seen.native.raised) and not raised.deliberate:
        summary = "the launch crashes on a NaN reward"
        flag(death("nan-reward", summary, "a step, or a clear refusal", raised, only_warns=True))


def require_no_deadlock(seen: LaunchSeen) -> None:
    for run in filter(None, (seen.exact, seen.native, seen.resumed, seen.all_equal, seen.long)):
        if run.stuck:
            with within(seen, run, None, "ranks"):
                raise deadlock(run.stuck, _progress(run))
    if stopped_early(seen.exact) or stopped_early(seen.native):
        raise NotReached
