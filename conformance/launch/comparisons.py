"""Says in the user's terms what a comparison of two runs has found."""

from __future__ import annotations

from trainconform.contract.cases.fields import plural
from trainconform.fixtures.comparisons import closeness
from trainconform.fixtures.comparisons.outcome import Compared
from trainconform.fixtures.engine.evidence import Deviation
from trainconform.fixtures.engine.trial import NotReached, Remark, Violation


def require_the_same_steps(compared: Compared) -> Remark:
    (first, other), parting = compared.between, compared.parting
    if parting:
        assert compared.difference is not None
        details = f" ({' against '.join(filter(None, (parting.now, parting.was)))})" if parting.now else ""
        raise Violation(
            f"step {parting.step} depends on how its samples are split",
            kind=parting.kind,
            expected=f"the step that the job takes {first}",
            got=f"{other}, {parting.summary}{details}",
            evidence=Deviation(compared.difference, closeness.GRADIENT),
            blame="If the loss depends on the split by design, declare that with --set launch.layout=dependent",
            line=parting.line,
        )
    summary = f"the job takes the same {plural(compared.steps, 'step')} {first}, and {other}"
    return Remark(0, summary, unjudged=compared.unjudged)


def require_the_same_training(compared: Compared) -> Remark:
    if parting := compared.parting:
        raise Violation(
            parting.summary,
            kind=parting.kind,
            expected=f"{parting.was}, as at the other commit" if parting.was else "what the other commit does",
            got=parting.now,
            evidence=(parting.step, parting.summary, parting.now),
            blame="If the change is meant, end a commit's message with the line `Changes-training: WHY`",
            line=parting.line,
        )
    if not compared.steps:
        raise NotReached
    return Remark(0, f"both commits train alike, in all {plural(compared.steps, 'step')}")
