"""Reads the files that users hand in, with a plain message for a bad one, and writes files atomically.

Settings, reports and saved cases may be hand-edited or cut off, which should give a `UsageError` and not a traceback.
Writes are atomic because the supervisor reads the journal while workers write it, and a run may be killed at any
moment.
"""

import json
import shutil
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import webencodings
from pydantic import BaseModel, ValidationError

from trainconform.contract.errors import UsageError
from trainconform.contract.limits import MAX_FILE_BYTES
from trainconform.reports.model import Report, SavedCase

Stored = TypeVar("Stored", bound=BaseModel)


def read_text(path: Path) -> str:
    """Reads UTF-8, or UTF-16 with a BOM as Windows tools write it, with any line ending."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MB")
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str) -> None:
    """Writes a file whole or not at all. A file that is replaced keeps its permissions."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def first_problem(error: ValidationError) -> str:
    """Returns pydantic's first error as "field: message"."""
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    return (f"{place}: " if place else "") + problem["msg"].removeprefix("Value error, ")


def _read(path: Path, model: type[Stored], noun: str, required_key: str) -> Stored:
    """Reads a JSON file that the suite wrote. `noun` names it in errors, and only this kind has `required_key`."""
    try:
        data = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a {noun}: it is cut off, or not JSON ({error})") from None
    schema = data.get("schema") if isinstance(data, dict) else None
    if type(schema) is int and schema > 1:
        raise UsageError(f"{path} has schema {schema}, which is newer than this trainconform; upgrade to read it")
    if type(schema) is not int or required_key not in data:
        raise UsageError(f"{path} is not a trainconform {noun}")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise UsageError(f"{path} is not a valid {noun}: {first_problem(error)}") from None


def report_file(path: Path) -> Path:
    """Returns the path of a report, which a user may also name by its folder."""
    return path / "report.json" if path.is_dir() else path


def read_report(path: Path) -> Report:
    return _read(report_file(path), Report, "report", "checks")


def read_case(path: Path) -> SavedCase:
    return _read(path, SavedCase, "case file", "case")
