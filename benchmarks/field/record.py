"""Reads record.toml, which lists real bugs and whole verdicts on public trainers, and turns each of its rows into runs
of the suite with an expected result.
"""

import sys
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, model_validator

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PART = r"([A-Za-z][\w-]*==[\w.]+|[A-Za-z][\w-]*-[0-9a-f]{7})"
# A version is releases as NAME==VERSION and at most one checkout as REPOSITORY-COMMIT, separated by spaces.
Version = Annotated[str, Field(pattern=rf"^{_PART}( {_PART})*$")]


class Row(BaseModel):
    """The keys that every row of the record has, which say how the suite is run for it."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    id: str = Field(pattern=r"^[a-z0-9.-]+$")
    adapter: str
    """A shipped name, or FILE.py:CLASS of an adapter that only the record needs, in adapters/."""
    modes: tuple[str, ...] = ()
    """The modes to judge, where the others have other faults or only cost time. Empty means all."""
    set: tuple[str, ...] = ()
    launch: str = ""
    """With the adapter `job`, this is a launch of the project in tests/trl_jobs, which imports the checkout."""
    settings: str = ""
    """Lines of trainconform.toml. Their paths are relative to that project."""
    says: str = ""
    """Words of the failure or the error, which distinguish this fault from another under the same law."""
    warns: tuple[str, ...] = ()
    """Must-laws that only warn, because nothing is harmed in silence: a crash where a refusal was due, for one."""


class Run(NamedTuple):
    """One run of the suite on one version. `side` is "faulty" or "mended" for a bug, and otherwise "whole"."""

    row: Row
    side: str
    version: str
    select: tuple[str, ...]
    broken: tuple[str, ...] = ()
    """Must-laws that fail and should-laws that warn. Every other selected law holds."""
    cannot_run: bool = False
    warns: tuple[str, ...] = ()

    @property
    def releases(self) -> list[str]:
        return [part for part in self.version.split() if "==" in part]

    @property
    def checkout(self) -> str | None:
        return next((part for part in self.version.split() if "==" not in part), None)


class Bug(Row):
    status: Literal["caught", "unfixed", "missed", "ours"]
    fault: str
    link: str = ""
    laws: tuple[str, ...] = Field(min_length=1)
    faulty: tuple[Version, ...] = ()
    mended: tuple[Version, ...] = ()
    note: str = ""

    @model_validator(mode="after")
    def _has_its_evidence(self) -> "Bug":
        if (self.status == "ours") == bool(self.link):
            raise ValueError("a public bug has a link, and a finding of our own has none")
        if (self.status == "caught") != bool(self.mended):
            raise ValueError("a bug counts as caught if it has a mended side, and only then")
        if not (self.note if self.status == "missed" else self.faulty):
            raise ValueError("a miss needs a note that says why, and any other row a faulty side")
        if not set(self.warns) <= set(self.laws):
            raise ValueError("what warns must be among the row's laws")
        return self

    def runs(self) -> list[Run]:
        broken = () if self.status == "missed" else self.laws
        return [Run(self, "faulty", version, self.laws, broken, warns=self.warns) for version in self.faulty] + [
            Run(self, "mended", version, self.laws) for version in self.mended
        ]


class Trainer(Row):
    """A whole verdict, which shows that no other law raises a false alarm."""

    version: Version
    select: tuple[str, ...] = ()
    broken: tuple[str, ...] = ()
    cannot_run: bool = False

    def runs(self) -> list[Run]:
        return [Run(self, "whole", self.version, self.select, self.broken, self.cannot_run, self.warns)]


class Fix(BaseModel):
    """A fix that was drawn from a trainer's history, whatever it is about, to estimate the share that is caught."""

    trainer: str
    commit: str = Field(pattern=r"^[0-9a-f]{7}$")
    result: Literal["none", "gpu", "missed", "mended", "caught"]
    what: str


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid")

    bug: list[Bug] = []
    trainer: list[Trainer] = []
    fix: list[Fix] = []

    @property
    def rows(self) -> list[Bug | Trainer]:
        return [*self.bug, *self.trainer]


def load() -> Record:
    record, drawn = (
        Path(__file__).with_name(name).read_text(encoding="utf-8") for name in ("record.toml", "drawn.toml")
    )
    return Record.model_validate(tomllib.loads(record) | tomllib.loads(drawn))
