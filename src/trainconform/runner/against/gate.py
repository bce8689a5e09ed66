"""What does not block a merge under --against: a failure that is inherited, and a change that a trailer accepts."""

from collections.abc import Mapping, Sequence

from trainconform.fixtures.comparisons.outcome import NOTHING_TO_COMPARE_WITH
from trainconform.fixtures.sweeps.results import Finding, Known, Sweep, unlike_the_known
from trainconform.reports.model import Check
from trainconform.runner.against.commit import TRAILER, UNCHANGED

Pins = Mapping[str, Sequence[str]]
"""By mode, the ways in which one law breaks at the other commit."""


def with_inherited(known: Mapping[str, Known], inherited: Pins) -> dict[str, Known]:
    """A failure that the settings list without pins covers more than any pins could, and stays as it is."""
    merged = dict(known)
    for mode, pins in inherited.items():
        listed = known.get(mode, Known("", ()))
        merged[mode] = listed if listed.pins is None else Known(listed.reason, [*listed.pins, *pins])
    return merged


def inherit(check: Check, shown: Finding, known: Mapping[str, Known], inherited: Pins, ref: str) -> None:
    """`shown` is the finding that the check tells, which is an inherited one only if no other fails the law."""
    difference = unlike_the_known(shown, with_inherited(known, inherited))
    if difference is None:
        check.outcome, check.excuse = "known-failure", "inherited"
        check.known_reason = f"{ref} fails in just the same way"
    elif shown.witness.mode in inherited:
        check.message = f"{ref} fails this law too, but {difference.replace('pinned', 'inherited')}: {check.message}"


def accept(check: Check, sweeps: Sequence[Sweep], trailers: Sequence[str]) -> None:
    """A trailer also accepts a job that is new or did not start before. It accepts no other lack of an answer."""
    errors = [sweep.error for sweep in sweeps if sweep.error]
    errors += [tally.error for sweep in sweeps for tally in sweep.tallies if tally.law == UNCHANGED and tally.error]
    others = [error for error in errors if not error.startswith(NOTHING_TO_COMPARE_WITH)]
    if check.outcome == "error" and errors and not others and not trailers:
        check.message += f". If the change adds or mends it, end a commit's message with the line `{TRAILER}: WHY`"
    if not trailers or check.outcome not in ("failed", "error"):
        return
    if others:
        check.outcome, check.message, check.failure = "error", others[0], None
    elif check.failure or errors:
        check.outcome, check.excuse = "known-failure", "accepted"
        check.known_reason = "; ".join(f"{TRAILER}: {trailer}" for trailer in trailers)
