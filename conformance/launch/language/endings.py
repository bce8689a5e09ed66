"""Whether a language job runs to its end."""

from __future__ import annotations

from trainconform.conformance.launch.endings import deadlock, death
from trainconform.conformance.launch.language.runs import within
from trainconform.contract.language_job import JobSeen
from trainconform.fixtures.sweeps.trial import NotReached, Violation


def require_an_end(seen: JobSeen) -> None:
    for run in seen.runs:
        # A pin holds how far the run came, so that a known crash does not cover an earlier one.
        (_, raised, stuck), progress = run.ended, [len(run.steps)]
        with within(seen, run):
            if raised:
                raise death("dies", "the launch dies", "every step", raised, progress=progress)
            if stuck:
                summary, got = "the launch hangs", stuck.summary
                raise Violation(
                    summary, kind="hangs", expected="every step", got=got, evidence=progress, line=stuck.line
                )
            if not run.steps:
                summary, got = "the launch ends without one optimizer step on its model", f"{len(run.samples)} samples"
                line = run.samples[0].request.line if run.samples else None
                raise Violation(summary, kind="no-step", expected="steps", got=f"{got}, and no step", line=line)


def require_no_deadlock(seen: JobSeen) -> None:
    for run in filter(None, [*seen.runs, seen.resumed]):
        if run.ended.stuck:
            with within(seen, run):
                raise deadlock(run.ended.stuck, [len(run.steps)])
    if any(run.stopped_early for run in seen.runs):
        raise NotReached
