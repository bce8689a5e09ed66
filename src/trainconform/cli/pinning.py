"""`trainconform init --pin` runs all checks, and writes today's failures into the settings as known.

This lets a project guard its pull requests before it has mended its old faults. Each failure gets its pins, which
identify how it fails, so that any other failure of the same law still blocks a merge.
"""

from collections.abc import Iterator
from typing import Any

import tomlkit

from trainconform.conformance import all_laws
from trainconform.fixtures.sweeps.outcome import KnownFailure
from trainconform.fixtures.sweeps.probe import Options
from trainconform.reports.model import EXIT_STATUS, Check, Report
from trainconform.reports.problems import obstacles
from trainconform.reports.terminal import Terminal
from trainconform.runner.certify import Certification
from trainconform.runner.files import read_text, write_text
from trainconform.runner.journal import Order
from trainconform.runner.known import by_mode, modes_not_judged, split_known_failure_key
from trainconform.runner.settings import SettingsFile
from trainconform.runner.supervisor import default_workers
from trainconform.runner.target import choose_target, located


def _run_all_checks(file: SettingsFile, terminal: Terminal) -> Report:
    settings = file.load()
    folder = file.path.parent
    target = choose_target(None, None, settings, folder)
    options = Options(
        workers=default_workers(),
        overrides=settings.policies,
        stand_ins=settings.stand_ins,
        scenarios=settings.scenarios,
        launches=[located(launch, folder) for launch in settings.launches],
        surveyed=list(all_laws()),
        job=settings.job,
        objective=settings.objective,
    )
    order = Order(target=target, laws=list(all_laws()), options=options)
    with terminal.progress() as on_progress:
        certification = Certification(order, on_progress=on_progress)
        report = certification.run()
    if certification.interrupted:
        raise KeyboardInterrupt
    return report


def _entries(check: Check, listed: dict[str, KnownFailure]) -> Iterator[tuple[str, KnownFailure]]:
    """Yields a check's known failures by their key in the settings. A reason that the user wrote is kept."""
    contract, _, law = check.id.partition(".")
    known = by_mode(check.id, listed)
    if check.outcome == "failed" or known:
        default_reason = next((failure.reason for failure in known.values()), check.message)
        for mode, pins in check.pins.items():
            key = check.id if mode == "default" else f"{contract}.{mode}.{law}"
            yield key, KnownFailure(known[mode].reason if mode in known else default_reason, pins)


def _was_not_judged(key: str, report: Report) -> bool:
    """Returns whether an entry's law or launch gave no answer, so that nothing shows that it is mended."""
    law, mode = split_known_failure_key(key)
    if any(check.id == law and check.outcome in ("error", "not-covered") for check in report.checks):
        return True
    return law.startswith("launch.") and mode in modes_not_judged(law, report.launches)


def _rewrite(file: SettingsFile, entries: dict[str, KnownFailure]) -> None:
    """Replaces the table of known failures, and keeps the rest of the file with its comments."""
    document = tomlkit.parse(read_text(file.path))
    section: Any = document.get("tool", {}).get("trainconform", document)
    table = tomlkit.table()
    for key, (reason, pins) in entries.items():
        pinned = tomlkit.inline_table()
        findings = tomlkit.array()
        findings.extend(pins or ())
        pinned.update(reason=reason, findings=findings.multiline(len(findings) > 1))
        table[key] = reason if pins is None else pinned
    section["known_failures" if "known_failures" in section else "known-failures"] = table
    write_text(file.path.resolve(), tomlkit.dumps(document))


def pin(file: SettingsFile) -> int:
    """Brings the file's known failures up to date with a full run, and returns the exit status."""
    terminal = Terminal()
    listed = file.load().known()
    report = _run_all_checks(file, terminal)
    entries = {key: failure for key, failure in listed.items() if _was_not_judged(key, report)}
    entries |= {key: failure for check in report.checks for key, failure in _entries(check, listed)}
    if entries != listed:
        _rewrite(file, entries)
    for check in report.checks:
        if check.pins and by_mode(check.id, entries):
            terminal.say(f"Pinned {check.id}: {check.message}")
    for key in sorted(listed.keys() - entries.keys()):
        if not by_mode(split_known_failure_key(key)[0], entries):
            terminal.say(f"Removed {key}, which no longer fails ({listed[key].reason})")
    errors = [obstacle for obstacle in obstacles(report) if obstacle.outcome == "error"]
    for error in errors:
        terminal.say(f"{error.subject} gave no answer, which cannot be pinned: {error.message}")
    terminal.say(f"Known failures in {file.path}: {len(entries)}. `trainconform run --verbose` tells each in full.")
    return EXIT_STATUS["error"] if errors else 0
