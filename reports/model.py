"""The model of `report.json`, from which the terminal's output, the HTML and JUnit are all rendered.

A `Report` holds one `Check` for each law and device. A failed check holds a `Witness`, which is the smallest case that
broke the law. Stored reports must keep opening, so fields are only ever added, and with defaults.
"""

from typing import Annotated, Any, Literal

from pydantic import Field, FiniteFloat

from trainconform.reports import law_ids
from trainconform.reports.base import Plain, Record, Verbatim
from trainconform.reports.figures import Figure, LaunchPath, TokenWeights
from trainconform.reports.since import Since

Verdict = Literal["conformant", "partial", "non-conformant", "error"]
Outcome = Literal[
    "passed",
    "failed",
    "warned",
    "known-failure",
    "not-applicable",
    "not-covered",
    "not-claimed",
    "not-selected",
    "error",
]
Device = Literal["cpu", "cuda"]
Effort = Literal["quick", "standard", "thorough"]
Scalar = bool | int | float | Plain

EXIT_STATUS: dict[Verdict, int] = {"conformant": 0, "partial": 0, "non-conformant": 1, "error": 3}


class Place(Record):
    """A line of the trainer's code. `file` is relative to its checkout."""

    file: Plain
    line: int
    function: Plain = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Witness(Record):
    """A case, and what was seen on it."""

    summary: Plain
    case: Plain = ""
    mode: Plain = "default"
    expected: Plain = ""
    got: Plain = ""
    blame: Plain = ""
    declared: Plain = ""
    """The policies of the contract under which the case was judged."""
    would_hold: Plain = ""
    """Another declaration, under which every case that was tried again holds."""
    where: Place | None = None
    changed: list[Plain] = Field(default_factory=list)
    """Under --against: the changed lines that ran, by file, and the changed files whose lines cannot be followed."""
    only_warns: bool = False
    narrower: Plain = ""
    """The id of a law about a special case, if this smallest case is of that kind and breaks it too."""
    figures: list[Figure] = Field(default_factory=list)


class Check(Record):
    id: Annotated[str, Field(pattern=r"^[a-z0-9-]+\.[a-z0-9-]+$")]
    level: Literal["must", "should"]
    device: Device
    outcome: Outcome
    cases: int = 0
    """How many cases the law had something to judge in."""
    message: Plain = ""
    case_file: Annotated[str, Field(pattern=r"^cases/[a-z0-9.-]+\.json$")] | None = None
    stage: Plain = ""
    statement: Plain = ""
    cost: Plain = ""
    cause: Plain = ""
    presupposes: list[Plain] = Field(default_factory=list)
    """Laws whose breach would break this one too."""
    failure: Witness | None = None
    broken_modes: list[Plain] = Field(default_factory=list)
    also: list[Plain] = Field(default_factory=list)
    """Other ways in which the law broke."""
    remark: Witness | None = None
    """The most notable case on which the law held, such as that with the largest error."""
    needs_a_launch: bool = False
    """Whether it held only without the user's formulas, so that a launch must show that the trainer follows them."""
    known_reason: Plain | None = None
    excuse: Literal["inherited", "accepted"] | None = None
    """Under --against, why it is a `known-failure`: the other commit has it too, or a trailer accepts it."""
    pins: dict[Verbatim, list[Verbatim]] = Field(default_factory=dict)
    """The pins of each mode. A pin identifies one way in which the law broke, so that it can be excused."""
    replay: Plain | None = None

    @property
    def contract(self) -> str:
        return self.id.partition(".")[0]

    @property
    def name(self) -> str:
        return f"{self.id} on cuda" if self.device == "cuda" else self.id


class Coverage(Record):
    """The cases that one probe tried in one mode."""

    probe: Plain
    mode: Plain
    device: Device = "cpu"
    bound: Plain = ""
    """The limits of the exhaustive cases. Every case within them was tried, if `complete`."""
    complete: bool = False
    """False where the probe stopped early because all of its laws had failed."""
    crossed: Plain = ""
    """Features of which every pair that the policies allow was tried."""
    worked: int = 0
    exhaustive: int = 0
    searched: int = 0
    digest: Plain = ""
    """Equal digests mean equal cases."""

    @property
    def contract(self) -> str:
        return self.probe.partition("/")[0]


class ScenarioResult(Record):
    name: Plain
    contract: Plain
    mode: Plain = "default"
    would: Literal["run", "be refused", "crash", "not fit", "take too long"]
    dropped: FiniteFloat = 0.0
    """The share of the samples that would be dropped."""
    message: Plain = ""
    warning: bool = False


class LaunchResult(Record):
    name: Plain
    """FILE [ARG ...]"""
    mode: Plain
    """The short name that stands for the launch in a known failure."""
    device: Device = "cpu"
    outcome: Literal["passed", "failed", "error", "not-covered", "not-selected"]
    """A script that the trainer ships, and that was not among those to judge, is `not-selected`."""
    reason: Plain = ""
    overridden: dict[Plain, Plain] = Field(default_factory=dict)
    """Every option that the suite changed, with the launch's value and the suite's."""
    unjudged: dict[Plain, Plain] = Field(default_factory=dict)
    """Every option that may bear on the gradient and was not judged, with the reason."""
    held: list[Plain] = Field(default_factory=list)
    """The laws that judged it, and held."""
    not_covered: list[Plain] = Field(default_factory=list)
    """The laws that were selected, and could not judge it."""
    same_as: Plain | None = None
    """The launch whose run it shares, since they differ only in what was overridden."""
    part: Plain | None = None
    """The part of the job that ran, if not all of it did. Only reports of earlier releases have one."""
    path: LaunchPath | None = None
    objective: Plain | None = None
    """A sentence on what the job was seen to train."""
    tokens: TokenWeights | None = None
    notes: list[Plain] = Field(default_factory=list)
    """Each says what stood in for a data set or a checkpoint that could not be had."""

    @property
    def has_a_right_gradient(self) -> bool:
        """Whether the gradient was compared with the oracle's, and agreed."""
        return law_ids.GRADIENT in self.held

    @property
    def has_an_unjudged_gradient(self) -> bool:
        """Whether the launch was judged, and its gradient neither held nor failed."""
        if self.outcome == "failed":
            return law_ids.GRADIENT in self.not_covered
        return self.outcome == "passed" and not self.has_a_right_gradient


class MovedSeam(Record):
    """A part of the trainer that is no longer where the adapter calls it."""

    contract: Plain
    method: Plain
    message: Plain
    """The error message of the checks that it stopped."""
    remedy: list[Plain] = Field(default_factory=list)


class Displaced(Record):
    """A failing report that stood in the same folder, and that this one does not answer."""

    folder: Plain
    """The folder to which that report was moved."""
    failures: list[Plain]


class Trainer(Record):
    name: Plain
    source: Plain | None = None
    version: Plain | None = None
    commit: Plain | None = None
    dirty: bool | None = None
    code_hash: Plain | None = None
    """A hash of the trainer's Python files, so that two checkouts with local changes can be told apart."""
    is_reference: bool = False


class AdapterIdentity(Record):
    name: Plain
    hash: Plain | None = None


class Report(Record):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    verdict: Verdict
    trainer: Trainer
    adapter: AdapterIdentity
    created: Plain
    seconds: FiniteFloat = 0.0
    seed: int = 0
    other_seeds: list[int] = Field(default_factory=list)
    """The seeds of the other reports that were merged into this one."""
    effort: Effort = "standard"
    strict: bool = False
    stage: Plain | None = None
    """The CI stage, if the run was one. Whether a changed line never ran is then left to the merge."""
    interrupted: bool = False
    """Whether the run was stopped before its end, as by Ctrl-C."""
    settings_file: Plain | None = None
    checks: Annotated[list[Check], Field(min_length=1)]
    launches: list[LaunchResult] = Field(default_factory=list)
    scenarios: list[ScenarioResult] = Field(default_factory=list)
    moved: list[MovedSeam] = Field(default_factory=list)
    forced_off: list[Plain] = Field(default_factory=list)
    """The trainer's options that the adapter switches off outside launches."""
    since: Since | None = None
    displaced: Displaced | None = None
    policies: dict[Plain, list[dict[Plain, Scalar]]] = Field(default_factory=dict)
    coverage: list[Coverage] = Field(default_factory=list)
    libraries: dict[Plain, Plain] = Field(default_factory=dict)
    stand_ins: list[Plain] = Field(default_factory=list)
    shims: list[Plain] = Field(default_factory=list)
    functions: dict[Plain, list[Place]] = Field(default_factory=dict)
    """The trainer's functions that ran on each contract's first cases."""

    @property
    def is_green(self) -> bool:
        return EXIT_STATUS[self.verdict] == 0

    @property
    def selected_launches(self) -> list[LaunchResult]:
        return [launch for launch in self.launches if launch.outcome != "not-selected"]


class SavedCase(Record):
    """A file in `cases/`: one case, and what is needed to run it again."""

    schema_version: Literal[1] = Field(default=1, alias="schema")
    law: Plain
    probe: Plain
    mode: Plain = "default"
    device: Device = "cpu"
    case: dict[str, Any]
    adapter: str
    source: str | None = None
    base: str = "."
    """Where the adapter's module is looked for."""
    policies: dict[str, Scalar] = Field(default_factory=dict)
    """Policies set from outside the adapter."""
    stand_ins: list[str] = Field(default_factory=list)
    strict: bool = False
    job: dict[str, Any] = Field(default_factory=dict)
    """The `[job]` table of the settings."""
    objective: str | None = None
    """The file of the user's own formulas and laws."""
    against: str | None = None
    """The commit with which the job was compared."""
    guard_is_excused: bool = False
    """Whether the case shows a missing guard that none of the run's launches could meet, so that it only warns."""
