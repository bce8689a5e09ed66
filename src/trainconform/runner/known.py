"""Applies the known failures of the settings, which keep CI green while any other failure still blocks."""

from collections.abc import Iterable, Mapping

from trainconform.fixtures.sweeps.outcome import ALL_MODES, KnownFailure, difference_from_known
from trainconform.fixtures.sweeps.results import Finding
from trainconform.reports.model import Check


def known_key(key: str) -> tuple[str, str]:
    """Splits "contract.law" or "contract.mode.law" into the law's id and the mode. Without one, it is `ALL_MODES`."""
    parts = key.split(".")
    if len(parts) == 3 and parts[1]:
        contract, mode, law = parts
        return f"{contract}.{law}", mode
    return key, ALL_MODES


def by_mode(law: str, listed: Mapping[str, KnownFailure]) -> dict[str, KnownFailure]:
    """Returns the known failures of one law, by their mode."""
    return {known_key(key)[1]: failure for key, failure in listed.items() if known_key(key)[0] == law}


def pinned_laws(listed: Mapping[str, KnownFailure]) -> list[str]:
    return sorted({known_key(key)[0] for key, failure in listed.items() if failure.pins is not None})


def _reasons(known: Iterable[KnownFailure]) -> str | None:
    return "; ".join(dict.fromkeys(failure.reason for failure in known)) or None


def apply_known_failures(check: Check, shown: Finding | None, known: Mapping[str, KnownFailure]) -> None:
    """Marks a check as a known failure if the settings list its `shown` finding.

    That finding is a known one only if the law has no new one. A listed failure that no longer occurs fails the check,
    since its entry would hide the fault if it came back.
    """
    if check.outcome in ("error", "not-covered"):
        return
    if shown and (difference := difference_from_known(shown, known)) is not None:
        if difference:
            check.message = f"a known failure, but {difference}: {check.message}"
        return
    mended = sorted(set(known) - {ALL_MODES, *check.broken_modes})
    if shown and not mended:
        check.outcome, check.known_reason = "known-failure", _reasons(known.values())
        return
    current_state = "passes" if check.cases else f"is {check.outcome.replace('-', ' ')}"
    if mended:
        current_state = f"does not fail in the mode {mended[0]}"
    check.outcome, check.message = (
        "failed",
        f"listed as a known failure, but it {current_state}; remove it from the settings",
    )
    check.known_reason = _reasons(known[mode] for mode in mended or known)
