"""Iterates over a language job's runs, and adds to each violation the run in which it happened.

A launch is run several times, in different dtypes and on different numbers of ranks, and a fault may show in only one
of those runs. This file also has the small questions about a job that several laws ask.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from trainconform.contract.errors import shortened
from trainconform.contract.language_job import JobRun, JobSeen, Step, Trained
from trainconform.contract.lazy import torch
from trainconform.contract.policies import Launch
from trainconform.contract.token_recipe import TokenRecipe
from trainconform.fixtures.jobs.language import expected
from trainconform.fixtures.sweeps.trial import NotReached, Violation, part

OWN_OBJECTIVE = "If that is meant, declare it with --set launch.unknown=own-objective"
OUTPUTS_ALONE = "the outputs of that sample alone, on the weights of that moment"
_MOST_CHARACTERS = 80
_FAULTS_OF_RANKS = ("dies", "hangs", "deadlock", "other-gradients")


def finished(seen: JobSeen) -> Iterator[JobRun]:
    """Yields the runs that came to their end. If any did not, it then raises `NotReached`, which is no pass."""
    runs = [run for run in seen.runs if run.steps and not run.stopped_early]
    yield from runs
    if len(runs) < len(seen.runs):
        raise NotReached


def has_own_objective(seen: JobSeen) -> bool:
    """Whether the user has declared that the job's objective is one that the oracle does not know."""
    return seen.declared.policy(Launch).unknown == "own-objective"


def declared_weights(seen: JobSeen, run: JobRun, step: Step) -> dict[Trained, expected.ExpectedWeights]:
    """Returns the token weights under the user's formulas, or nothing if there are no formulas.

    Other laws ask this before they blame a job. They need only signs and zeros, which no aggregation changes.
    """
    if not seen.declared.objective_file.of_tokens:
        return {}
    objective = next(expected.lawful_objectives(run, run.options.objective or TokenRecipe(), seen.declared))
    return {weights.trained: weights for weights in expected.Expectation(run, objective).of_step(step)}


def hidden_state_error(error: torch.Tensor) -> str:
    """Words the relative errors of a sample's hidden states, for a violation."""
    if error.max() >= 0.01:
        return f"hidden states that are off by up to {float(error.max()):.0%}"
    return "other hidden states"


def quoted(run: JobRun, tokens: Sequence[int]) -> str:
    return repr(shortened(run.text(tokens), _MOST_CHARACTERS))


@contextmanager
def within(seen: JobSeen, run: JobRun, *place: object) -> Iterator[None]:
    """Opens a `part` whose violations name the run. A pin knows the run by its index, since its name may change."""

    def locate(violation: Violation) -> None:
        violation.summary += f" ({run.name})"
        hints = [violation.blame]
        if run.ended.ranks > seen.real_ranks == 1 and violation.kind in _FAULTS_OF_RANKS:
            hints.append('If the job only ever runs on one rank, add to the settings: job.keep = ["ranks"]')
        if methods := [f"{name} ({file}:{line})" for name, (file, line) in run.options.overriding.items()]:
            hints.append(f"The trainer's class overrides {', '.join(methods)}")
        violation.blame = ". ".join(filter(None, hints))

    with part([*seen.runs, seen.resumed].index(run), *place, amend=locate):
        yield
