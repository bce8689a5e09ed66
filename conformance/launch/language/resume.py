"""Holds a resumed language job against the same steps of the run that did not stop."""

from __future__ import annotations

import math
from collections import defaultdict

from trainconform.conformance.launch.language.runs import within
from trainconform.conformance.launch.language.update import values_of
from trainconform.contract.language_job import JobRun, JobSeen, Step
from trainconform.contract.policies import Launch
from trainconform.contract.trace.events import CheckpointKept
from trainconform.contract.trace.language import Configured, Planned
from trainconform.fixtures.comparisons.closeness import distance, vectors
from trainconform.fixtures.sweeps.trial import NotCovered, NotReached, Remark, Violation

_AS_IF = "as in the run that did not stop"
_SAME = 1e-3
_HINT = "if the job is never resumed, declare that with --set launch.resumes=false"


def _prompts(run: JobRun, step: Step) -> list[tuple[int, str]]:
    """The first rollout's number is given to the resumed run, so the rollouts of both runs count alike."""
    rollouts = {trained.sample.rollout for trained in step.trained}
    return sorted({(sample.rollout, sample.group) for sample in run.samples if sample.rollout in rollouts})


def _has_chosen_otherwise(run: JobRun, step: Step, unstopped: JobRun, right: Step) -> bool:
    """Whether it trains on other prompts, though it has drawn some of those that the run which did not stop drew."""
    rollouts = {rollout for rollout, _ in _prompts(unstopped, right)}
    drawn = [{one.group for one in each.trace.all(Planned) if one.rollout in rollouts} for each in (run, unstopped)]
    return _prompts(run, step) != _prompts(unstopped, right) and not drawn[0].isdisjoint(drawn[1])


def _micro_batches(step: Step) -> set[frozenset[tuple[str, int]]]:
    samples = defaultdict(set)
    for trained in step.trained:
        samples[trained.micro_batch].add((trained.sample.group, trained.sample.repeat))
    return set(map(frozenset, samples.values()))


def _reason_not_to_compare(seen: JobSeen, run: JobRun, step: Step, right: Step) -> str:
    """Which spare groups a job throws away, and which samples share a micro-batch, is its own choice."""
    if seen.exact.options.draws_spare_groups and _has_chosen_otherwise(run, step, seen.exact, right):
        return "the job chose other groups"
    depends_on_the_split = seen.declared.policy(Launch).layout == "dependent"
    has_same_prompts = _prompts(run, step) == _prompts(seen.exact, right)
    if depends_on_the_split and has_same_prompts and _micro_batches(step) != _micro_batches(right):
        return "the job made other micro-batches, on which its loss depends"
    return ""


def _require_the_same_step(run: JobRun, step: Step, unstopped: JobRun, right: Step, *, is_comparable: bool) -> None:
    """Of a step that is not comparable, only the weights that it starts from and its rate are known."""

    def violation(kind: str, summary: str, got: str, expected: str = _AS_IF) -> Violation:
        summary = f"after resuming, step {right.number} {summary}"
        return Violation(summary, kind=kind, expected=expected, got=got, blame=_HINT, line=step.line)

    def apart(*tensors: object) -> float:
        return distance(*vectors(*map(values_of, tensors)))  # type: ignore[arg-type]

    (accumulated, before, after), (right_accumulated, right_before, right_after) = step.ranks[0], right.ranks[0]
    trainable = [
        {name: weights[name] for name in before.trainable if name in weights}
        for weights in (before.weights, right_before.weights)
    ]
    if (error := apart(*trainable)) > _SAME / 100:
        others = [name for name in trainable[0] if apart(*({name: one[name]} for one in trainable if name in one))]
        got = f"a relative difference of {error:.2g}, in {len(others)} of {len(trainable[0])} weights"
        raise violation("other-weights", "starts from other weights", ", such as ".join([got, *others[:1]]))
    if is_comparable and _prompts(run, step) != _prompts(unstopped, right):
        raise violation("other-prompts", "trains on other prompts, so the data's place is lost", "other prompts")
    rates = zip(accumulated.rates, right_accumulated.rates, strict=False)
    if not all(math.isclose(rate, right_rate, rel_tol=1e-6) for rate, right_rate in rates):
        got, expected = (f"{max(one.rates):.4g}" for one in (accumulated, right_accumulated))
        raise violation("other-rate", "has another learning rate, so the schedule's place is lost", got, expected)
    if not is_comparable:
        return
    if (error := apart(before.gradients, right_before.gradients)) > _SAME:
        summary = "has another gradient, so the reference model, a random state or other state is lost"
        raise violation("other-gradient", summary, f"a relative error of {error:.2g}")
    start, moved, right_moved = vectors(*map(values_of, (trainable[1], after.weights, right_after.weights)))
    if (error := distance(moved - start, right_moved - start)) > 10 * _SAME:
        summary = "makes another update of the same gradient, so the optimizer's state is lost"
        raise violation("other-update", summary, f"a relative error of {error:.2g}")


def require_resuming(seen: JobSeen) -> Remark:
    run, exact, kept = seen.resumed, seen.exact, seen.exact.trace.first(CheckpointKept)
    if exact.stopped_early or not exact.steps or (run and run.ended.stuck):
        raise NotReached
    if run is None or kept is None:
        why = (
            "no rollout began right after a step"
            if exact.options.ends_by_itself
            else "`job.save` and `job.resume` do not say how"
        )
        raise NotCovered({"resuming": why})
    unjudged = {}
    with within(seen, run):
        if (raised := run.ended.raised) or not run.steps:
            summary, got, line = (
                "the launch does not go on from its checkpoint",
                raised or "no step",
                raised.line if raised else None,
            )
            raise Violation(
                summary, kind="does-not-resume", expected="the remaining steps", got=got, blame=_HINT, line=line
            )
        rest = exact.steps[kept.steps :]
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
