"""Turns a missing guard into a warning where none of the user's launches can give the trainer that input.

A guard is missing if the trainer accepts an input that it should refuse. That should not block a merge if it harms no
job that the user runs. If the user has neither a launch nor a scenario with real batch sizes, it stays a failure.
"""

from collections.abc import Iterable, Iterator, Sequence

from trainconform.contract.policies import CONTRACTS
from trainconform.contract.scenario import Scenario
from trainconform.fixtures.sweeps.results import Finding, Sweep
from trainconform.runner.journal import Order

_WHY_IT_WARNS = "which none of your launches is known to give it"


def missing_guards(sweeps: Iterable[Sweep]) -> Iterator[tuple[Sweep, Finding]]:
    """Yields each finding in which the trainer accepted an input that it should refuse, with its sweep."""
    for sweep in sweeps:
        findings = (finding for result in sweep.law_results for finding in result.findings)
        yield from ((sweep, finding) for finding in findings if finding.missing_guard)


def excuse(finding: Finding) -> None:
    """Turns a finding into a warning, and adds the reason to its message."""
    finding.witness.only_warns = True
    finding.witness.summary = f"{finding.witness.summary}, {_WHY_IT_WARNS}"


def excuse_missing_guards(order: Order, sweeps: Iterable[Sweep], sizes: Sequence[Scenario | None]) -> None:
    """Excuses each missing guard whose input cannot arise at any of these sizes.

    `sizes` has an entry for each launch and scenario. An entry is None if the launch's sizes are not known.
    """
    if not sizes:
        return
    for sweep, finding in missing_guards(sweeps):
        probe = order.probes()[sweep.probe]
        witness = finding.witness
        declared = next(policy for policy in sweep.policies if policy["mode"] == witness.mode)
        policy = CONTRACTS[probe.contract].model_validate(declared)
        assert probe.can_arise is not None
        if not any(probe.can_arise(finding.missing_guard, policy, launch_sizes) for launch_sizes in sizes):
            excuse(finding)


def pins_of_excused_guards(sweeps: Iterable[Sweep]) -> set[str]:
    """Returns the pins of the missing guards that only warn, which --against must not count as inherited failures."""
    excused = (finding for _, finding in missing_guards(sweeps) if finding.witness.only_warns)
    return {pin for finding in excused if finding.fingerprint for pin in finding.fingerprint.pins(finding.witness.mode)}
