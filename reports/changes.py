"""Compares two reports, and lists which laws broke, were mended or are no longer checked, for `trainconform diff`.

A verdict alone hides some regressions: a trainer that stops claiming a contract stays green. `runner/output.py` also
asks this module whether a new report may replace an old one without losing a failure.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

from trainconform.reports import law_ids
from trainconform.reports.model import Check, Report

Kind = Literal["broke", "stopped claiming", "mended", "now claims", "still broken", "not compared", "declares"]
_HOLDS, _WARNS, _BROKEN = range(3)


class Change(NamedTuple):
    kind: Kind
    text: str

    @property
    def is_regression(self) -> bool:
        return self.kind in ("broke", "stopped claiming")


def _severity(check: Check | None) -> int | None:
    """Rates what the trainer did, regardless of --strict and of known failures. None means that nothing was judged."""
    if check is None or check.outcome in ("not-selected", "not-claimed", "not-applicable", "not-covered", "error"):
        return None
    if check.outcome == "failed" and check.known_reason and not check.failure:
        # The check fails only because it is still listed as a known failure.
        return _HOLDS if check.cases else None
    if check.outcome == "passed":
        return _HOLDS
    only_warns = check.outcome == "warned" or check.level == "should" or (check.failure and check.failure.only_warns)
    return _WARNS if only_warns else _BROKEN


def _kind_of_change(old: Check | None, new: Check | None) -> Kind | None:
    """Returns how one check changed between the reports, or None if there is nothing to tell."""
    before, after = _severity(old), _severity(new)
    # `launch.unchanged` does not apply to a run without --against, which says nothing of the trainer.
    if new is None or new.outcome == "not-selected" or (new.id, new.outcome) == (law_ids.UNCHANGED, "not-applicable"):
        return None if before is None else "not compared"
    if new.outcome == "error":
        return "still broken" if old and old.outcome == "error" else "broke"
    if after is None:
        return None if before is None else "stopped claiming"
    if before is None:
        if after == _BROKEN:
            return "broke"
        if old is None or old.outcome == "not-selected":
            return None
        return "mended" if old.outcome == "error" else "now claims"
    if after == before:
        if old and old.broken_modes and set(new.broken_modes) - set(old.broken_modes):
            return "broke"
        return "still broken" if after == _BROKEN else None
    return "broke" if after > before else "mended"


def _declarations(old: Report, new: Report) -> Iterator[Change]:
    """Yields each mode that is gone, and each policy that has another value."""
    for contract in (contract for contract in old.policies if contract in new.policies):
        new_policies = {policy.get("mode"): policy for policy in new.policies[contract]}
        for policy in old.policies[contract]:
            mode = policy.get("mode")
            if mode not in new_policies:
                yield Change("stopped claiming", f"the mode {mode} of {contract}")
                continue
            for name, value in new_policies[mode].items():
                if policy.get(name, value) != value:
                    yield Change("declares", f"{contract}.{name} = {value} (was {policy[name]}) in mode {mode}")


def _launches(old: Report, new: Report) -> Iterator[Change]:
    """Yields each launch that was judged and no longer is. The laws that a launch breaks are listed as laws."""
    judged = {(launch.name, launch.device) for launch in old.launches if launch.outcome in ("passed", "failed")}
    for launch in new.launches:
        if launch.outcome in ("not-covered", "not-selected") and (launch.name, launch.device) in judged:
            yield Change("stopped claiming", f"the launch {launch.name}: {launch.reason}")


def changes(old: Report, new: Report) -> list[Change]:
    """Returns all changes, with the regressions first."""
    old_checks, new_checks = ({(check.id, check.device): check for check in report.checks} for report in (old, new))
    all_changes = [*_declarations(old, new), *_launches(old, new)]
    for key, either_check in (old_checks | new_checks).items():
        old_check, new_check = old_checks.get(key), new_checks.get(key)
        if kind := _kind_of_change(old_check, new_check):
            outcomes = " to ".join(check.outcome if check else "absent" for check in (old_check, new_check))
            detail = f": {new_check.message}" if new_check and new_check.message and kind != "mended" else ""
            all_changes.append(Change(kind, f"{either_check.name} ({outcomes}){detail}"))
    return sorted(all_changes, key=lambda change: get_args(Kind).index(change.kind))


def failures_left_open(old: Report, new: Report) -> list[str]:
    """Returns the failures of `old` that would be lost if `new` replaced it.

    A failure is not lost if `new` is about the same trainer, and either has that failure too or passes the law after a
    change to the code or the policies. A pass without such a change may only mean that other cases were tried.
    """
    is_same_trainer = (old.trainer.name, old.trainer.source) == (new.trainer.name, new.trainer.source)
    has_other_code = (old.trainer.code_hash, old.adapter.hash) != (new.trainer.code_hash, new.adapter.hash)
    has_other_policies = any(new.policies.get(contract, modes) != modes for contract, modes in old.policies.items())
    answers = {"failed", "known-failure"}
    if has_other_code or has_other_policies:
        answers |= {"passed", "warned", "not-applicable"}
    answered = {check.name for check in new.checks if check.outcome in answers}
    answered |= {launch.name for launch in new.launches if launch.outcome in ("passed", "failed")}
    failed = [check.name for check in old.checks if check.outcome == "failed" and check.failure]
    if old.verdict == "non-conformant":
        failed += [launch.name for launch in old.launches if launch.outcome == "failed"]
    return [name for name in failed if not (is_same_trainer and name in answered)]
