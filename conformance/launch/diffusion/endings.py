"""Judges `launch.runs` and `launch.same-collectives`: a diffusion job runs to its end, and no rank waits for ever.

The suite has already run the shrunk job several times, and this module looks at how each run ended:

- `exact` is the run in fp32, and `long` is the same with more rollouts.
- `native` is the run in the launch's own dtype. Its last rollout has a NaN reward.
- `all_equal` has a rollout whose rewards are all equal, which leaves some trainers nothing to train on.
- `resumed` starts from a checkpoint. Only its deadlocks count here, since `launch.resume` judges its crashes.

`raise` reports a fault and skips the remaining checks of that run. `flag` reports one and goes on with the next check.
"""

from __future__ import annotations

from trainconform.conformance.launch.diffusion.rounds import locating_violations, stopped_early
from trainconform.conformance.launch.endings import deadlock, death, hang
from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import LaunchSeen, RunSeen
from trainconform.fixtures.sweeps.trial import NotReached, Violation, flag


def _steps_per_rollout(run: RunSeen) -> list[int]:
    """Returns the number of optimizer steps that the run took in each rollout.

    This goes into a violation's evidence. If a user has accepted (pinned) a known crash, a new crash earlier in the run
    then has other evidence, and still fails.
    """
    return [len(rollout.updates) for rollout in run.rounds]


def require_an_end(launch: LaunchSeen) -> None:
    """Requires that each run makes the rollouts that it was asked for, and that no unusual input crashes the job."""
    for run in filter(None, (launch.exact, launch.native, launch.long)):
        expected_rollouts = plural(run.recipe.rollouts, "rollout")
        with locating_violations(launch, run, stage="steps"):
            if stopped_early(run) and run.raised:
                raise death(
                    kind="dies",
                    summary="the launch dies",
                    expected=expected_rollouts,
                    raised=run.raised,
                    progress=_steps_per_rollout(run),
                )
            if stopped_early(run) and run.stuck:
                raise hang(run.stuck, expected=expected_rollouts, progress=_steps_per_rollout(run))
            if len(run.rounds) != run.recipe.rollouts:
                got = "more" if len(run.rounds) > run.recipe.rollouts else len(run.rounds)
                summary = f"the launch does not make its {launch.option('rollouts')}"
                raise Violation(
                    summary, kind="rollouts", expected=expected_rollouts, got=got, evidence=_steps_per_rollout(run)
                )
    if raised := launch.raised_on_long_text:
        summary = "the launch dies on a prompt of the real model's full length"
        flag(death(kind="long-text", summary=summary, expected="a forward", raised=raised))
    if raised := launch.raised_in_evaluation:
        summary = "the launch dies in its evaluation"
        flag(death(kind="evaluation", summary=summary, expected="an evaluation", raised=raised))
    # A crash on all-equal rewards or on a NaN reward only warns, since it cannot corrupt training unnoticed. A crash
    # with any other cause also happens in the runs with ordinary rewards, and has failed above.
    if launch.all_equal and (raised := launch.all_equal.raised):
        summary = "the launch dies on a rollout whose rewards are all equal"
        expected = "a step on nothing, or none"
        flag(death(kind="equal-rewards", summary=summary, expected=expected, raised=raised, only_warns=True))
    # The native run is the one with the NaN reward. A trainer that raises on it deliberately has refused it, as it may.
    if (raised := launch.native.raised) and not raised.deliberate:
        summary = "the launch crashes on a NaN reward"
        expected = "a step, or a clear refusal"
        flag(death(kind="nan-reward", summary=summary, expected=expected, raised=raised, only_warns=True))


def require_no_deadlock(launch: LaunchSeen) -> None:
    """Requires that no run ended with a rank waiting in a collective that the other ranks never join."""
    for run in filter(None, (launch.exact, launch.native, launch.resumed, launch.all_equal, launch.long)):
        if run.stuck:
            with locating_violations(launch, run, stage="ranks"):
                raise deadlock(run.stuck, progress=_steps_per_rollout(run))
    # A run that stopped early might have deadlocked later on, so the law cannot pass.
    if stopped_early(launch.exact) or stopped_early(launch.native):
        raise NotReached
