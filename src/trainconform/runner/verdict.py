"""The verdict, from the list of checks that should have run."""

from collections.abc import Sequence

from trainconform.reports.model import Check, ScenarioResult, Verdict


def apply_strictness(check: Check, strict: bool) -> None:
    if strict and check.outcome == "warned":
        check.outcome = "failed"


def apply_known_failure(check: Check, reason: str) -> None:
    """A listed failure keeps CI green. One that no longer fails would hide its own return, so it fails."""
    check.known_reason = reason
    if check.outcome in ("failed", "warned"):
        check.outcome = "known-failure"
    elif check.outcome in ("passed", "not-applicable", "not-claimed"):
        now = "passes" if check.outcome == "passed" else f"is {check.outcome.replace('-', ' ')}"
        check.outcome = "failed"
        check.message = f"listed as a known failure, but it {now}; remove it from the settings"


def verdict(checks: Sequence[Check], scenarios: Sequence[ScenarioResult], strict: bool) -> Verdict:
    outcomes = {check.outcome for check in checks}
    if "failed" in outcomes or (strict and any(scenario.warning for scenario in scenarios)):
        return "non-conformant"
    if "error" in outcomes:
        return "error"
    nothing_held = not outcomes & {"passed", "warned"}
    return "partial" if nothing_held or outcomes & {"not-selected", "known-failure"} else "conformant"
