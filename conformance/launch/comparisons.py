"""Judges `launch.layout` and `launch.unchanged`, by turning a comparison of two runs into a violation or a remark.

Both laws compare the job with itself, so they need no oracle and hold for any loss. The other run has another layout
(micro-batch size or number of ranks), or is of another commit. `fixtures/comparisons/` finds the first difference.
"""

from __future__ import annotations

from trainconform.contract.cases.fields import plural
from trainconform.fixtures.comparisons import closeness
from trainconform.fixtures.comparisons.outcome import Compared
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.trial import NotReached, Remark, Violation


def require_the_same_steps(compared: Compared) -> Remark:
    """Requires that the job takes the same optimizer steps under another micro-batch size or number of ranks."""
    first_layout, other_layout = compared.between
    if difference := compared.difference:
        assert compared.gradient_difference is not None
        details = f" ({' against '.join(filter(None, (difference.now, difference.was)))})" if difference.now else ""
        raise Violation(
            f"step {difference.step} depends on how its samples are split",
            kind=difference.kind,
            expected=f"the step that the job takes {first_layout}",
            got=f"{other_layout}, {difference.summary}{details}",
            evidence=Deviation(compared.gradient_difference, closeness.GRADIENT),
            blame="If the loss depends on the split by design, declare that with --set launch.layout=dependent",
            line=difference.line,
        )
    summary = f"the job takes the same {plural(compared.steps, 'step')} {first_layout}, and {other_layout}"
    return Remark(0, summary, unjudged=compared.unjudged)


def require_the_same_training(compared: Compared) -> Remark:
    """Requires that the job trains as it does at the commit that `--against` names."""
    if difference := compared.difference:
        raise Violation(
            difference.summary,
            kind=difference.kind,
            expected=f"{difference.was}, as at the other commit" if difference.was else "what the other commit does",
            got=difference.now,
            evidence=(difference.step, difference.summary, difference.now),
            blame="If the change is meant, end a commit's message with the line `Changes-training: WHY`",
            line=difference.line,
        )
    if not compared.steps:
        raise NotReached
    return Remark(0, f"both commits train alike, in all {plural(compared.steps, 'step')}")
