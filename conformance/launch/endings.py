"""Builds the violations for a job that dies or hangs, whether it trains a diffusion or a language model.

They are what `launch.runs` and `launch.same-collectives` report. Each has the run's `progress` in its evidence, so that
a crash which the user has pinned as known does not excuse one that comes earlier in the run.
"""

from __future__ import annotations

from collections.abc import Sequence

from trainconform.contract.launches import Stuck
from trainconform.contract.raised import Raised
from trainconform.fixtures.sweeps.trial import Violation
from trainconform.reports.figures import Collectives, Timeline


def death(
    kind: str, summary: str, expected: str, raised: Raised, *, progress: Sequence[int] = (), only_warns: bool = False
) -> Violation:
    evidence = raised, progress
    return Violation(
        summary, kind=kind, expected=expected, got=raised, evidence=evidence, line=raised.line, only_warns=only_warns
    )


def hang(stuck: Stuck, expected: str, progress: Sequence[int]) -> Violation:
    return Violation(
        "the launch hangs", kind="hangs", expected=expected, got=stuck.summary, evidence=progress, line=stuck.line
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
