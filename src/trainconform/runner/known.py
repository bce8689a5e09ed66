"""Applies the known failures, which a user lists in the settings to keep CI green while new failures still block.

This lets a project use the suite before it has mended every fault. An entry names a law, perhaps with one mode, and may
have pins that limit it to particular findings.
"""

from collections.abc import Iterable, Mapping

from trainconform.fixtures.sweeps.outcome import ALL_MODES, KnownFailure, difference_from_known
from trainconform.fixtures.sweeps.results import Finding
from trainconform.reports.model import Check, LaunchResult


def split_known_failure_key(key: str) -> tuple[str, str]:
    """Splits "contract.law" or "contract.mode.law" into the law's id and the mode, which defaults to `ALL_MODES`."""
    parts = key.split(".")
    if len(parts) == 3 and parts[1]:
        contract, mode, law = parts
        return f"{contract}.{law}", mode
    return key, ALL_MODES


def by_mode(law: str, known_failures: Mapping[str, KnownFailure]) -> dict[str, KnownFailure]:
    """Returns the known failures of one law, by their mode."""
    return {
        split_known_failure_key(key)[1]: failure
        for key, failure in known_failures.items()
        if split_known_failure_key(key)[0] == law
    }


def pinned_laws(known_failures: Mapping[str, KnownFailure]) -> list[str]:
    """Returns the ids of the laws for which the settings excuse only particular failures, each named by a pin."""
    return sorted(
        {split_known_failure_key(key)[0] for key, failure in known_failures.items() if failure.pins is not None}
    )


def modes_not_judged(law: str, launches: Iterable[LaunchResult]) -> set[str]:
    """Returns the modes of the launches that a launch law did not judge. Nothing shows that their failures are gone."""
    return {
        launch.mode
        for launch in launches
        if launch.mode and (launch.outcome in ("not-covered", "not-selected") or law in launch.not_covered)
    }


def _reasons(known: Iterable[KnownFailure]) -> str | None:
    return "; ".join(dict.fromkeys(failure.reason for failure in known)) or None


def apply_known_failures(check: Check, shown_finding: Finding | None, known: Mapping[str, KnownFailure]) -> None:
    """Marks a check as a known failure if the settings list `shown_finding`, the finding that the report shows.

    The report always shows a new failure before a known one, so no other finding needs to be looked at. A listed
    failure that no longer occurs fails the check, since its entry would hide the fault if it came back.
    """
    if check.outcome in ("error", "not-covered"):
        return
    if shown_finding and (difference := difference_from_known(shown_finding, known)) is not None:
        if difference:
            check.message = f"a known failure, but {difference}: {check.message}"
        return
    modes_that_pass = sorted(set(known) - {ALL_MODES, *check.broken_modes})
    if shown_finding and not modes_that_pass:
        check.outcome, check.known_reason = "known-failure", _reasons(known.values())
        return
    if modes_that_pass:
        current_state = f"does not fail in the mode {modes_that_pass[0]}"
    elif check.cases:
        current_state = "passes"
    else:
        current_state = f"is {check.outcome.replace('-', ' ')}"
    check.outcome = "failed"
    check.message = f"listed as a known failure, but it {current_state}; remove it from the settings"
    check.known_reason = _reasons(known[mode] for mode in modes_that_pass or known)
