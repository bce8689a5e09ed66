"""Judges `launch.resume` for a language job, by comparing its steps with those of the run that did not stop.

A checkpoint that lacks the optimizer's state or the place in the data still loads, and the job silently trains
otherwise after each restart. The first thing in which two steps differ tells which state was lost.

Throughout, `step` is a step of the resumed run, and `right` is the same step of the run that did not stop.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping

from trainconform.conformance.launch.language.runs import within
from trainconform.conformance.launch.language.update import values_of
from trainconform.contract.language_job import JobRun, JobSeen, Step
from trainconform.contract.policies import Launch
from trainconform.contract.trace.events import CheckpointKept, Piece
from trainconform.contract.trace.language import Configured, Planned
from trainconform.fixtures.comparisons.closeness import distance, vectors
from trainconform.fixtures.sweeps.trial import NotCovered, NotReached, Remark, Violation

_AS_IF_UNSTOPPED = "as in the run that did not stop"
_SAME = 1e-3
_HINT = "if the job is never resumed, declare that with --set launch.resumes=false"


def _prompts(run: JobRun, step: Step) -> list[tuple[int, str]]:
    """Returns the rollout and prompt of each group behind a step. A resumed run goes on with the rollouts' numbers."""
    rollouts = {trained.sample.rollout for trained in step.trained}
    return sorted({(sample.rollout, sample.group) for sample in run.samples if sample.rollout in rollouts})


def _chose_other_spare_groups(run: JobRun, step: Step, unstopped: JobRun, right: Step) -> bool:
    """Whether the resumed run trains on other prompts, though it has drawn some of the same ones."""
    rollouts = {rollout for rollout, _ in _prompts(unstopped, right)}

    def drawn_by(job_run: JobRun) -> set[str]:
        return {planned.group for planned in job_run.trace.all(Planned) if planned.rollout in rollouts}

    return _prompts(run, step) != _prompts(unstopped, right) and not drawn_by(run).isdisjoint(drawn_by(unstopped))


def _micro_batches(step: Step) -> set[frozenset[tuple[str, int]]]:
    samples = defaultdict(set)
    for trained in step.trained:
        samples[trained.micro_batch].add((trained.sample.group, trained.sample.repeat))
    return set(map(frozenset, samples.values()))


def _reason_not_to_compare(seen: JobSeen, run: JobRun, step: Step, right: Step) -> str:
    """Says why the steps may lawfully differ. A job is free to choose its spare groups and its micro-batches."""
    if seen.exact.options.draws_spare_groups and _chose_other_spare_groups(run, step, seen.exact, right):
        return "the job chose other groups"
    depends_on_the_split = seen.declared.policy(Launch).layout == "dependent"
    has_same_prompts = _prompts(run, step) == _prompts(seen.exact, right)
    if depends_on_the_split and has_same_prompts and _micro_batches(step) != _micro_batches(right):
        return "the job made other micro-batches, on which its loss depends"
    return ""


def _distance(got: Mapping[str, Piece], right: Mapping[str, Piece]) -> float:
    """Returns the relative distance between two sets of tensors."""
    return distance(*vectors(values_of(got), values_of(right)))


def _require_the_same_step(run: JobRun, step: Step, unstopped: JobRun, right: Step, *, is_comparable: bool) -> None:
    """Compares two steps. If they are not comparable, only the starting weights and the rate must agree."""

    def violation(kind: str, summary: str, got: str, expected: str = _AS_IF_UNSTOPPED) -> Violation:
        summary = f"after resuming, step {right.number} {summary}"
        return Violation(summary, kind=kind, expected=expected, got=got, blame=_HINT, line=step.line)

    accumulated, before, after = step.ranks[0]
    right_accumulated, right_before, right_after = right.ranks[0]
    weights = {name: before.weights[name] for name in before.trainable if name in before.weights}
    right_weights = {name: right_before.weights[name] for name in before.trainable if name in right_before.weights}
    if (error := _distance(weights, right_weights)) > _SAME / 100:
        differing = [
            name
            for name in weights
            if name not in right_weights or _distance({name: weights[name]}, {name: right_weights[name]})
        ]
        got = f"a relative difference of {error:.2g}, in {len(differing)} of {len(weights)} weights"
        if differing:
            got += f", such as {differing[0]}"
        raise violation("other-weights", "starts from other weights", got)
    if is_comparable and _prompts(run, step) != _prompts(unstopped, right):
        raise violation("other-prompts", "trains on other prompts, so the data's place is lost", "other prompts")
    rates = zip(accumulated.rates, right_accumulated.rates, strict=False)
    if not all(math.isclose(rate, right_rate, rel_tol=1e-6) for rate, right_rate in rates):
        got, expected = f"{max(accumulated.rates):.4g}", f"{max(right_accumulated.rates):.4g}"
        raise violation("other-rate", "has another learning rate, so the schedule's place is lost", got, expected)
    if not is_comparable:
        return
    if (error := _distance(before.gradients, right_before.gradients)) > _SAME:
        summary = "has another gradient, so the reference model, a random state or other state is lost"
        raise violation("other-gradient", summary, f"a relative error of {error:.2g}")
    start, moved, right_moved = vectors(*map(values_of, (right_weights, after.weights, right_after.weights)))
    if (error := distance(moved - start, right_moved - start)) > 10 * _SAME:
        summary = "makes another update of the same gradient, so the optimizer's state is lost"
        raise violation("other-update", summary, f"a relative error of {error:.2g}")


def require_resuming(seen: JobSeen) -> Remark:
    run, exact = seen.resumed, seen.exact
    checkpoint = exact.trace.first(CheckpointKept)
    if exact.stopped_early or not exact.steps or (run and run.ended.stuck):
        raise NotReached
    if run is None or checkpoint is None:
        why = (
            "no rollout began right after a step"
            if exact.options.ends_by_itself
            else "`job.save` and `job.resume` do not say how"
        )
        raise NotCovered({"resuming": why})
    unjudged = {}
    with within(seen, run):
        if (raised := run.ended.raised) or not run.steps:
            raise Violation(
                "the launch does not go on from its checkpoint",
                kind="does-not-resume",
                expected="the remaining steps",
                got=raised or "no step",
                blame=_HINT,
                line=raised.line if raised else None,
            )
        rest = exact.steps[checkpoint.steps :]
        # A job that stops and resumes by itself has no later step that is known to be right.
        has_stopped = sum(bool(event.library) for event in exact.trace.all(Configured)) > 1
        for step, right in zip(run.steps, rest[:1] if has_stopped else rest, strict=False):
            reason = _reason_not_to_compare(seen, run, step, right)
            _require_the_same_step(run, step, exact, right, is_comparable=not reason)
            if reason:
                unjudged["the optimizer after resuming"] = f"{reason}, so no update could be compared"
                break
        if len(run.steps) != len(rest):
            summary = "after resuming, it has lost count of its steps"
            raise Violation(summary, kind="lost-count", expected=len(rest), got=len(run.steps), line=run.steps[0].line)
    return Remark(0, "it goes on where it stopped", unjudged=unjudged)
