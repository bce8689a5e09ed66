"""Merges the reports of one trainer's CI stages into a single report with one verdict."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from trainconform.contract.errors import UsageError
from trainconform.reports.model import Check, Effort, LaunchResult, Outcome, Report
from trainconform.reports.since import ChangedFile, Since
from trainconform.runner.verdict import settle

_GRAVEST_FIRST: list[Outcome] = [
    "failed",
    "error",
    "known-failure",
    "warned",
    "passed",
    "not-covered",
    "not-applicable",
    "not-claimed",
    "not-selected",
]


def _identity(report: Report) -> dict[str, Any]:
    """Returns what must agree between reports that are merged. A value of None agrees with anything."""
    trainer = report.trainer
    identity = {"trainer": trainer.name, "version": trainer.version, "commit": trainer.commit or "none"}
    identity |= {"code hash": trainer.code_hash, "adapter hash": report.adapter.hash}
    identity["commit of --since"] = report.since.commit if report.since else None
    return identity | {f"{contract} policy": policies for contract, policies in report.policies.items()}


def _require_one_trainer(reports: Mapping[Path, Report]) -> None:
    first_seen: dict[str, tuple[Path, Any]] = {}
    for path, report in reports.items():
        for name, value in _identity(report).items():
            if value is None:
                continue
            first_path, first_value = first_seen.setdefault(name, (path, value))
            if value != first_value:
                difference = f"their {name} differs ({first_value} and {value})"
                raise UsageError(f"{first_path} and {path} cannot be merged: {difference}")


def _checks(reports: list[Report]) -> list[Check]:
    """Keeps the gravest check for each law and device. A law that ran in any stage counts as selected."""
    by_law: dict[str, list[Check]] = {}
    for check in (check for report in reports for check in report.checks):
        by_law.setdefault(check.id, []).append(check)
    merged = []
    for checks in by_law.values():
        checks.sort(key=lambda check: (_GRAVEST_FIRST.index(check.outcome), -check.cases))
        ran = [check for check in checks if check.outcome not in ("not-claimed", "not-selected")]
        by_device = {check.device: check for check in reversed(ran or checks[:1])}
        merged += [by_device[device] for device in sorted(by_device)]
    return merged


def _launches(reports: list[Report]) -> list[LaunchResult]:
    """Keeps the gravest result for each launch and device."""
    launches = [launch for report in reports for launch in report.launches]
    merged: dict[tuple[str, str, str], LaunchResult] = {}
    for launch in sorted(launches, key=lambda launch: _GRAVEST_FIRST.index(launch.outcome)):
        # Launches that differ only in a secret have one name, and modes of their own.
        merged.setdefault((launch.name, launch.mode, launch.device), launch)
    judged = {launch.name for launch in launches if launch.outcome != "not-selected"}
    in_order = (merged[key] for key in sorted(merged))
    return [launch for launch in in_order if launch.outcome != "not-selected" or launch.name not in judged]


def _since(reports: list[Report]) -> Since | None:
    """Merges the changed lines. A line has run if it ran in any stage, and never ran only if all stages say so."""
    parts = [report.since for report in reports if report.since]
    files: dict[str, ChangedFile] = {}
    for changed in (changed for part in parts for changed in part.files):
        kept = files.setdefault(changed.file, changed.model_copy(deep=True))
        if [line.text for line in kept.lines] != [line.text for line in changed.lines]:
            raise UsageError(f"the reports cannot be merged: they saw different changes to {changed.file}")
        for line, same_line in zip(kept.lines, changed.lines, strict=True):
            line.ran = max(line.ran, same_line.ran, key=[False, None, True].index)
    if not parts:
        return None
    untraced = sorted({name for part in parts for name in part.untraced} - set(files))
    return parts[0].model_copy(update={"files": [files[name] for name in sorted(files)], "untraced": untraced})


def _unique(items: list[Any]) -> list[Any]:
    return list({repr(item): item for item in items}.values())


def merge(by_path: Mapping[Path, Report]) -> Report:
    _require_one_trainer(by_path)
    reports = list(by_path.values())
    merged = max(reports, key=lambda report: report.trainer.code_hash is not None).model_copy()
    merged.checks = _checks(reports)
    merged.launches = _launches(reports)
    merged.since = _since(reports)
    merged.stage = None
    merged.displaced = None
    merged.strict = any(report.strict for report in reports)
    merged.effort = min((report.effort for report in reports), key=get_args(Effort).index)
    merged.created = max(report.created for report in reports)
    merged.seconds = min(sum(report.seconds for report in reports), 1e9)
    merged.other_seeds = sorted(
        {seed for report in reports for seed in (report.seed, *report.other_seeds)} - {merged.seed}
    )
    merged.policies = {contract: modes for report in reports for contract, modes in report.policies.items()}
    for name in ("scenarios", "coverage", "stand_ins", "shims", "moved", "forced_off"):
        setattr(merged, name, _unique([item for report in reports for item in getattr(report, name)]))
    merged.functions = {
        contract: _unique([place for report in reports for place in report.functions.get(contract, [])])
        for contract in _unique([contract for report in reports for contract in report.functions])
    }
    merged.libraries = {
        name: " and ".join(_unique([report.libraries[name] for report in reports if name in report.libraries]))
        for name in _unique([name for report in reports for name in report.libraries])
    }
    settle(merged)
    return merged
