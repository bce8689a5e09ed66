"""One run, from an order to a report."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timezone

from trainconform.conformance import all_laws
from trainconform.contract.errors import UsageError
from trainconform.contract.laws import Law
from trainconform.contract.policies import CONTRACTS
from trainconform.fixtures.engine.examination import device_of
from trainconform.fixtures.engine.results import Finding, Sweep, blank_check, conclude
from trainconform.reports.base import plain
from trainconform.reports.model import Check, Report, SavedCase, ScenarioResult
from trainconform.runner import identity, verdict
from trainconform.runner.journal import Journal, Loaded, Order
from trainconform.runner.stages import home_stage
from trainconform.runner.supervisor import Supervisor, new_journal


@dataclass
class Certification:
    order: Order
    workers: int = 1
    strict: bool = False
    known_failures: Mapping[str, str] = field(default_factory=dict)
    drop_warning: float = 1.0
    on_contract: Callable[[list[Check]], None] = lambda checks: None
    """Told each contract's selected checks as soon as they have ended."""
    on_progress: Callable[[int, int], None] = lambda done, total: None

    interrupted: bool = field(default=False, init=False)
    cases: dict[str, SavedCase] = field(default_factory=dict, init=False)
    """The failing cases, by their file name relative to the report."""
    _told: set[str] = field(default_factory=set, init=False)

    def run(self) -> Report:
        started = time.monotonic()
        with new_journal(self.order) as journal:
            supervisor = Supervisor(self.order, journal, self.workers)
            try:
                supervisor.run(lambda: self._tell(journal, supervisor))
            except KeyboardInterrupt:
                self.interrupted = True
                supervisor.give_up("the run was interrupted")
            loaded = journal.loaded()
            assert loaded is not None
            sweeps = self._finished(journal, supervisor)
        if not (sweeps or loaded.error):
            raise UsageError(f"the selection is empty: {loaded.name} claims only {', '.join(loaded.contracts)}")
        report = self._report(loaded, sweeps)
        report.seconds = round(time.monotonic() - started, 2)
        return report

    def _finished(self, journal: Journal, supervisor: Supervisor) -> dict[str, Sweep]:
        sweeps = (journal.sweep(probe.name) for probe in supervisor.owed())
        return {sweep.probe: sweep for sweep in sweeps if sweep and sweep.finished}

    def _tell(self, journal: Journal, supervisor: Supervisor) -> None:
        if (loaded := journal.loaded()) is None:
            return
        owed, sweeps = supervisor.owed(), self._finished(journal, supervisor)
        self.on_progress(len(sweeps), len(owed))
        busy = {probe.contract for probe in owed if probe.name not in sweeps}
        for contract in dict.fromkeys(probe.contract for probe in owed):
            if contract not in busy | self._told:
                self._told.add(contract)
                laws = [all_laws()[law] for law in self.order.laws if law.startswith(f"{contract}.")]
                self.on_contract([self._check(law, loaded, sweeps) for law in laws])

    def _check(self, law: Law, loaded: Loaded, sweeps: Mapping[str, Sweep]) -> Check:
        device, selected = device_of(law, self.order.device), law.id in self.order.laws
        check = blank_check(law, device)
        listed = {verdict.known_key(key): reason for key, reason in self.known_failures.items()}
        known = {mode: reason for (law_id, mode), reason in listed.items() if law_id == law.id}
        if not loaded.error and law.contract not in loaded.contracts:
            check.outcome, check.message = "not-claimed", f"the adapter does not claim {law.contract}"
        elif not selected:
            check.outcome = "not-selected"
        elif loaded.error:
            check.message = loaded.error
        else:
            probes = [self.order.replay.probe] if self.order.replay else [probe.name for probe in law.probes]
            check, finding = conclude(law, device, [sweeps[name] for name in probes], known)
            if finding:
                check.case_file = f"cases/{law.id}{'.cuda' * (device == 'cuda')}.json"
                self.cases[check.case_file] = self._saved(check, finding)
        check.stage = home_stage(law, device)
        verdict.apply_strictness(check, self.strict)
        if selected and known:
            verdict.apply_known_failures(check, known)
        return check

    def _saved(self, check: Check, finding: Finding) -> SavedCase:
        target = self.order.target
        return SavedCase(
            law=check.id,
            probe=finding.probe,
            mode=finding.witness.mode,
            device=check.device,
            case=finding.case,
            adapter=target.adapter,
            source=str(target.source) if target.source else None,
            base=str(target.base),
            policies=self.order.overrides,
            stand_ins=self.order.stand_ins,
            strict=self.strict,
        )

    def _scenarios(self, sweeps: Mapping[str, Sweep], checks: list[Check]) -> list[ScenarioResult]:
        results = [result for sweep in sweeps.values() for result in sweep.scenarios]
        for result in results:
            result.warning = result.would != "run" or result.dropped > self.drop_warning
        names = [plain(scenario.name) for scenario in self.order.scenarios]
        if all(check.outcome not in ("not-selected", "error") for check in checks):
            message = "no claimed contract takes these sizes"
            results += [
                ScenarioResult(name=name, contract="", would="not fit", message=message, warning=True)
                for name in names
                if all(result.name != name for result in results)
            ]
        return sorted(results, key=lambda result: names.index(result.name))

    def _report(self, loaded: Loaded, sweeps: Mapping[str, Sweep]) -> Report:
        checks = [self._check(law, loaded, sweeps) for law in all_laws().values()]
        scenarios = self._scenarios(sweeps, checks)
        of = {name: [s for s in sweeps.values() if s.probe.startswith(f"{name}/")] for name in CONTRACTS}
        functions = {
            name: {(place.file, place.line): place for sweep in own for place in sweep.functions}
            for name, own in of.items()
        }
        return Report(
            verdict=verdict.verdict(checks, scenarios, self.strict),
            trainer=identity.describe_trainer(self.order.target, loaded),
            adapter=identity.describe_adapter(self.order.target, loaded),
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            seed=self.order.seed,
            effort=self.order.effort,
            strict=self.strict,
            checks=checks,
            scenarios=scenarios,
            policies={name: sweep.policies for name, own in of.items() for sweep in own if sweep.policies},
            coverage=[coverage for sweep in sweeps.values() for coverage in sweep.coverage],
            libraries=identity.libraries(),
            stand_ins=loaded.stand_ins,
            shims=sorted({shim for sweep in sweeps.values() for shim in sweep.shims}),
            functions={name: [own[key] for key in sorted(own)] for name, own in functions.items() if own},
        )
