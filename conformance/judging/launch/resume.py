"""Holds a resumed rollout against the same one of the run that did not stop."""

from __future__ import annotations

from trainconform.conformance.judging.launch.weights import furthest_weight, relative_difference
from trainconform.contract.cases.fields import runs
from trainconform.contract.launches import Round
from trainconform.fixtures.engine.trial import Violation


def _drawn(own: Round) -> dict[str, str]:
    requests = [served.request for served in own.served]
    return {
        "prompts": runs(tuple(sorted({request.prompt for request in requests}))),
        "seeds": runs(tuple(sorted(seed for request in requests for seed in request.seeds))),
    }


def require_same_draws(own: Round, unstopped: Round) -> None:
    for what, expected in _drawn(unstopped).items():
        if (got := _drawn(own)[what]) != expected:
            raise Violation(f"it goes on with other {what}", expected=expected, got=got, line=own.line)


def require_same_steps(own: Round, unstopped: Round) -> None:
    for number, (step, right) in enumerate(zip(own.seen.steps, unstopped.seen.steps, strict=True)):
        update, right_update = own.updates[number], unstopped.updates[number]
        if wrong := furthest_weight(step.weights.tensors, right.weights.tensors, "fp32"):
            summary, got = "starts from other weights", "{} is off by {:.2g}".format(*wrong)
        elif (error := relative_difference(step.gradients[0], right.gradients[0])) > 1e-3:
            summary, got = "has another gradient", f"a relative error of {error:.2g}"
        elif wrong := furthest_weight(update.after.tensors, right_update.after.tensors, "fp32"):
            summary = "makes another update of the same gradient, so the optimizer's state or rate is lost"
            got = "{} is off by {:.2g}".format(*wrong)
        else:
            continue
        expected = "as in the run that did not stop"
        raise Violation(f"step {number} {summary}", expected=expected, got=got, line=update.line)
