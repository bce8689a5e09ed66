"""Judges `launch.runs` and `launch.same-collectives`: a language job runs to its end, and no rank waits for ever.

Most other launch laws can judge only a run that has finished, so a crash or a hang is reported here, with its line.
"""

from __future__ import annotations

from trainconform.conformance.launch.endings import deadlock, death, hang
from trainconform.conformance.launch.language.runs import within
from trainconform.contract.language_job import JobSeen
from trainconform.fixtures.sweeps.trial import NotReached, Violation


def require_an_end(seen: JobSeen) -> None:
    for run in seen.runs:
        progress = [len(run.steps)]
        with within(seen, run):
            if run.ended.raised:
                raise death("dies", "the launch dies", "every step", run.ended.raised, progress=progress)
            if run.ended.stuck:
                raise hang(run.ended.stuck, "every step", progress)
            if not run.steps:
                raise Violation(
                    "the launch ends without one optimizer step on its model",
                    kind="no-step",
                    expected="steps",
                    got=f"{len(run.samples)} samples, and no step",
                    line=run.samples[0].request.line if run.samples else None,
                )


def require_no_deadlock(seen: JobSeen) -> None:
    for run in filter(None, [*seen.runs, seen.resumed]):
        if run.ended.stuck:
            with within(seen, run):
                raise deadlock(run.ended.stuck, [len(run.steps)])
    if any(run.stopped_early for run in seen.runs):
        raise NotReached
