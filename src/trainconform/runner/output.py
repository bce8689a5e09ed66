"""The report folder."""

import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from trainconform.conformance import all_laws
from trainconform.contract.errors import UsageError
from trainconform.reports.html import render_html
from trainconform.reports.junit import render_junit
from trainconform.reports.model import Report, SavedCase
from trainconform.runner.files import write_text

_STALE = ".stale"


def _own_files(folder: Path) -> Iterator[Path]:
    """Only names that a run writes. Anything else in the folder is the user's."""
    yield from (folder / name for name in ("report.json", "report.html", "junit.xml"))
    yield from (folder / "cases" / f"{law}{device}.json" for law in all_laws() for device in ("", ".cuda"))


def _unwritable(folder: Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write the report to {folder}: {error.strerror}")


def set_aside(folder: Path) -> None:
    """Rename an earlier report, so that it cannot pass for this run's even if this one never writes."""
    try:
        for file in _own_files(folder):
            if file.is_file():
                file.replace(file.with_name(file.name + _STALE))
    except OSError as error:
        raise _unwritable(folder, error) from None


def prepare(folder: Path) -> None:
    try:
        is_new = not folder.exists()
        (folder / "cases").mkdir(parents=True, exist_ok=True)
        if is_new:
            # A report written inside a checkout must not make that checkout dirty.
            write_text(folder / ".gitignore", "*\n")
    except OSError as error:
        raise _unwritable(folder, error) from None
    if not os.access(folder, os.W_OK):
        raise UsageError(f"cannot write the report to {folder}: permission denied")


def write(folder: Path, report: Report, cases: Mapping[str, SavedCase]) -> None:
    """`report.json` comes last: where it stands, the rest is whole."""
    for check in report.checks:
        if check.case_file:
            path = str(folder / check.case_file)
            check.replay = shlex.join(["trainconform", "replay", f"./{path}" if path.startswith("-") else path])
    files = {name: case.model_dump_json(by_alias=True, indent=1) for name, case in cases.items()}
    files |= {"junit.xml": render_junit(report), "report.html": render_html(report)}
    files["report.json"] = report.model_dump_json(by_alias=True, indent=1)
    try:
        for name, text in files.items():
            write_text(folder / name, text + "\n")
        for file in _own_files(folder):
            file.with_name(file.name + _STALE).unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None
