"""What a verdict covers, and what it does not."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from trainconform.reports import wording
from trainconform.reports.model import Check, Report

# In the order in which data meets them.
_PATH = (
    *("prompts", "advantages", "flatten", "sigmas", "split", "packing", "schedule"),
    *("conditioning", "guidance", "sde", "gradient", "tokens", "objective", "ranks", "launch"),
)
# Each is also listed by itself, with its reason.
_MOST_LAUNCHES = 6
_SWITCHED_OFF = " → off"


class Step(NamedTuple):
    contract: str
    state: Literal["held", "broken", "not covered"]
    note: str


def _by_contract(report: Report) -> dict[str, list[Check]]:
    contracts: dict[str, list[Check]] = {name: [] for name in _PATH}
    for check in report.checks:
        contracts.setdefault(check.contract, []).append(check)
    return {name: checks for name, checks in contracts.items() if checks}


def _step(contract: str, checks: list[Check], report: Report) -> Step:
    outcomes = {check.outcome for check in checks}
    if outcomes & {"failed", "known-failure"}:
        return Step(contract, "broken", "" if "failed" in outcomes else "known")
    if any(seam.contract == contract for seam in report.moved):
        return Step(contract, "not covered", "seam moved")
    if "error" in outcomes:
        return Step(contract, "not covered", "no answer")
    if not outcomes & {"passed", "warned"}:
        return Step(contract, "not covered", checks[0].outcome.replace("not-covered", "").replace("-", " "))
    lacks_a_launch = contract == "launch" and any(
        launch.outcome == "not-covered" or launch.not_covered for launch in report.launches
    )
    if lacks_a_launch or outcomes & {"not-selected", "not-covered"}:
        return Step(contract, "held", "in part")
    return Step(contract, "held", "with warnings" if "warned" in outcomes else "")


def data_path(report: Report) -> list[Step]:
    return [_step(contract, checks, report) for contract, checks in _by_contract(report).items()]


def _laws(report: Report, outcome: str) -> Iterator[str]:
    """A contract stands for its laws where all of them have the outcome."""
    for contract, checks in _by_contract(report).items():
        own = [wording.name(check) for check in checks if check.outcome == outcome]
        yield from [contract] if len(own) == len(checks) else own


def not_covered(report: Report) -> list[str]:
    """The launches and laws that were selected and could not be judged in full. `--strict` fails on each."""
    launches = [launch.name for launch in report.launches if launch.outcome == "not-covered" or launch.not_covered]
    return list(dict.fromkeys([*launches, *_laws(report, "not-covered")]))


def _first_few(names: Iterable[str]) -> Iterator[str]:
    names = list(dict.fromkeys(names))
    yield from names[:_MOST_LAUNCHES]
    if names[_MOST_LAUNCHES:]:
        yield f"and {len(names) - _MOST_LAUNCHES} more"


def _launches(report: Report) -> Iterator[str]:
    yield from _first_few(launch.name for launch in report.launches if launch.outcome in ("not-covered", "error"))
    if not wording.selected_launches(report):
        yield "none was judged, so no law ran with your job's options"


def _changes(report: Report) -> Iterator[str]:
    if report.since and report.since.untried:
        later = "; other stages may run them" if report.stage else ""
        yield f"{report.since.untried:,} in the trainer's package never ran{later}"


def gaps(report: Report) -> dict[str, str]:
    """What the verdict does not cover, by kind."""
    overrides = [own for launch in report.launches for own in launch.overridden.items()]
    kinds: dict[str, Iterable[str]] = {
        "fails --strict": _first_few(not_covered(report) if report.strict else ()),
        "launches": _launches(report),
        "other scripts": _first_few(launch.name for launch in report.launches if launch.outcome == "not-selected"),
        "run only": (own.part for own in report.launches if own.part),
        "changed lines": _changes(report),
        "unjudged options": (option for launch in report.launches for option in launch.unjudged),
        "off in launches": (option for option, change in overrides if change.endswith(_SWITCHED_OFF)),
        "off in other laws": report.forced_off,
        "known failures": _laws(report, "known-failure"),
        "not driven": _laws(report, "not-covered"),
        "not selected": _laws(report, "not-selected"),
        "not claimed": _laws(report, "not-claimed"),
        "scenarios": (own.name for own in report.scenarios if own.would == "take too long"),
        "devices": [] if "cuda" in wording.devices(report) else ["cuda"],
    }
    listed = {kind: ", ".join(dict.fromkeys(names)) for kind, names in kinds.items()}
    return {kind: names for kind, names in listed.items() if names}
