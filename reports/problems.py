"""Groups the checks that did not hold into problems, so that each cause is reported once.

One fault often breaks several laws, and one missing library stops dozens of checks.
"""

from typing import NamedTuple

from trainconform.reports import law_ids
from trainconform.reports.base import first_few
from trainconform.reports.model import Check, Outcome, Report

_MOST_LAUNCHES_NAMED = 2
_GRAVEST_FIRST = ["failed", "known-failure", "warned"]


class Fault(NamedTuple):
    """A broken law, with the laws that are broken only because of it."""

    root: Check
    followers: list[Check]


class Obstacle(NamedTuple):
    """One reason why some checks were not judged."""

    outcome: Outcome
    subject: str
    """Names the launches, laws or contracts that it stopped."""
    message: str
    remedy: list[str]


def _gravity(check: Check) -> int:
    return _GRAVEST_FIRST.index(check.outcome)


def _explains(cause: Check, check: Check) -> bool:
    """Returns whether `check` is broken only because `cause` is.

    A failure never hides under a milder one, nor under one that leaves some of its modes unexplained.
    """
    if not (cause.failure and check.failure) or cause.device not in (check.device, "cpu"):
        return False
    # A law and a narrower law about its special case may both be broken. The narrower law is then the root only if
    # the general law's smallest failing case is such a special case.
    follows = check.failure.narrower == cause.id or (
        cause.id in check.presupposes and cause.failure.narrower != check.id
    )
    same_modes = cause.contract != check.contract or set(check.broken_modes) <= set(cause.broken_modes)
    return follows and same_modes and _gravity(cause) <= _gravity(check)


def faults(report: Report) -> list[Fault]:
    """Returns the failures, the known failures and the warnings, in that order."""
    broken = sorted((check for check in report.checks if check.outcome in _GRAVEST_FIRST), key=_gravity)

    def root_of(check: Check, visited: tuple[Check, ...] = ()) -> Check:
        # In a stored report, laws may presuppose each other in a circle. Each of those is its own root.
        if check in visited:
            return visited[0]
        cause = next((candidate for candidate in broken if _explains(candidate, check)), None)
        return check if cause is None else root_of(cause, (*visited, check))

    with_roots = [(check, root_of(check)) for check in broken]
    roots = [check for check, root in with_roots if check is root]
    return [
        Fault(root, [check for check, its_root in with_roots if its_root is root and check is not root])
        for root in roots
    ]


def _names_of(checks: list[Check]) -> str:
    if len(checks) <= 2:
        return ", ".join(check.name for check in checks)
    return ", ".join(dict.fromkeys(check.contract for check in checks))


def _launch_errors(report: Report) -> list[Obstacle]:
    """Returns an obstacle for each reason why launches gave no answer, unless a trailer has accepted that reason."""
    checks = [check for check in report.checks if check.contract == "launch"]
    accepted = [check.message for check in checks if check.excuse == "accepted"]
    errors = [check.message for check in checks if check.outcome == "error"]
    names_by_reason: dict[str, list[str]] = {}
    for launch in report.launches:
        if launch.outcome == "error" and not report.is_green:
            names_by_reason.setdefault(launch.reason, []).append(launch.name)
    found = []
    for reason, names in names_by_reason.items():
        # A law's message may have the launch's name before the reason, and advice after it.
        with_advice = [message[message.index(reason) :] for message in errors if reason in message]
        if with_advice or not any(reason in message for message in accepted):
            found.append(
                Obstacle("error", first_few(names, _MOST_LAUNCHES_NAMED), max(with_advice, key=len, default=reason), [])
            )
    return found


def obstacles(report: Report) -> list[Obstacle]:
    """Returns an obstacle for each distinct message. A launch that is not covered is listed elsewhere."""
    launch_errors = _launch_errors(report)
    reasons = [launch.reason for launch in report.launches if launch.outcome == "error" and launch_errors]
    checks_by_message: dict[tuple[Outcome, str], list[Check]] = {}
    for check in report.checks:
        if check.outcome == "error":
            is_listed_with_its_launch = any(reason and reason in check.message for reason in reasons)
        else:
            is_listed_with_its_launch = check.contract == "launch" and check.id != law_ids.UNCHANGED
        if check.outcome in ("error", "not-covered") and not is_listed_with_its_launch:
            checks_by_message.setdefault((check.outcome, check.message), []).append(check)
    remedies = {seam.message: seam.remedy for seam in report.moved}
    return launch_errors + [
        Obstacle(outcome, _names_of(checks), message, remedies.get(message, []))
        for (outcome, message), checks in checks_by_message.items()
    ]
