"""Goes through a job's runs, and says in which one a law broke."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from trainconform.contract.errors import shortened
from trainconform.contract.language_job import JobRun, JobSeen, Step, Trained
from trainconform.contract.policies import Launch
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.fixtures.jobs.language import expected
from trainconform.fixtures.sweeps.trial import NotReached, Violation, part

OWN_OBJECTIVE = "If that is meant, declare it with --set launch.unknown=own-objective"
_MOST_CHARACTERS = 80
_OF_RANKS = ("dies", "hangs", "deadlock", "other-gradients")


def finished(seen: JobSeen) -> Iterator[JobRun]:
    """A law that holds on these may still break on a run that stopped short, and so is not passed then."""
    runs = [run for run in seen.runs if run.steps and not run.stopped_early]
    yield from runs
    if len(runs) < len(seen.runs):
        raise NotReached


def has_own_objective(seen: JobSeen) -> bool:
    return seen.declared.policy(Launch).unknown == "own-objective"


def masks_truncated(seen: JobSeen, run: JobRun) -> bool:
    return expected.masks_truncated(run, seen.declared)


def declared_weights(seen: JobSeen, run: JobRun, step: Step) -> dict[Trained, expected.ExpectedWeights]:
    """Gives the weights of the user's formulas, or nothing if there are none.

    The trace laws ask before they blame a job. They need only signs and zeros, which no aggregation changes.
    """
    if not seen.declared.objective_file.of_tokens:
        return {}
    objective = next(expected.lawful_objectives(run, run.options.objective or TokenRecipe(), seen.declared))
    return {weights.trained: weights for weights in expected.Expectation(run, objective).of_step(step)}


def quoted(run: JobRun, tokens: Sequence[int]) -> str:
    return repr(shortened(run.text(tokens), _MOST_CHARACTERS))


@contextmanager
def within(seen: JobSeen, run: JobRun, *place: object) -> Iterator[None]:
    """A `part` of a job. A pin knows the run by its place among the runs, since its name is for people to read."""

    def locate(violation: Violation) -> None:
        violation.summary += f" ({run.name})"
        if run.ended.ranks > seen.real_ranks == 1 and violation.kind in _OF_RANKS:
            hint = 'If the job only ever runs on one rank, add to the settings: job.keep = ["ranks"]'
            violation.blame = f"{violation.blame}. {hint}" if violation.blame else hint
        if methods := [f"{name} ({file}:{line})" for name, (file, line) in run.options.overriding.items()]:
            hint = f"The trainer's class overrides {', '.join(methods)}"
            violation.blame = f"{violation.blame}. {hint}" if violation.blame else hint

    with part([*seen.runs, seen.resumed].index(run), *place, amend=locate):
        yield
