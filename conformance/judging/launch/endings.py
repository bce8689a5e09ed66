"""Whether a launch starts, and runs to its end."""

from __future__ import annotations

from trainconform.conformance.judging.launch import recipes
from trainconform.conformance.judging.launch.rounds import stopped_early, within
from trainconform.contract.cases.fields import plural
from trainconform.contract.cases.launch import LaunchCase
from trainconform.contract.launches import LaunchSeen
from trainconform.contract.raised import Raised
from trainconform.contract.recipe_launcher import RecipeSeen
from trainconform.fixtures.engine.trial import Trial, Violation


def require_an_end(trial: Trial[LaunchCase, LaunchSeen | RecipeSeen]) -> None:
    if trial.raised:
        raise _death("the launch does not start", "a first rollout", trial.raised)
    seen = trial.answer
    if isinstance(seen, RecipeSeen):
        recipes.require_an_end(seen)
        return
    for run in (seen.exact, seen.native):
        owed = plural(run.recipe.rollouts, "rollout")
        with within(seen, run, None, "steps"):
            if stopped_early(run) and run.raised:
                raise _death("the launch dies", owed, run.raised)
            if stopped_early(run) and run.stuck:
                raise Violation("the launch hangs", expected=owed, got=run.stuck.summary, line=run.stuck.line)
            if len(run.rounds) != run.recipe.rollouts:
                got = "more" if len(run.rounds) > run.recipe.rollouts else len(run.rounds)
                raise Violation(f"the launch does not make its {seen.option('rollouts')}", expected=owed, got=got)
    if raised := seen.raised_on_long_text:
        raise _death("the launch dies on a prompt of the real model's full length", "a forward", raised)
    if raised := seen.raised_in_evaluation:
        raise _death("the launch dies in its evaluation", "an evaluation", raised)
    # These two are loud, and the runs without such rewards have shown that nothing else causes them.
    if seen.all_equal and (raised := seen.all_equal.raised):
        summary = "the launch dies on a rollout whose rewards are all equal"
        raise _death(summary, "a step on nothing, or none", raised, only_warns=True)
    if (raised := seen.native.raised) and not raised.deliberate:
        raise _death("the launch crashes on a NaN reward", "a step, or a clear refusal", raised, only_warns=True)


def _death(summary: str, expected: str, raised: Raised, *, only_warns: bool = False) -> Violation:
    return Violation(summary, expected=expected, got=raised, line=raised.line, only_warns=only_warns)
