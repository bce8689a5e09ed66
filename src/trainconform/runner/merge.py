"""Merges the reports of one trainer's CI stages into a single report with one verdict.

Each stage is a separate CI job that runs only some of the laws, so no stage's report can give the verdict alone.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from trainconform.contract.errors import UsageError
from trainconform.reports.model import Check, Effort, LaunchResult, Outcome, Report
from trainconform.reports.since import ChangedFile, Since
from trainconform.runner.verdict import settle

_WORST_FIRST: list[Outcome] = [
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
# When stages disagree on whether a changed line ran, the value that is later in this list wins. None means that the
# line has no code to run.
_RAN_PRECEDENCE = [False, None, True]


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


def _merge_checks(reports: list[Report]) -> list[Check]:
    """Keeps the worst check for each law and device. A law that ran in any stage counts as selected."""
    by_law: dict[str, list[Check]] = {}
    for check in (check for report in reports for check in report.checks):
        by_law.setdefault(check.id, []).append(check)
    merged = []
    for checks in by_law.values():
        checks.sort(key=lambda check: (_WORST_FIRST.index(check.outcome), -check.cases))
        checks_that_ran = [check for check in checks if check.outcome not in ("not-claimed", "not-selected")]
        # The dict is filled backwards, so it keeps each device's worst check.
        by_device = {check.device: check for check in reversed(checks_that_ran or checks[:1])}
        merged += [by_device[device] for device in sorted(by_device)]
    return merged


def _merge_launches(reports: list[Report]) -> list[LaunchResult]:
    """Keeps the worst result for each launch and device."""
    launches = [launch for report in reports for launch in report.launches]
    merged: dict[tuple[str, str, str], LaunchResult] = {}
    for launch in sorted(launches, key=lambda launch: _WORST_FIRST.index(launch.outcome)):
        # The mode is part of the key, since launches that differ only in a hidden secret have the same name.
        merged.setdefault((launch.name, launch.mode, launch.device), launch)
    selected_names = {launch.name for launch in launches if launch.outcome != "not-selected"}
    in_order = (merged[key] for key in sorted(merged))
    return [launch for launch in in_order if launch.outcome != "not-selected" or launch.name not in selected_names]


def _merge_changed_lines(reports: list[Report]) -> Since | None:
    """Merges the changed lines. A line has run if it ran in any stage, and never ran only if all stages say so."""
    stage_changes = [report.since for report in reports if report.since]
    files: dict[str, ChangedFile] = {}
    for changed_file in (changed_file for changes in stage_changes for changed_file in changes.files):
        merged_file = files.setdefault(changed_file.file, changed_file.model_copy(deep=True))
        if [line.text for line in merged_file.lines] != [line.text for line in changed_file.lines]:
            raise UsageError(f"the reports cannot be merged: they saw different changes to {changed_file.file}")
        for line, same_line in zip(merged_file.lines, changed_file.lines, strict=True):
            line.ran = max(line.ran, same_line.ran, key=_RAN_PRECEDENCE.index)
    if not stage_changes:
        return None
    untraced = sorted({name for changes in stage_changes for name in changes.untraced} - set(files))
    return stage_changes[0].model_copy(update={"files": [files[name] for name in sorted(files)], "untraced": untraced})


def _unique(items: list[Any]) -> list[Any]:
    return list({repr(item): item for item in items}.values())


def merge(by_path: Mapping[Path, Report]) -> Report:
    _require_one_trainer(by_path)
    reports = list(by_path.values())
    # The merge starts from a report whose adapter loaded, if there is one, since only that identifies the trainer.
    merged = max(reports, key=lambda report: report.trainer.code_hash is not None).model_copy()
    merged.checks = _merge_checks(reports)
    merged.launches = _merge_launches(reports)
    merged.since = _merge_changed_lines(reports)
    merged.stage = None
    merged.displaced = None
    merged.strict = any(report.strict for report in reports)
    merged.interrupted = any(report.interrupted for report in reports)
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
