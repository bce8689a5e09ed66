"""Finds, loads and validates a project's settings: `trainconform.toml`, or `[tool.trainconform]` in `pyproject.toml`.

Validation is strict, since a mistyped key that was ignored would silently change what is judged. A mistake is reported
with its file, line and key.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag, ValidationError, field_validator

from trainconform.conformance import all_laws
from trainconform.contract.errors import UsageError, unknown
from trainconform.contract.job import JobSettings
from trainconform.contract.policies import CONTRACTS
from trainconform.contract.scenario import Scenario, Section
from trainconform.fixtures.sweeps.outcome import KnownFailure
from trainconform.fixtures.sweeps.pins import PIN
from trainconform.reports.model import Device, Effort
from trainconform.runner.files import read_text
from trainconform.runner.known import split_known_failure_key

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
_TEXT_TAG, _TABLE_TAG = "[text]", "[table]"


class StageSettings(Section):
    select: list[str] = Field(default_factory=list)
    """The contracts or law ids to run. If it is empty, all are."""
    device: Device = "cpu"
    effort: Effort | None = None
    labels: list[Name] = Field(default_factory=list)
    seconds: int | None = Field(default=None, ge=1, le=86_400)


class Pinned(Section):
    """A known failure that excuses only the listed `findings`. Each is a pin, which identifies one way of failing."""

    reason: str
    findings: list[Annotated[str, Field(pattern=PIN)]] = Field(min_length=1)


# A known failure is either a reason or a `Pinned` table. Its shape chooses the type, so that pydantic does not report a
# mistake inside a table as "this should be a string".
_ReasonOrPinned = Annotated[
    Annotated[str, Tag(_TEXT_TAG)] | Annotated[Pinned, Tag(_TABLE_TAG)],
    Discriminator(lambda value: _TABLE_TAG if isinstance(value, dict | Pinned) else _TEXT_TAG),
]


class Settings(Section):
    """The whole settings file. docs/settings.md describes each key."""

    adapter: str | None = Field(default=None, min_length=1)
    source: str | None = None
    objective: str | None = Field(default=None, min_length=1)
    stand_ins: list[Annotated[str, Field(pattern=r"^\w+(\.\w+)*$")]] = Field(default_factory=list)
    drop_warning: float = Field(default=0.1, ge=0, le=1)
    policies: dict[str, Any] = Field(default_factory=dict)
    known_failures: dict[str, _ReasonOrPinned] = Field(default_factory=dict)
    launches: list[Annotated[str, Field(min_length=1)]] = Field(default_factory=list, max_length=256)
    scenarios: list[Scenario] = Field(default_factory=list, max_length=256)
    stages: dict[Name, StageSettings] = Field(default_factory=dict)
    job: JobSettings = Field(default_factory=JobSettings)

    @field_validator("policies", "known_failures", mode="before")
    @classmethod
    def _by_dotted_key(cls, value: Any) -> Any:
        """TOML reads `split.equal = …` as nested tables and `"split.equal" = …` as one key. Both are accepted."""
        return dict(_dotted(value)) if isinstance(value, dict) else value

    def known(self) -> dict[str, KnownFailure]:
        return {
            key: KnownFailure(entry) if isinstance(entry, str) else KnownFailure(entry.reason, entry.findings)
            for key, entry in self.known_failures.items()
        }


_SECTIONS: dict[str, type[Section]] = {
    "scenarios": Scenario,
    "stages": StageSettings,
    "known-failures": Pinned,
    "job": JobSettings,
}


def _dotted(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flattens nested tables into dotted keys. A table with the fields of `Pinned` is a value, and stays whole."""
    for key, value in table.items():
        if isinstance(value, dict) and not value.keys() & Pinned.model_fields:
            yield from _dotted(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def checked_policy(key: str, value: object) -> tuple[str, object]:
    """Validates a value for CONTRACT.POLICY or CONTRACT.MODE.POLICY, and returns the canonical key and value."""
    contract, *key_parts = key.split(".")
    if contract not in CONTRACTS:
        raise UsageError(unknown("contract", contract, CONTRACTS))
    names = [name for name in CONTRACTS[contract].model_fields if name != "mode"]
    name = key_parts.pop().replace("-", "_") if key_parts else ""
    if not names:
        raise UsageError(f"the contract {contract} has no policies")
    if name not in names or len(key_parts) > 1:
        raise UsageError(unknown(f"policy of {contract}", ".".join([*key_parts[1:], name]), names))
    try:
        checked = getattr(CONTRACTS[contract].model_validate({name: value}), name)
    except ValidationError as error:
        raise UsageError(f"{key} cannot be {value!r}: {error.errors()[0]['msg'].lower()}") from None
    return ".".join([contract, *key_parts, name]), checked


class SettingsFile:
    """A file that may hold settings. It keeps the text, so that an error can name its line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = read_text(path)

    def table(self) -> Any:
        """Returns the raw settings, or None for a pyproject.toml that has none."""
        is_pyproject = self.path.name == "pyproject.toml"
        if is_pyproject and "trainconform" not in self._text:
            return None
        try:
            data = tomllib.loads(self._text)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{self.path} is not valid TOML: {error}") from None
        tools = data.get("tool")
        nested = tools.get("trainconform") if isinstance(tools, dict) else None
        # A trainconform.toml may also hold nothing but a [tool.trainconform] table.
        return nested if is_pyproject or (nested is not None and len(data) == 1) else data

    def load(self) -> Settings:
        try:
            settings = Settings.model_validate(self.table())
        except ValidationError as error:
            # A mistyped key gives two errors, an unknown key and a missing key. The unknown key is the helpful one.
            problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
            raise self._usage_error_for(problem) from None
        except RecursionError:
            raise UsageError(f"{self.path}: its tables are nested too deeply") from None
        policies: dict[str, object] = {}
        for key, value in settings.policies.items():
            try:
                policies.update([checked_policy(key, value)])
            except UsageError as error:
                raise self.error(("policies", *key.split(".")), str(error)) from None
        settings.policies = policies
        for law, (reason, _) in settings.known().items():
            if split_known_failure_key(law)[0] not in all_laws():
                raise self.error(("known-failures", law), unknown("law", law, all_laws()))
            if not reason.strip():
                raise self.error(("known-failures", law), "a known failure needs a reason")
        names = [scenario.name for scenario in settings.scenarios]
        for position, name in enumerate(names):
            if name in names[:position]:
                raise self.error(("scenarios", position, "name"), f"two scenarios are named {name!r}")
        self._locate_files(settings.job)
        settings.objective = settings.objective and self._existing_file(settings.objective, ("objective",))
        return settings

    def _existing_file(self, name: str, key: tuple[str, ...]) -> str:
        if not os.path.isfile(file := self.path.parent / os.path.expanduser(name)):  # noqa: PTH111, PTH113
            raise self.error(key, f"there is no file {file}")
        return str(file.resolve())

    def _locate_files(self, job: JobSettings) -> None:
        """Resolves the job's paths against the settings' folder. A checkpoint that is not a folder is a hub name."""
        job.data.update({name: self._existing_file(file, ("job", "data")) for name, file in job.data.items()})
        job.family = job.family and self._existing_file(job.family, ("job", "family"))
        for name, replacement in job.checkpoint.items():
            if os.path.isdir(folder := self.path.parent / os.path.expanduser(replacement)):  # noqa: PTH111, PTH112
                job.checkpoint[name] = str(folder.resolve())

    def _usage_error_for(self, problem: Any) -> UsageError:
        """Converts one of pydantic's errors. For an unknown key, the message suggests the nearest known key."""
        place = tuple(part for part in problem["loc"] if part not in ("[key]", _TEXT_TAG, _TABLE_TAG))
        if problem["type"] == "extra_forbidden":
            section = Settings if len(place) == 1 else _SECTIONS[str(place[0])]
            keys = [name.replace("_", "-") for name in section.model_fields]
            return self.error(place, unknown("key", str(place[-1]), keys))
        return self.error(place, problem["msg"].removeprefix("Value error, "))

    def error(self, place: tuple[str | int, ...], message: str) -> UsageError:
        dotted = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in place).lstrip(".")
        return UsageError(f"{self.path}:{self._line_of(place)}: {dotted or 'settings'}: {message}")

    def _line_of(self, place: tuple[str | int, ...]) -> int:
        """Guesses a key's line. tomllib keeps no positions, so each part is searched for after the one before."""
        text = re.sub(r"(?m)^\s*#.*", lambda comment: "\n" * comment[0].count("\n"), self._text)
        position = 0
        word = ""
        if "tool.trainconform" in text:
            place = ("trainconform", *place)
        for part in place:
            # An index stands for that occurrence of the previous word, as with repeated [[scenarios]] headings.
            occurrence = 0
            if isinstance(part, int):
                occurrence = part
            else:
                word = part
            if word not in text:
                word = word.replace("-", "_")
            matches = list(re.finditer(rf"(?<![\w-]){re.escape(word)}(?![\w-])", text[position:]))
            if occurrence < len(matches):
                position += matches[occurrence].start()
        return text.count("\n", 0, position) + 1


def settings_in(folder: Path) -> SettingsFile | None:
    files = [
        SettingsFile(path) for name in ("trainconform.toml", "pyproject.toml") if (path := folder / name).is_file()
    ]
    with_settings = [file for file in files if file.table() is not None]
    if len(with_settings) > 1:
        raise UsageError(f"both {with_settings[0].path} and {with_settings[1].path} hold settings; keep them in one")
    return with_settings[0] if with_settings else None


def settings_above(start: Path) -> SettingsFile | None:
    """Returns the settings in this folder, or in the nearest folder above it within its repository."""
    folders = [start, *start.parents]
    repository_depth = next((index for index, folder in enumerate(folders) if (folder / ".git").exists()), 0)
    return next(filter(None, map(settings_in, folders[: repository_depth + 1])), None)


def find_settings(source: Path | None) -> SettingsFile | None:
    """Returns the settings in --source or else in the current folder. Without --source, it also looks upwards."""
    if source is None:
        return settings_above(Path.cwd())
    return settings_in(source) or settings_in(Path.cwd())
