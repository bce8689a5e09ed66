"""The verdict, from the list of checks that should have run."""

from collections.abc import Mapping, Sequence

from trainconform.fixtures.engine.results import ALL_MODES
from trainconform.reports.model import Check, ScenarioResult, Verdict


def apply_strictness(check: Check, strict: bool) -> None:
    if strict and check.outcome == "warned":
        check.outcome = "failed"


def known_key(key: str) -> tuple[str, str]:
    """The law and the mode in "contract.law" or "contract.mode.law". No mode stands for all."""
    parts = key.split(".")
    return (f"{parts[0]}.{parts[2]}", parts[1]) if len(parts) == 3 and parts[1] else (key, ALL_MODES)


def apply_known_failures(check: Check, reasons: Mapping[str, str]) -> None:
    """A listed failure keeps CI green. One that no longer fails would hide its own return, so it fails."""
    check.known_reason = "; ".join(reasons.values())
    named = set(reasons) - {ALL_MODES}
    if check.outcome == "error" or (ALL_MODES not in reasons and set(check.broken_modes) - named):
        return
    if check.broken_modes and named <= set(check.broken_modes):
        check.outcome = "known-failure"
        return
    now = "passes" if check.cases else f"is {check.outcome.replace('-', ' ')}"
    if mended := sorted(named - set(check.broken_modes)):
        now = f"does not fail in the mode {mended[0]}"
    check.outcome, check.message = "failed", f"listed as a known failure, but it {now}; remove it from the settings"


def verdict(checks: Sequence[Check], scenarios: Sequence[ScenarioResult], strict: bool) -> Verdict:
    outcomes = {check.outcome for check in checks}
    if "failed" in outcomes or (strict and any(scenario.warning for scenario in scenarios)):
        return "non-conformant"
    if "error" in outcomes:
        return "error"
    nothing_held = not outcomes & {"passed", "warned"}
    return "partial" if nothing_held or outcomes & {"not-selected", "known-failure"} else "conformant"
