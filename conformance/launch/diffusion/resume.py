"""Judges `launch.resume` for a diffusion job: after loading a checkpoint, it goes on as if it had never stopped.

The fp32 run, `exact`, saves a checkpoint before its last rollout. The `resumed` run loads it and makes that rollout
again, and the two versions of the rollout are compared. How much can be compared depends on the job:

- If both have the same noise, every step must have the same weights, gradient and update.
- If the resumed job draws other noise, its gradients differ. Only its weights, learning rates and optimizer state are
  then checked.
- If the job is declared to load only weights, `saved_weights` checks those.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from trainconform.conformance.judging import tolerance
from trainconform.conformance.launch.diffusion.expected_weights import unexpected_weights
from trainconform.conformance.launch.diffusion.rounds import locating_violations, skip_if_model_is_frozen, stopped_early
from trainconform.conformance.launch.diffusion.saved_weights import require_saved_weights
from trainconform.conformance.launch.diffusion.weights import furthest_weight
from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.policies import Launch
from trainconform.fixtures.sweeps.trial import NotReached, Remark, Violation, flag, part

_SAME_GRADIENT_MARGIN = tolerance.Margin(multiple=1, floor=1e-3)


class _Fault(NamedTuple):
    """The parts of a `Violation` that differ between the faults of one step."""

    kind: str
    summary: str
    got: object
    evidence: object


def _prompts_and_seeds(rollout: Round) -> dict[str, tuple[object, ...]]:
    requests = [served.request for served in rollout.served]
    return {
        "prompts": tuple(sorted({sample.prompt for sample in rollout.seen.samples})),
        "seeds": tuple(sorted(seed for request in requests for seed in request.seeds)),
    }


def _require_same_prompts_and_seeds(resumed: Round, original: Round) -> None:
    for what, expected in _prompts_and_seeds(original).items():
        if (got := _prompts_and_seeds(resumed)[what]) != expected:
            summary = f"it goes on with other {what}"
            kind = f"other-{what}"
            flag(Violation(summary, kind=kind, expected=runs(expected), got=runs(got), evidence=got, line=resumed.line))


def _require_same_steps(resumed: Round, original: Round) -> None:
    """Compares each step's starting weights, gradient and update.

    All three are reported, so that a pinned fault in an earlier one cannot hide a new fault in a later one.
    """
    expected = "as in the run that did not stop"
    for step_number, (step, original_step) in enumerate(zip(resumed.seen.steps, original.seen.steps, strict=False)):
        update, original_update = resumed.updates[step_number], original.updates[step_number]
        faults: list[_Fault] = []
        if wrong := furthest_weight(step.weights.tensors, original_step.weights.tensors, "fp32"):
            summary = "starts from other weights"
            faults.append(_Fault(kind="other-weights", summary=summary, got=wrong, evidence=wrong.evidence))
        # No oracle takes part here, so the tolerance is the margin's floor alone.
        original_gradient = original_step.gradients[0]
        comparison = tolerance.compare(
            step.gradients[0], exact=original_gradient, rounded=original_gradient, margin=_SAME_GRADIENT_MARGIN
        )
        if not comparison.holds:
            got = f"a relative error of {comparison.error:.2g}"
            evidence = comparison.evidence(tolerance.DRIFTS["fp32"])
            faults.append(_Fault(kind="other-gradient", summary="has another gradient", got=got, evidence=evidence))
        if wrong := furthest_weight(update.after.tensors, original_update.after.tensors, "fp32"):
            # The optimizer is to blame only if the step had the right weights and the right gradient.
            if faults:
                summary = "ends on other weights"
            else:
                summary = "makes another update of the same gradient, so the optimizer's state or rate is lost"
            faults.append(_Fault(kind="other-update", summary=summary, got=wrong, evidence=wrong.evidence))
        for fault in faults:
            with part(step_number):
                raise Violation(
                    f"step {step_number} {fault.summary}",
                    kind=fault.kind,
                    expected=expected,
                    got=str(fault.got),
                    evidence=fault.evidence,
                    line=update.line,
                )


def _has_the_same_noise(resumed: Round, original: Round) -> bool:
    """Whether both rollouts were sampled with the same noise.

    A trainer that samples by itself need not save its random generators, so its noise may differ. With an engine this
    is always true: `drawn` is empty, and the noise follows from the seeds, which are checked separately.
    """
    return all(
        drawn.latents[0].equal(original_drawn.latents[0])
        and drawn.noise.shape == original_drawn.noise.shape
        and drawn.noise.allclose(original_drawn.noise, atol=0.01)
        for drawn, original_drawn in zip(resumed.drawn, original.drawn, strict=False)
    )


def _require_kept_state(original_run: RunSeen, resumed: Round) -> bool:
    """Requires that a resumed job whose noise differs has kept its weights, learning rates and optimizer state.

    Returns False if the optimizer's state could not be judged.
    """
    last_rollout = original_run.recipe.rollouts - 1
    original_updates = original_run.rounds[last_rollout].updates
    for step_number, (original_update, update) in enumerate(zip(original_updates, resumed.updates, strict=False)):
        expected = [float(group["lr"]) for group in original_update.groups]
        got = [float(group["lr"]) for group in update.groups]
        if got != expected:
            summary = f"step {step_number} has lost its place in the schedule of the learning rate"
            flag(Violation(summary, kind="other-rate", expected=expected, got=got, evidence=got, line=update.line))
    # AdamW is followed through the rollouts before the checkpoint and on into the resumed one. If the job has lost the
    # optimizer's state, its updates there differ from AdamW's.
    spliced = replace(original_run, rounds=[*original_run.rounds[:last_rollout], resumed])
    for rollout, step_number, reading in unexpected_weights(spliced):
        if rollout is resumed:
            lost = "starts from other weights" if reading.setting == "weights" else "has lost the optimizer's state"
            with part(step_number):
                raise Violation(
                    f"step {step_number} {lost}",
                    kind="other-weights" if reading.setting == "weights" else "other-update",
                    expected=reading.expected,
                    got=reading.got,
                    evidence=reading.evidence,
                    line=resumed.updates[step_number].line,
                )
    return original_run.recipe.optimizer == "adamw" and all(len(update.groups) == 1 for update in resumed.updates)


def _require_same_counts(run: RunSeen, original: Round) -> None:
    """Requires that the resumed run makes only the last rollout, with all its steps."""
    step_count = len(run.rounds[0].updates)
    if len(run.rounds) > 1 or step_count != len(original.updates):
        violation = Violation(
            "it has lost count of its rollouts or steps",
            kind="lost-count",
            expected=f"one rollout of {len(original.updates)} steps",
            got="more rollouts" if len(run.rounds) > 1 else plural(step_count, "step"),
            evidence=(len(run.rounds), step_count),
        )
        flag(violation)


def require_resuming(launch: LaunchSeen) -> Remark | None:
    """Requires that the resumed run starts at all, and then compares it with the original as far as the job allows."""
    skip_if_model_is_frozen(launch, "resuming")
    run = launch.resumed
    if run is None or run.stuck or stopped_early(launch.exact):
        raise NotReached
    loads_only_weights = run.declared.policy(Launch).resumes == "weights"
    if run.raised or not run.rounds or (loads_only_weights and not run.rounds[0].updates):
        with locating_violations(launch, run, stage="steps"):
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
        with locating_violations(launch, run, rollout, stage="steps"):
            require_saved_weights(resumed=run, original=launch.long or launch.exact)
        return Remark(0, "it goes on from the weights that it saved, which are all that it is declared to load")
    original = launch.exact.rounds[launch.exact.recipe.rollouts - 1]
    with locating_violations(launch, run, rollout, stage="prompts"):
        _require_same_prompts_and_seeds(rollout, original)
    with locating_violations(launch, run, rollout, stage="steps"):
        _require_same_counts(run, original)
        if _has_the_same_noise(rollout, original):
            _require_same_steps(rollout, original)
            return None
        has_judged_optimizer = _require_kept_state(launch.exact, rollout)
        if not has_judged_optimizer:
            why = "the resumed job draws other noise, and only AdamW with one group of parameters can then be followed"
            return Remark(0, "it goes on from its weights", unjudged={"the optimizer's state after a resume": why})
    return None
