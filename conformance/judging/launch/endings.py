"""Whether a launch starts, and runs to its end."""

from __future__ import annotations

from trainconform.conformance.judging.launch import recipes
from trainconform.conformance.judging.launch.rounds import stopped_early, within
from trainconform.contract.cases.fields import plural
from trainconform.contract.cases.launch import LaunchCase
from trainconform.contract.launches import LaunchSeen
from trainconform.contract.recipe_launcher import RecipeSeen
from trainconform.fixtures.engine.trial import Trial, Violation


def require_an_end(trial: Trial[LaunchCase, LaunchSeen | RecipeSeen]) -> None:
    seen = trial.answer
    if isinstance(seen, RecipeSeen):
        recipes.require_an_end(seen)
        return
    for run in (seen.exact, seen.native):
        owed = plural(run.recipe.rollouts, "rollout")
        with within(seen, run, None, "steps"):
            if stopped_early(run) and run.raised:
                raise Violation("the launch dies", expected=owed, got=run.raised, line=run.raised.line)
            if stopped_early(run) and run.stuck:
                raise Violation("the launch hangs", expected=owed, got=run.stuck.summary, line=run.stuck.line)
            if len(run.rounds) != run.recipe.rollouts:
                got = "more" if len(run.rounds) > run.recipe.rollouts else len(run.rounds)
                raise Violation(f"the launch does not make its {seen.option('rollouts')}", expected=owed, got=got)
    # It is loud, and rare in a rollout of the real size.
    if seen.all_equal and (raised := seen.all_equal.raised):
        summary = "the launch dies on a rollout whose rewards are all equal"
        raise Violation(summary, expected="a step on nothing, or none", got=raised, line=raised.line, only_warns=True)
    # It is loud, and may come from a stand-in, such as a logger that takes no time.
    if raised := seen.raised_in_evaluation:
        summary = "the evaluation raises, so the launch was judged without it"
        raise Violation(summary, expected="an evaluation", got=raised, line=raised.line, only_warns=True)
