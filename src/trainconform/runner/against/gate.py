"""Decides which failures do not block a merge under --against.

A failure is inherited if the other commit fails in just the same way. A change to training is accepted if a commit's
message announces it in a trailer.
"""

from collections.abc import Mapping, Sequence

from trainconform.fixtures.comparisons.outcome import NOTHING_TO_COMPARE_WITH
from trainconform.fixtures.sweeps.outcome import KnownFailure, difference_from_known
from trainconform.fixtures.sweeps.results import Finding, Sweep
from trainconform.reports import law_ids
from trainconform.reports.model import Check
from trainconform.runner.against.commit import TRAILER

Pins = Mapping[str, Sequence[str]]
"""The pins of one law's failures at the other commit, by mode."""


def with_inherited(known: Mapping[str, KnownFailure], inherited: Pins) -> dict[str, KnownFailure]:
    """Adds the inherited pins to the known failures. An entry without pins excuses any failure, so it is kept as is."""
    merged = dict(known)
    for mode, pins in inherited.items():
        listed = known.get(mode, KnownFailure("", ()))
        merged[mode] = listed if listed.pins is None else KnownFailure(listed.reason, [*listed.pins, *pins])
    return merged


def inherit(check: Check, shown: Finding, known: Mapping[str, KnownFailure], inherited: Pins, ref: str) -> None:
    """Marks a check as inherited if the other commit has `shown`, the finding that the report shows.

    The report shows a new finding before an inherited one, so the check's other findings need not be looked at.
    """
    difference = difference_from_known(shown, with_inherited(known, inherited))
    if difference is None:
        check.outcome, check.excuse = "known-failure", "inherited"
        check.known_reason = f"{ref} fails in just the same way"
    elif shown.witness.mode in inherited:
        check.message = f"{ref} fails this law too, but {difference.replace('pinned', 'inherited')}: {check.message}"


def accept(check: Check, sweeps: Sequence[Sweep], trailers: Sequence[str]) -> None:
    """Marks the check of `launch.unchanged` as accepted if a commit announces the change in a trailer.

    A trailer accepts a difference in training. It also accepts that there is nothing to compare with, because the job
    is new or did not start before. It accepts no other error.
    """
    results = [result for sweep in sweeps for result in sweep.law_results if result.law == law_ids.UNCHANGED]
    errors = [sweep.error for sweep in sweeps if sweep.error]
    errors += [result.error for result in results if result.error]
    unacceptable = [error for error in errors if not error.startswith(NOTHING_TO_COMPARE_WITH)]
    if check.outcome == "error" and errors and not unacceptable and not trailers:
        check.message += f". If the change adds or mends it, end a commit's message with the line `{TRAILER}: WHY`"
    if not trailers or check.outcome not in ("failed", "error"):
        return
    if unacceptable:
        check.outcome, check.message = "error", unacceptable[0]
        check.failure = None
    elif check.failure or errors:
        check.outcome, check.excuse = "known-failure", "accepted"
        check.known_reason = "; ".join(f"{TRAILER}: {trailer}" for trailer in trailers)
