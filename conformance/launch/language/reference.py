"""Judges `launch.reference`: a language job's KL term is measured against the model that the job began with.

A reference model that shares its weights with the policy moves along with it, and the KL term then holds nothing back.
Reference log-probs come from forwards without a gradient. The suite has rerun each of those to learn which model gives
its outputs (`Row.computed_on`), and this file judges the result.
"""

from __future__ import annotations

from trainconform.conformance.launch.language.runs import finished, hidden_state_error, within
from trainconform.contract.language_job import JobRun, JobSeen
from trainconform.contract.policies import Launch
from trainconform.fixtures.sweeps.trial import Remark, Violation

_HINT = "if it is meant to move, declare it with --set launch.reference=moving"


def _require_known_weights(run: JobRun, expected: str) -> None:
    """Requires that each forward without a gradient is the policy's or the reference model's."""
    for row in run.no_grad_rows:
        if row.computed_on == {"bare model"}:
            raise Violation(
                "the reference is the bare model",
                kind="bare-model",
                expected=expected,
                got="that model without the adapter that it began with",
                blame="so the KL term is above 0 from the first step, and pulls the adapter back to nothing",
                line=row.forward.line,
            )
        if not row.computed_on and row.error is not None:
            raise Violation(
                "the reference model is neither the one that the job began with nor the policy",
                kind="moved",
                expected=expected,
                got=f"{hidden_state_error(row.error)}, for {row.sample} before step {row.step}",
                blame=_HINT,
                line=row.forward.line,
            )


def _require_a_reference_forward(run: JobRun, expected: str) -> None:
    """Requires that the reference model has scored each sample that is trained on."""
    scored = {row.sample for row in run.no_grad_rows if "reference" in row.computed_on}
    for _, trained in run.all_trained():
        if trained.has_gradient.any() and trained.sample not in scored:
            lines = [row.forward.line for row in run.no_grad_rows if row.sample is trained.sample]
            raise Violation(
                "the KL term is not measured against the model that the job began with",
                kind="follows-the-policy",
                expected=expected,
                got=f"{'only the policy itself' if lines else 'no forward of it'}, for {trained.sample}",
                blame=_HINT,
                line=lines[-1] if lines else trained.loss_line,
            )


def require_the_reference(seen: JobSeen) -> Remark:
    if seen.declared.policy(Launch).reference == "moving":
        return Remark(0, "it is declared to move", unjudged={"the reference model": "it is declared to move"})
    expected = "the model that the job began with"
    for run in finished(seen):
        if not run.is_exact:
            continue
        if run.options.reference_mixing:
            expected = f"that model, moved as {run.options.flag('reference_mixing')} says"
        with within(seen, run):
            _require_known_weights(run, expected)
            if run.options.kl_beta:
                _require_a_reference_forward(run, expected)
    was_seen = any(row.computed_on == {"reference"} for row in seen.exact.no_grad_rows)
    why = "none but the policy itself was seen; if the job has a KL term, give `job.options.kl-beta`"
    unjudged = {"the reference model": why} if seen.exact.options.kl_beta is None and not was_seen else {}
    return Remark(0, "every forward without a gradient is the policy's or the reference model's", unjudged=unjudged)
