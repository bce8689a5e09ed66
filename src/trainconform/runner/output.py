"""Writes the report folder: `report.json`, `report.html`, `junit.xml` and the failing cases.

An earlier report there must never be mistaken for this run's, so it is renamed first, and archived if it has failures
that this run did not check again. The user's own files are never overwritten.
"""

import fcntl
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from trainconform.conformance import all_laws
from trainconform.contract.errors import UsageError
from trainconform.reports.changes import failures_left_open
from trainconform.reports.html import render_html
from trainconform.reports.junit import render_junit
from trainconform.reports.model import Displaced, Report, SavedCase
from trainconform.runner.authorship import was_written_by_the_suite
from trainconform.runner.files import read_report, write_text

_STALE = ".stale"


def _report_files(folder: Path) -> Iterator[Path]:
    """Yields every path that a run may write. Anything else in the folder is the user's."""
    yield from (folder / name for name in ("report.json", "report.html", "junit.xml"))
    yield from (folder / "cases" / f"{law}{device}.json" for law in all_laws() for device in ("", ".cuda"))


def _unwritable(folder: Path, error: OSError) -> UsageError:
    return UsageError(f"cannot write the report to {folder}: {error.strerror}")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another run is writing to {folder}; give each run an --out of its own") from None
        except OSError:
            pass  # NFS cannot lock a folder, so the run goes on without the lock.
        yield
    finally:
        os.close(descriptor)


def _stale_path(file: Path) -> Path:
    """Returns the path that an earlier report's file has while a new run is under way."""
    return file.with_name(file.name + _STALE)


def _foreign_files(folder: Path) -> list[Path]:
    """Returns the user's files that a run would replace or remove."""
    foreign = [
        path
        for file in _report_files(folder)
        for path in (file, _stale_path(file))
        if os.path.lexists(path) and not was_written_by_the_suite(path, file.name)
    ]
    subfolders = (folder / "cases", folder / "earlier")
    return foreign + [path for path in subfolders if os.path.lexists(path) and not path.is_dir()]


def _refuse_foreign_files(folder: Path) -> None:
    if foreign := _foreign_files(folder):
        names = ", ".join(str(path.relative_to(folder)) for path in foreign)
        raise UsageError(
            f"{folder} holds {names}, which trainconform did not write and will not replace; choose another --out"
        )


def _rename_to_stale(folder: Path) -> None:
    for file in filter(Path.is_file, _report_files(folder)):
        file.replace(_stale_path(file))


def set_aside(folder: Path) -> None:
    """Renames an earlier report, so that it is not mistaken for this run's if this run never writes one.

    A folder in which the user's files are in the way is left as it is, and `claimed` will refuse it.
    """
    try:
        with _locked(folder) if folder.is_dir() else nullcontext():
            if not _foreign_files(folder):
                _rename_to_stale(folder)
    except OSError as error:
        raise _unwritable(folder, error) from None


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Creates the folder, sets any earlier report aside, and locks other runs out for the length of the block."""
    with ExitStack() as stack:
        try:
            is_new = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_locked(folder))
            _refuse_foreign_files(folder)
            (folder / "cases").mkdir(exist_ok=True)
            if is_new:
                # A report written inside a checkout must not make that checkout dirty.
                write_text(folder / ".gitignore", "*\n")
            _rename_to_stale(folder)
        except OSError as error:
            raise _unwritable(folder, error) from None
        if not os.access(folder, os.W_OK):
            raise UsageError(f"cannot write the report to {folder}: permission denied")
        yield


def _archive_unchecked_failures(folder: Path, report: Report) -> None:
    """Moves the previous report into `earlier/` if it has failures about which the new one says nothing."""
    try:
        earlier = read_report(_stale_path(folder / "report.json"))
    except UsageError:
        return
    if unchecked_failures := failures_left_open(earlier, report):
        (folder / "earlier").mkdir(exist_ok=True)
        archive = Path(tempfile.mkdtemp(prefix=re.sub(r"\D", "", earlier.created)[:14] + "-", dir=folder / "earlier"))
        archive.chmod(0o755)
        (archive / "cases").mkdir()
        for file in (file for file in _report_files(folder) if _stale_path(file).is_file()):
            _stale_path(file).replace(archive / file.relative_to(folder))
        report.displaced = Displaced(folder=str(archive), failures=unchecked_failures)


def write(folder: Path, report: Report, cases: Mapping[str, SavedCase]) -> None:
    """Writes all files of a report. `report.json` comes last, so that if it exists, the others are complete."""
    for check in report.checks:
        if check.case_file:
            path = str(folder / check.case_file)
            check.replay = shlex.join(["trainconform", "replay", f"./{path}" if path.startswith("-") else path])
    try:
        _refuse_foreign_files(folder)  # Another program may have written there while the checks ran.
        _archive_unchecked_failures(folder, report)
        files = {name: case.model_dump_json(by_alias=True, indent=1) for name, case in cases.items()}
        files |= {"junit.xml": render_junit(report), "report.html": render_html(report)}
        files["report.json"] = report.model_dump_json(by_alias=True, indent=1)
        for name, text in files.items():
            write_text(folder / name, text + "\n")
        for file in _report_files(folder):
            _stale_path(file).unlink(missing_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None
