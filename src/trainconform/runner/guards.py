"""Turns a missing guard into a warning where none of the user's launches can give the trainer that input.

A guard is missing if the trainer accepts an input that it should refuse. It is worth adding, but here its absence harms
no job that the user runs. Without a launch or a scenario to go by, it stays a failure.
"""

from collections.abc import Iterable, Iterator, Sequence

from trainconform.contract.policies import CONTRACTS
from trainconform.contract.scenario import Scenario
from trainconform.fixtures.sweeps.results import Finding, Sweep
from trainconform.runner.journal import Order

_WHY_IT_WARNS = "which none of your launches is known to give it"


def missing_guards(sweeps: Iterable[Sweep]) -> Iterator[tuple[Sweep, Finding]]:
    for sweep in sweeps:
        findings = (finding for result in sweep.law_results for finding in result.findings)
        yield from ((sweep, finding) for finding in findings if finding.missing_guard)


def excuse(finding: Finding) -> None:
    finding.witness.only_warns = True
    finding.witness.summary = f"{finding.witness.summary}, {_WHY_IT_WARNS}"


def excuse_missing_guards(order: Order, sweeps: Iterable[Sweep], sizes: Sequence[Scenario | None]) -> None:
    """`sizes` has an entry for each launch and scenario, which is None where its sizes are not known."""
    if not sizes:
        return
    for sweep, finding in missing_guards(sweeps):
        probe = order.probes()[sweep.probe]
        witness = finding.witness
        declared = next(policy for policy in sweep.policies if policy["mode"] == witness.mode)
        policy = CONTRACTS[probe.contract].model_validate(declared)
        assert probe.can_arise is not None
        if not any(probe.can_arise(finding.missing_guard, policy, launch) for launch in sizes):
            excuse(finding)


def pins_of_those_excused(sweeps: Iterable[Sweep]) -> set[str]:
    excused = (finding for _, finding in missing_guards(sweeps) if finding.witness.only_warns)
    return {pin for finding in excused if finding.fingerprint for pin in finding.fingerprint.pins(finding.witness.mode)}
