"""One fault, one finding: a failure that follows from another is told under it."""

from typing import NamedTuple

from trainconform.reports.model import Check, Report

_GRAVEST_FIRST = ["failed", "known-failure", "warned"]


class Finding(NamedTuple):
    root: Check
    followers: list[Check]


def _gravity(check: Check) -> int:
    return _GRAVEST_FIRST.index(check.outcome)


def _explains(cause: Check, check: Check) -> bool:
    """A failure never hides under a milder one, nor under one that leaves some of its modes unexplained."""
    if not (cause.failure and check.failure) or cause.device not in (check.device, "cpu"):
        return False
    # Of a law and its special case, the smallest case tells which is the root.
    follows = check.failure.narrower == cause.id or (
        cause.id in check.presupposes and cause.failure.narrower != check.id
    )
    same_modes = cause.contract != check.contract or set(check.broken_modes) <= set(cause.broken_modes)
    return follows and same_modes and _gravity(cause) <= _gravity(check)


def findings(report: Report) -> list[Finding]:
    """Failures, known failures and warnings, the gravest first."""
    broken = sorted((check for check in report.checks if check.outcome in _GRAVEST_FIRST), key=_gravity)

    def root_of(check: Check, visited: tuple[Check, ...] = ()) -> Check:
        # A stored report may name any laws, and so a circle, in which each stands alone.
        if check in visited:
            return visited[0]
        cause = next((other for other in broken if _explains(other, check)), None)
        return check if cause is None else root_of(cause, (*visited, check))

    roots = [root_of(check) for check in broken]
    return [
        Finding(root, [check for check, own in zip(broken, roots, strict=True) if own is root and check is not root])
        for root, own in zip(broken, roots, strict=True)
        if own is root
    ]
