"""Judges `launch.resume` for a diffusion job, by comparing a resumed rollout with that of the run that did not stop."""

from __future__ import annotations

from dataclasses import replace

from trainconform.conformance.judging import tolerance
from trainconform.conformance.launch.diffusion.expected_weights import unexpected_weights
from trainconform.conformance.launch.diffusion.rounds import skip_if_model_is_frozen, stopped_early, within
from trainconform.conformance.launch.diffusion.saved_weights import require_saved_weights
from trainconform.conformance.launch.diffusion.weights import furthest_weight
from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.policies import Launch
from trainconform.fixtures.sweeps.trial import NotReached, Remark, Violation, flag, part

_SAME_GRADIENT = tolerance.Margin(multiple=1, floor=1e-3)


def _prompts_and_seeds(rollout: Round) -> dict[str, tuple[object, ...]]:
    requests = [served.request for served in rollout.served]
    return {
        "prompts": tuple(sorted({sample.prompt for sample in rollout.seen.samples})),
        "seeds": tuple(sorted(seed for request in requests for seed in request.seeds)),
    }


def _require_same_draws(resumed: Round, unstopped: Round) -> None:
    for what, expected in _prompts_and_seeds(unstopped).items():
        if (got := _prompts_and_seeds(resumed)[what]) != expected:
            summary = f"it goes on with other {what}"
            kind = f"other-{what}"
            flag(Violation(summary, kind=kind, expected=runs(expected), got=runs(got), evidence=got, line=resumed.line))


def _require_same_steps(resumed: Round, unstopped: Round) -> None:
    """Compares each step's starting weights, gradient and update.

    All three are reported, so that a pinned fault in an earlier one cannot hide a new fault in a later one.
    """
    expected = "as in the run that did not stop"
    for number, (step, right) in enumerate(zip(resumed.seen.steps, unstopped.seen.steps, strict=False)):
        update, right_update = resumed.updates[number], unstopped.updates[number]
        faults: list[tuple[str, str, object, object]] = []
        if wrong := furthest_weight(step.weights.tensors, right.weights.tensors, "fp32"):
            faults.append(("other-weights", "starts from other weights", wrong, wrong.evidence))
        comparison = tolerance.compare(step.gradients[0], right.gradients[0], right.gradients[0], _SAME_GRADIENT)
        if not comparison.holds:
            got = f"a relative error of {comparison.error:.2g}"
            faults.append(
                ("other-gradient", "has another gradient", got, comparison.evidence(tolerance.DRIFTS["fp32"]))
            )
        if wrong := furthest_weight(update.after.tensors, right_update.after.tensors, "fp32"):
            summary = "makes another update of the same gradient, so the optimizer's state or rate is lost"
            faults.append(("other-update", "ends on other weights" if faults else summary, wrong, wrong.evidence))
        for kind, summary, observed, evidence in faults:
            with part(number):
                raise Violation(
                    f"step {number} {summary}",
                    kind=kind,
                    expected=expected,
                    got=str(observed),
                    evidence=evidence,
                    line=update.line,
                )


def _has_the_same_noise(resumed: Round, unstopped: Round) -> bool:
    """An engine's noise follows from the seeds. A trainer that samples by itself need not save its generators."""
    return all(
        drawn.latents[0].equal(right.latents[0])
        and drawn.noise.shape == right.noise.shape
        and drawn.noise.allclose(right.noise, atol=0.01)
        for drawn, right in zip(resumed.drawn, unstopped.drawn, strict=False)
    )


def _require_kept_state(stopped: RunSeen, resumed: Round) -> bool:
    """Requires that the weights, the rates and the optimizer's state are kept, though other noise changes the gradient.

    Returns False if the optimizer's state could not be judged.
    """
    last = stopped.recipe.rollouts - 1
    for number, (right_update, update) in enumerate(zip(stopped.rounds[last].updates, resumed.updates, strict=False)):
        expected = [float(group["lr"]) for group in right_update.groups]
        got = [float(group["lr"]) for group in update.groups]
        if got != expected:
            summary = f"step {number} has lost its place in the schedule of the learning rate"
            flag(Violation(summary, kind="other-rate", expected=expected, got=got, evidence=got, line=update.line))
    spliced = replace(stopped, rounds=[*stopped.rounds[:last], resumed])
    for rollout, number, reading in unexpected_weights(spliced):
        if rollout is resumed:
            lost = "starts from other weights" if reading.setting == "weights" else "has lost the optimizer's state"
            with part(number):
                raise Violation(
                    f"step {number} {lost}",
                    kind="other-weights" if reading.setting == "weights" else "other-update",
                    expected=reading.expected,
                    got=reading.got,
                    evidence=reading.evidence,
                    line=resumed.updates[number].line,
                )
    return stopped.recipe.optimizer == "adamw" and all(len(update.groups) == 1 for update in resumed.updates)


def _require_same_counts(run: RunSeen, unstopped: Round) -> None:
    """Requires that the resumed run makes only the last rollout, with all its steps."""
    steps = len(run.rounds[0].updates)
    if len(run.rounds) > 1 or steps != len(unstopped.updates):
        violation = Violation(
            "it has lost count of its rollouts or steps",
            kind="lost-count",
            expected=f"one rollout of {len(unstopped.updates)} steps",
            got="more rollouts" if len(run.rounds) > 1 else plural(steps, "step"),
            evidence=(len(run.rounds), steps),
        )
        flag(violation)


def require_resuming(seen: LaunchSeen) -> Remark | None:
    skip_if_model_is_frozen(seen, "resuming")
    run = seen.resumed
    if run is None or run.stuck or stopped_early(seen.exact):
        raise NotReached
    loads_only_weights = run.declared.policy(Launch).resumes == "weights"
    if run.raised or not run.rounds or (loads_only_weights and not run.rounds[0].updates):
        with within(seen, run, None, "steps"):
            violation = Violation(
                "the launch does not go on from its checkpoint",
                kind="does-not-resume",
                expected="the last rollout",
                got=run.raised or "no rollout",
                line=run.raised.line if run.raised else None,
            )
            flag(violation)
        return None
    rollout = run.rounds[0]
    if loads_only_weights:
        with within(seen, run, rollout, "steps"):
            require_saved_weights(run, seen.long or seen.exact)
        return Remark(0, "it goes on from the weights that it saved, which are all that it is declared to load")
    unstopped = seen.exact.rounds[seen.exact.recipe.rollouts - 1]
    with within(seen, run, rollout, "prompts"):
        _require_same_draws(rollout, unstopped)
    with within(seen, run, rollout, "steps"):
        _require_same_counts(run, unstopped)
        if _has_the_same_noise(rollout, unstopped):
            _require_same_steps(rollout, unstopped)
        elif not _require_kept_state(seen.exact, rollout):
            why = "the resumed job draws other noise, and only AdamW with one group of parameters can then be followed"
            return Remark(0, "it goes on from its weights", unjudged={"the optimizer's state after a resume": why})
    return None
