"""Known failures: they keep CI green, and hide no other failure."""

from collections.abc import Iterable, Mapping

from trainconform.fixtures.sweeps.results import ALL_MODES, Finding, Known, unlike_the_known
from trainconform.reports.model import Check


def known_key(key: str) -> tuple[str, str]:
    """The law and the mode in "contract.law" or "contract.mode.law". No mode stands for all."""
    parts = key.split(".")
    return (f"{parts[0]}.{parts[2]}", parts[1]) if len(parts) == 3 and parts[1] else (key, ALL_MODES)


def by_mode(law: str, listed: Mapping[str, Known]) -> dict[str, Known]:
    return {known_key(key)[1]: own for key, own in listed.items() if known_key(key)[0] == law}


def pinned_laws(listed: Mapping[str, Known]) -> list[str]:
    return sorted({known_key(key)[0] for key, own in listed.items() if own.pins is not None})


def _reasons(known: Iterable[Known]) -> str | None:
    return "; ".join(dict.fromkeys(own.reason for own in known)) or None


def apply_known_failures(check: Check, shown: Finding | None, known: Mapping[str, Known]) -> None:
    """`shown` is the finding that the check tells, which is a known one only if no other fails the law.

    A listed failure that no longer fails would hide its own return, so it fails.
    """
    if check.outcome in ("error", "not-covered"):
        return
    if shown and (difference := unlike_the_known(shown, known)) is not None:
        if difference:
            check.message = f"a known failure, but {difference}: {check.message}"
        return
    mended = sorted(set(known) - {ALL_MODES, *check.broken_modes})
    if shown and not mended:
        check.outcome, check.known_reason = "known-failure", _reasons(known.values())
        return
    now = "passes" if check.cases else f"is {check.outcome.replace('-', ' ')}"
    if mended:
        now = f"does not fail in the mode {mended[0]}"
    check.outcome, check.message = "failed", f"listed as a known failure, but it {now}; remove it from the settings"
    check.known_reason = _reasons(known[mode] for mode in mended or known)
