"""Says in the user's terms what a comparison of two runs has found."""

from __future__ import annotations

from trainconform.contract.cases.fields import plural
from trainconform.fixtures.comparisons import closeness
from trainconform.fixtures.comparisons.outcome import Compared
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.trial import NotReached, Remark, Violation


def require_the_same_steps(compared: Compared) -> Remark:
    (first, other), difference = compared.between, compared.difference
    if difference:
        assert compared.gradient_difference is not None
        details = f" ({' against '.join(filter(None, (difference.now, difference.was)))})" if difference.now else ""
        raise Violation(
            f"step {difference.step} depends on how its samples are split",
            kind=difference.kind,
            expected=f"the step that the job takes {first}",
            got=f"{other}, {difference.summary}{details}",
            evidence=Deviation(compared.gradient_difference, closeness.GRADIENT),
            blame="If the loss depends on the split by design, declare that with --set launch.layout=dependent",
            line=difference.line,
        )
    summary = f"the job takes the same {plural(compared.steps, 'step')} {first}, and {other}"
    return Remark(0, summary, unjudged=compared.unjudged)


def require_the_same_training(compared: Compared) -> Remark:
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
