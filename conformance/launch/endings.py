"""The violations of a job that dies or hangs."""

from __future__ import annotations

from collections.abc import Sequence

from trainconform.contract.launches import Stuck
from trainconform.contract.raised import Raised
from trainconform.fixtures.sweeps.trial import Violation
from trainconform.reports.figures import Collectives, Timeline


def death(
    kind: str, summary: str, expected: str, raised: Raised, *, progress: Sequence[int] = (), only_warns: bool = False
) -> Violation:
    evidence, line = (raised, progress), raised.line
    return Violation(
        summary, kind=kind, expected=expected, got=raised, evidence=evidence, line=line, only_warns=only_warns
    )


def deadlock(stuck: Stuck, progress: Sequence[int]) -> Violation:
    timelines = list(map(Timeline.model_validate, stuck.timelines))
    return Violation(
        f"deadlock at {stuck.summary}",
        kind="deadlock",
        expected="every rank in the same collective",
        got="a job that hangs",
        evidence=progress,
        line=stuck.line,
        figures=[Collectives(timelines=timelines)] if timelines else [],
    )
