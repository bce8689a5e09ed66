"""One run, from an order to a report."""

import os
import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from trainconform.conformance import all_laws
from trainconform.contract.errors import UsageError
from trainconform.contract.laws import Law
from trainconform.contract.policies import CONTRACTS
from trainconform.contract.scenario import Scenario
from trainconform.fixtures.sweeps.examination import device_of
from trainconform.fixtures.sweeps.results import (
    ALL_MODES,
    NOT_YET_JUDGED,
    Finding,
    Known,
    Sweep,
    blank_check,
    conclude,
    unlike_the_known,
)
from trainconform.reports import wording
from trainconform.reports.base import plain
from trainconform.reports.model import Check, LaunchResult, Report, SavedCase, ScenarioResult
from trainconform.reports.secrets import hidden, secrets_in, secrets_in_words, without_secrets
from trainconform.reports.since import Since
from trainconform.runner import guards, identity, verdict
from trainconform.runner.against import gate
from trainconform.runner.against.commit import TRAILER, UNCHANGED, OtherCommit
from trainconform.runner.journal import Journal, Loaded, Order
from trainconform.runner.known import apply_known_failures, by_mode
from trainconform.runner.since import marking
from trainconform.runner.since.history import Base
from trainconform.runner.since.unseen import Seen
from trainconform.runner.stages import home_stage
from trainconform.runner.supervisor import Supervisor, new_journal
from trainconform.runner.survey import survey_in_child


def _laws_of(contract: str) -> list[str]:
    return [law.id for law in all_laws().values() if law.contract == contract]


@dataclass
class Certification:
    order: Order
    strict: bool = False
    known_failures: Mapping[str, Known] = field(default_factory=dict)
    drop_warning: float = 1.0
    stage: str | None = None
    base: Base | None = None
    """What --since or --against names."""
    other: OtherCommit | None = None
    """Under --against."""
    on_progress: Callable[[str], None] = lambda doing: None
    """Is given a few words on what is being checked, many times a second."""

    interrupted: bool = field(default=False, init=False)
    cases: dict[str, SavedCase] = field(default_factory=dict, init=False)
    """The failing cases, by their file name relative to the report."""
    _inherited: dict[str, gate.Pins] = field(default_factory=dict, init=False)
    _has_loaded: bool = field(default=False, init=False)

    def run(self) -> Report:
        started = time.monotonic()
        if self.other:
            self.order = self.order.model_copy(update={"against": str(self.other.exchange), "surveys_all": True})
        with new_journal(self.order) as journal, self.other.recording(self.order) if self.other else nullcontext():
            loaded, sweeps = self._supervise(journal)
            if self._needs_a_launch(loaded, sweeps):
                added = [law for law in _laws_of("launch") if law != UNCHANGED]
                self.order = self.order.model_copy(update={"laws": [*self.order.laws, *added]})
                journal.write_order(self.order)
                loaded, sweeps = self._supervise(journal)
        names_a_launch = self.order.launches and self._selected("launch")
        if not (sweeps or loaded.error or names_a_launch):
            raise UsageError(f"the selection is empty: {loaded.name} claims only {', '.join(loaded.contracts)}")
        if any(guards.missing_guards(sweeps.values())) and not self.order.replay:
            sizes = [*self._launch_sizes(loaded, sweeps), *self.order.scenarios]
            guards.excuse_missing_guards(self.order, sweeps.values(), sizes)
        if self.other and not (self.interrupted or self.order.replay or self.other.other_release(self.order.target)):
            self._inherited = self._failures_at(self.other, loaded, sweeps)
        report = self._without_secrets(self._report(loaded, sweeps), sweeps)
        report.seconds = round(time.monotonic() - started, 2)
        return report

    def _launch_sizes(self, loaded: Loaded, sweeps: Mapping[str, Sweep]) -> list[Scenario | None]:
        """If no launch law was selected, the launches are read now, so that a stage agrees with a whole run."""
        if "launch" not in loaded.contracts or self.interrupted:
            return []
        if any(sweep.launches for sweep in sweeps.values()):
            return [sizes for sweep in sweeps.values() for sizes in sweep.launch_sizes]
        self.on_progress("reading the sizes of the launches")
        return [launch.scenario for launch in survey_in_child(self.order) if launch.was_read]

    def _failures_at(self, other: OtherCommit, loaded: Loaded, sweeps: Mapping[str, Sweep]) -> dict[str, gate.Pins]:
        """Only the laws that fail here are judged there, so a change that breaks nothing costs no second run."""
        checks = [self._check(all_laws()[law], loaded, sweeps) for law in self.order.laws if law != UNCHANGED]
        if not (failing := [check.id for check in checks if check.outcome == "failed" and check.failure]):
            return {}
        earlier = Certification(other.order_to_judge(self.order, failing), on_progress=self.on_progress)
        try:
            report = earlier.run()
        except UsageError:
            # The adapter of that commit claims none of these laws.
            return {}
        self.interrupted = earlier.interrupted
        return {check.id: check.pins for check in report.checks if check.pins}

    def _without_secrets(self, report: Report, sweeps: Mapping[str, Sweep]) -> Report:
        """Every file and message about a run is made from its report and its cases, so secrets are taken out here."""
        secrets = secrets_in(os.environ).union(
            *(sweep.secrets for sweep in sweeps.values()),
            *(secrets_in_words(shlex.split(launch)) for launch in self.order.launches),
            self.other.secrets() if self.other else (),
        )
        for saved in self.cases.values():
            if "launch" in saved.case:
                saved.case = saved.case | {"launch": hidden(saved.case["launch"], secrets)}
        return without_secrets(report, secrets)

    def _supervise(self, journal: Journal) -> tuple[Loaded, dict[str, Sweep]]:
        supervisor = Supervisor(self.order, journal)
        try:
            supervisor.run(lambda: self._follow(journal, supervisor))
        except KeyboardInterrupt:
            self.interrupted = True
            supervisor.give_up("the run was interrupted")
        loaded = journal.loaded()
        assert loaded is not None
        return loaded, self._finished(journal, supervisor)

    def _selected(self, contract: str) -> list[str]:
        return [law for law in _laws_of(contract) if law in self.order.laws]

    def _needs_a_launch(self, loaded: Loaded, sweeps: Mapping[str, Sweep]) -> bool:
        """Only a launch can excuse a moved seam, and a stage must give its own answer."""
        lacks_one = self.stage is not None and "launch" in loaded.contracts and not self._selected("launch")
        return lacks_one and not self.interrupted and any(sweep.moved for sweep in sweeps.values())

    def _finished(self, journal: Journal, supervisor: Supervisor) -> dict[str, Sweep]:
        sweeps = (journal.sweep(probe.name) for probe in supervisor.owed())
        return {sweep.probe: sweep for sweep in sweeps if sweep and sweep.finished}

    def _follow(self, journal: Journal, supervisor: Supervisor) -> None:
        if (loaded := journal.loaded()) is None:
            return
        # Under --against, a project may only depend on its trainer.
        is_installed = self.other and self.order.target.source is None
        if self.base and not (self._has_loaded or is_installed):
            marking.require_the_trainer_in(self.base, loaded)
        self._has_loaded = True
        self.on_progress(supervisor.progress())

    def _check(self, law: Law, loaded: Loaded, sweeps: Mapping[str, Sweep]) -> Check:
        device, selected = device_of(law, self.order.device), law.id in self.order.laws
        check = blank_check(law, device)
        known, finding = by_mode(law.id, self.known_failures), None
        inherited = self._inherited.get(law.id, {})
        if law.contract == "launch":
            # A known failure of a launch that did not run here has not been mended.
            launches = [launch for sweep in sweeps.values() for launch in sweep.launches]
            judged = {own.mode for own in launches if own.outcome != "not-covered" and law.id not in own.not_covered}
            known = {mode: own for mode, own in known.items() if mode in judged | {ALL_MODES}}
        if not loaded.error and law.contract not in loaded.contracts:
            check.outcome, check.message = "not-claimed", f"the adapter does not claim {law.contract}"
            if law.contract == "launch" and selected and self.order.launches:
                check.outcome = "error"
                check.message += ", so no launch can be driven; give it a launcher() as docs/launches.md shows"
            elif law.id == UNCHANGED and selected and self.other:
                check.outcome = "not-covered"
        elif not selected:
            check.outcome = "not-selected"
        elif loaded.error:
            check.message = loaded.error
        else:
            probes = [self.order.replay.probe] if self.order.replay else [probe.name for probe in law.probes]
            excused = gate.with_inherited(known, inherited)
            check, finding = conclude(law, device, [sweeps[name] for name in probes], excused, strict=self.strict)
            if finding:
                check.case_file = f"cases/{law.id}{'.cuda' * (device == 'cuda')}.json"
                self.cases[check.case_file] = self._saved(check, finding)
        check.stage = home_stage(law, device)
        verdict.apply_strictness(check, self.strict)
        if (
            self.base
            and finding
            and inherited
            and check.outcome == "failed"
            and unlike_the_known(finding, known) is not None
        ):
            gate.inherit(check, finding, known, inherited, self.base.ref)
        elif selected and known:
            apply_known_failures(check, finding, known)
        if law.id == UNCHANGED and self.other and selected and not self.order.replay:
            self._weigh_the_comparison(check, self.other, [sweeps[p.name] for p in law.probes if p.name in sweeps])
        return check

    def _weigh_the_comparison(self, check: Check, other: OtherCommit, sweeps: list[Sweep]) -> None:
        if check.outcome == "passed" and (why := other.other_release(self.order.target)):
            check.outcome, check.message = "not-covered", why
        elif sweeps:
            gate.accept(check, sweeps, other.base.trailers(TRAILER))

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
            job=self.order.job.model_dump(exclude_defaults=True),
            objective=self.order.objective,
            against=self.other.base.commit if self.other and check.id == UNCHANGED else None,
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

    def _launches(self, sweeps: Mapping[str, Sweep], checks: list[Check]) -> list[LaunchResult]:
        """A launch that was named is listed, even if the run never came to it."""
        results = [result for sweep in sweeps.values() for result in sweep.launches]
        errors = [check for check in checks if check.contract == "launch" and check.outcome == "error"]
        for sweep in sweeps.values():
            for result in sweep.launches:
                if sweep.error and result.reason == NOT_YET_JUDGED:
                    result.reason = sweep.error
        if results or not errors:
            return results
        why = errors[0].message
        return [LaunchResult(name=launch, mode="", outcome="error", reason=why) for launch in self.order.launches]

    def _report(self, loaded: Loaded, sweeps: Mapping[str, Sweep]) -> Report:
        checks = [self._check(law, loaded, sweeps) for law in all_laws().values()]
        scenarios, launches = self._scenarios(sweeps, checks), self._launches(sweeps, checks)
        of = {name: [s for s in sweeps.values() if s.probe.startswith(f"{name}/")] for name in CONTRACTS}
        functions = {
            name: {(place.file, place.line): place for sweep in own for place in sweep.functions}
            for name, own in of.items()
        }
        report = Report(
            verdict="error",
            trainer=identity.describe_trainer(self.order.target, loaded),
            adapter=identity.describe_adapter(self.order.target, loaded),
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            seed=self.order.seed,
            effort=self.order.effort,
            strict=self.strict,
            stage=self.stage,
            checks=checks,
            launches=launches,
            scenarios=scenarios,
            moved=list({(s.moved.contract, s.error): s.moved for s in sweeps.values() if s.moved}.values()),
            forced_off=loaded.forced_off,
            since=self._since(loaded, list(sweeps.values())),
            policies={name: sweep.policies for name, own in of.items() for sweep in own if sweep.policies},
            coverage=[coverage for sweep in sweeps.values() for coverage in sweep.coverage],
            libraries=identity.libraries(),
            stand_ins=loaded.stand_ins,
            shims=sorted({shim for sweep in sweeps.values() for shim in sweep.shims}),
            functions={name: [own[key] for key in sorted(own)] for name, own in functions.items() if own},
        )
        for check in report.checks:
            if check.id == UNCHANGED and check.failure:
                of_launches = self._since(loaded, [sweeps[probe.name] for probe in all_laws()[UNCHANGED].probes])
                check.failure.changed = list(wording.changes_that_may_bear(of_launches)) if of_launches else []
        verdict.settle(report)
        return report

    def _since(self, loaded: Loaded, sweeps: list[Sweep]) -> Since | None:
        if self.base is None or loaded.error:
            return None
        ran: dict[Path, set[int]] = {}
        for sweep in sweeps:
            for file, lines in sweep.lines.items():
                ran.setdefault(Path(file), set()).update(lines)
        launches = (launch for sweep in sweeps for launch in sweep.launches)
        seen = Seen.UPDATE if any("launch.gradient" in launch.held for launch in launches) else Seen.GRADIENT
        if any(tally.law == UNCHANGED and tally.cases for sweep in sweeps for tally in sweep.tallies):
            seen = Seen.RATE
        since = marking.since(self.base, loaded, ran, seen)
        since.is_compared = self.other is not None
        return since
