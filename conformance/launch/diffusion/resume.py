"""Compares a resumed rollout with the same rollout of the run that did not stop."""

from __future__ import annotations

from dataclasses import replace

from trainconform.conformance.judging import tolerance
from trainconform.conformance.launch.diffusion import options
from trainconform.conformance.launch.diffusion.weights import furthest_weight
from trainconform.contract.cases.fields import runs
from trainconform.contract.launches import Round, RunSeen
from trainconform.fixtures.sweeps.trial import Violation, flag, part

_SAME_GRADIENT = tolerance.Margin(multiple=1, floor=1e-3)


def _drawn(rollout: Round) -> dict[str, tuple[object, ...]]:
    requests = [served.request for served in rollout.served]
    return {
        "prompts": tuple(sorted({sample.prompt for sample in rollout.seen.samples})),
        "seeds": tuple(sorted(seed for request in requests for seed in request.seeds)),
    }


def require_same_draws(resumed: Round, unstopped: Round) -> None:
    for what, expected in _drawn(unstopped).items():
        if (got := _drawn(resumed)[what]) != expected:
            summary, kind = f"it goes on with other {what}", f"other-{what}"
            flag(Violation(summary, kind=kind, expected=runs(expected), got=runs(got), evidence=got, line=resumed.line))


def require_same_steps(resumed: Round, unstopped: Round) -> None:
    """Compares each step's starting weights, gradient and update.

    All three are reported, so that a pinned fault in an earlier one cannot hide a new fault in a later one.
    """
    expected = "as in the run that did not stop"
    for number, (step, right) in enumerate(zip(resumed.seen.steps, unstopped.seen.steps, strict=False)):
        update, right_update, gradient = resumed.updates[number], unstopped.updates[number], right.gradients[0]
        faults: list[tuple[str, str, object, object]] = []
        if wrong := furthest_weight(step.weights.tensors, right.weights.tensors, "fp32"):
            faults.append(("other-weights", "starts from other weights", wrong, wrong.evidence))
        if not (comparison := tolerance.compare(step.gradients[0], gradient, gradient, _SAME_GRADIENT)).holds:
            got, error = f"a relative error of {comparison.error:.2g}", comparison.evidence(tolerance.DRIFTS["fp32"])
            faults.append(("other-gradient", "has another gradient", got, error))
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


def has_the_same_noise(resumed: Round, unstopped: Round) -> bool:
    """An engine's follows the seeds. A trainer that samples by itself need not save its random generators."""
    both = zip(resumed.drawn, unstopped.drawn, strict=False)
    return all(
        one.latents[0].equal(other.latents[0])
        and one.noise.shape == other.noise.shape
        and one.noise.allclose(other.noise, atol=0.01)
        for one, other in both
    )


def require_the_same_course(stopped: RunSeen, resumed: Round) -> bool:
    """On other samples the gradient is another, but the weights, the rates and the optimizer's state must be kept.

    Gives False if that state could not be judged.
    """
    for number, both in enumerate(
        zip(stopped.rounds[stopped.recipe.rollouts - 1].updates, resumed.updates, strict=False)
    ):
        right, got = ([float(group["lr"]) for group in update.groups] for update in both)
        if got != right:
            summary = f"step {number} has lost its place in the schedule of the learning rate"
            flag(Violation(summary, kind="other-rate", expected=right, got=got, evidence=got, line=both[1].line))
    spliced = replace(stopped, rounds=[*stopped.rounds[: stopped.recipe.rollouts - 1], resumed])
    for rollout, number, reached in options.weights_off_course(spliced):
        if rollout is resumed:
            lost = "starts from other weights" if reached.setting == "weights" else "has lost the optimizer's state"
            with part(number):
                raise Violation(
                    f"step {number} {lost}",
                    kind="other-weights" if reached.setting == "weights" else "other-update",
                    expected=reached.expected,
                    got=reached.got,
                    evidence=reached.evidence,
                    line=resumed.updates[number].line,
                )
    return stopped.recipe.optimizer == "adamw" and all(len(update.groups) == 1 for update in resumed.updates)
