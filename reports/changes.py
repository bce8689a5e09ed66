"""What changed from one report to another."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, get_args

from trainconform.reports.model import Check, Report

Kind = Literal["broke", "stopped claiming", "mended", "now claims", "still broken", "not compared", "declares"]
_HOLDS, _WARNS, _BROKEN = range(3)


class Change(NamedTuple):
    kind: Kind
    text: str

    @property
    def is_regression(self) -> bool:
        return self.kind in ("broke", "stopped claiming")


def _health(check: Check | None) -> int | None:
    """What the trainer did, whatever --strict and the list of known failures made of it."""
    if check is None or check.outcome in ("not-selected", "not-claimed", "not-applicable", "not-covered", "error"):
        return None
    if check.outcome == "failed" and check.known_reason and not check.failure:
        return _HOLDS if check.cases else None
    if check.outcome == "passed":
        return _HOLDS
    only_warns = check.outcome == "warned" or check.level == "should" or (check.failure and check.failure.only_warns)
    return _WARNS if only_warns else _BROKEN


def _kind(old: Check | None, new: Check | None) -> Kind | None:
    before, after = _health(old), _health(new)
    # This law does not apply to a run without --against, which says nothing of the trainer.
    if new is None or new.outcome == "not-selected" or (new.id, new.outcome) == ("launch.unchanged", "not-applicable"):
        return None if before is None else "not compared"
    if new.outcome == "error":
        return "still broken" if old and old.outcome == "error" else "broke"
    if after is None:
        return None if before is None else "stopped claiming"
    if before is None:
        if old and old.outcome == "error" and after != _BROKEN:
            return "mended"
        is_new_claim = old is not None and old.outcome != "not-selected"
        return "broke" if after == _BROKEN else "now claims" if is_new_claim else None
    if after == before:
        if old and old.broken_modes and set(new.broken_modes) - set(old.broken_modes):
            return "broke"
        return "still broken" if after == _BROKEN else None
    return "broke" if after > before else "mended"


def _declarations(old: Report, new: Report) -> Iterator[Change]:
    for contract in (contract for contract in old.policies if contract in new.policies):
        now = {policy.get("mode"): policy for policy in new.policies[contract]}
        for policy in old.policies[contract]:
            mode = policy.get("mode")
            if mode not in now:
                yield Change("stopped claiming", f"the mode {mode} of {contract}")
                continue
            for name, value in now[mode].items():
                if policy.get(name, value) != value:
                    yield Change("declares", f"{contract}.{name} = {value} (was {policy[name]}) in mode {mode}")


def _launches(old: Report, new: Report) -> Iterator[Change]:
    """A launch's broken laws are told with the laws."""
    judged = {(own.name, own.device) for own in old.launches if own.outcome in ("passed", "failed")}
    for own in new.launches:
        if own.outcome in ("not-covered", "not-selected") and (own.name, own.device) in judged:
            yield Change("stopped claiming", f"the launch {own.name}: {own.reason}")


def changes(old: Report, new: Report) -> list[Change]:
    """Regressions first."""
    before, after = ({(check.id, check.device): check for check in report.checks} for report in (old, new))
    found = [*_declarations(old, new), *_launches(old, new)]
    for key, either in (before | after).items():
        was, now = before.get(key), after.get(key)
        if kind := _kind(was, now):
            outcomes = " to ".join(check.outcome if check else "absent" for check in (was, now))
            detail = f": {now.message}" if now and now.message and kind != "mended" else ""
            found.append(Change(kind, f"{either.name} ({outcomes}){detail}"))
    return sorted(found, key=lambda change: get_args(Kind).index(change.kind))


def failures_left_open(old: Report, new: Report) -> list[str]:
    """What `old` failed, unless `new` fails it too, or judges it after a change to the same trainer."""
    is_same_trainer = (old.trainer.name, old.trainer.source) == (new.trainer.name, new.trainer.source)
    has_changed = (old.trainer.code_hash, old.adapter.hash) != (new.trainer.code_hash, new.adapter.hash) or any(
        new.policies.get(contract, own) != own for contract, own in old.policies.items()
    )
    answers = {"failed", "known-failure", *(("passed", "warned", "not-applicable") if has_changed else ())}
    answered = {check.name for check in new.checks if check.outcome in answers}
    answered |= {own.name for own in new.launches if own.outcome in ("passed", "failed")}
    failed = [own.name for own in old.checks if own.outcome == "failed" and own.failure]
    failed += [own.name for own in old.launches if own.outcome == "failed" and old.verdict == "non-conformant"]
    return [name for name in failed if not (is_same_trainer and name in answered)]
