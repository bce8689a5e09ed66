"""Works out what a verdict covers and what it does not, so that a green report claims no more than was checked."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from trainconform.reports import wording
from trainconform.reports.model import Check, Report

# The contracts are listed in the order in which data passes through them.
_PATH = (
    *("prompts", "advantages", "flatten", "sigmas", "split", "packing", "schedule"),
    *("conditioning", "guidance", "sde", "gradient", "tokens", "objective", "ranks", "launch"),
)
_OF_DIFFUSION = {"flatten", "sigmas", "split", "schedule", "conditioning", "guidance", "sde", "gradient", "ranks"}
_OF_LANGUAGE_MODELS = {"packing", "tokens", "objective"}
_SWITCHED_OFF = " → off"


class ContractState(NamedTuple):
    """One contract in the report's picture of the data path."""

    contract: str
    state: Literal["held", "broken", "not covered"]
    note: str


def _by_contract(report: Report) -> dict[str, list[Check]]:
    contracts: dict[str, list[Check]] = {name: [] for name in _PATH}
    for check in report.checks:
        contracts.setdefault(check.contract, []).append(check)
    return {name: checks for name, checks in contracts.items() if checks}


def _state_of(contract: str, checks: list[Check], report: Report) -> ContractState:
    outcomes = {check.outcome for check in checks}
    if outcomes & {"failed", "known-failure"}:
        return ContractState(contract, "broken", "" if "failed" in outcomes else "known")
    if any(seam.contract == contract for seam in report.moved):
        return ContractState(contract, "not covered", "seam moved")
    if "error" in outcomes:
        return ContractState(contract, "not covered", "no answer")
    if not outcomes & {"passed", "warned"}:
        outcome = checks[0].outcome
        return ContractState(contract, "not covered", "" if outcome == "not-covered" else outcome.replace("-", " "))
    lacks_a_launch = contract == "launch" and any(
        launch.outcome == "not-covered" or launch.not_covered for launch in report.launches
    )
    if lacks_a_launch or outcomes & {"not-selected", "not-covered"}:
        return ContractState(contract, "held", "in part")
    return ContractState(contract, "held", "with warnings" if "warned" in outcomes else "")


def claimed_contracts(report: Report) -> dict[str, list[Check]]:
    """Returns the checks of each contract that the adapter claims, in the order of the data path."""
    contracts = _by_contract(report).items()
    return {name: checks for name, checks in contracts if any(check.outcome != "not-claimed" for check in checks)}


def data_path(report: Report) -> list[ContractState]:
    """Returns the state of each claimed contract, in the order in which training data passes through them."""
    return [_state_of(contract, checks, report) for contract, checks in claimed_contracts(report).items()]


def _laws(report: Report, outcome: str) -> Iterator[str]:
    """Yields the laws with this outcome. A contract's name stands for its laws if all of them have it."""
    for contract, checks in _by_contract(report).items():
        names = [check.name for check in checks if check.outcome == outcome]
        yield from [contract] if len(names) == len(checks) else names


def not_covered(report: Report) -> list[str]:
    """Returns the launches and laws that were selected and could not be judged in full. `--strict` fails on each."""
    launches = [launch.name for launch in report.launches if launch.outcome == "not-covered" or launch.not_covered]
    return list(dict.fromkeys([*launches, *_laws(report, "not-covered")]))


def _unclaimed_contracts(report: Report) -> list[str]:
    """Returns the contracts that a trainer of this kind could claim and does not.

    If a launch ran there are none to report, since it went through all the code that the job uses. A stage that leaves
    the launches to another stage cannot know that, so it leaves the list to the merged report.
    """
    if any(launch.outcome != "not-covered" for launch in report.selected_launches):
        return []
    claimed = set(claimed_contracts(report))
    if claimed == {"launch"} or (report.stage and "launch" in _laws(report, "not-selected")):
        return []
    of_other_kinds = [kind for kind in (_OF_DIFFUSION, _OF_LANGUAGE_MODELS) if not claimed & kind]
    return [name for name in _laws(report, "not-claimed") if not any(name in kind for kind in of_other_kinds)]


def _launches(report: Report) -> Iterator[str]:
    yield from (launch.name for launch in report.launches if launch.outcome == "not-covered")
    if not report.selected_launches:
        yield "none was judged, so no law ran with your job's options"


def _changes(report: Report) -> Iterator[str]:
    if report.since and report.since.untried:
        later = "; other stages may run them" if report.stage else ""
        yield f"{report.since.untried:,} in the trainer's package never ran{later}"


def gaps(report: Report) -> dict[str, list[str]]:
    """Returns what the verdict does not cover. Each key is the heading under which a report lists those names."""
    overrides = [override for launch in report.launches for override in launch.overridden.items()]
    other_scripts = [launch.name for launch in report.launches if launch.outcome == "not-selected"]
    kinds: dict[str, Iterable[str]] = {
        "fails --strict": not_covered(report) if report.strict else (),
        "launches": _launches(report),
        # Only the first few names may be shown, so scripts go before the long commands from the trainer's documents.
        "other scripts": sorted(other_scripts, key=lambda name: " " in name),
        "judged in part": (launch.name for launch in report.launches if launch.not_covered),
        "run only": (launch.part for launch in report.launches if launch.part),
        "changed lines": _changes(report),
        "not judged": (subject for launch in report.launches for subject in launch.unjudged),
        "off in launches": (option for option, change in overrides if change.endswith(_SWITCHED_OFF)),
        "off in other laws": report.forced_off,
        "not driven": _laws(report, "not-covered"),
        "not selected": _laws(report, "not-selected"),
        "not claimed": _unclaimed_contracts(report),
        "scenarios": (scenario.name for scenario in report.scenarios if scenario.would == "take too long"),
        "devices": [] if "cuda" in wording.devices(report) else ["cuda"],
    }
    listed = {kind: list(dict.fromkeys(names)) for kind, names in kinds.items()}
    return {kind: names for kind, names in listed.items() if names}


def reasons_for(report: Report, kind: str) -> list[tuple[str, str]]:
    """Returns each name among the gaps of this kind with the reason, if that kind has reasons."""
    if kind == "not judged":
        return list(dict.fromkeys(entry for launch in report.launches for entry in launch.unjudged.items()))
    if kind == "judged in part":
        return [
            (launch.name, f"not by {', '.join(launch.not_covered)}") for launch in report.launches if launch.not_covered
        ]
    outcome = {"launches": "not-covered", "other scripts": "not-selected"}.get(kind)
    return [(launch.name, launch.reason) for launch in report.launches if launch.outcome == outcome]
