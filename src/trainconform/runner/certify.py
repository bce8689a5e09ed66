"""Carries out one run of the suite: it has the workers judge the trainer, and returns the report.

Under --against, it also judges the failing laws at the other commit, to find out which failures are inherited.
"""

import os
import shlex
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field

from trainconform.conformance import all_laws
from trainconform.contract.errors import UsageError
from trainconform.contract.scenario import Scenario
from trainconform.fixtures.sweeps.results import Sweep
from trainconform.reports import law_ids
from trainconform.reports.model import Report, SavedCase
from trainconform.reports.secrets import hidden, secrets_in, secrets_in_words, without_secrets
from trainconform.runner import guards
from trainconform.runner.against import gate
from trainconform.runner.against.commit import OtherCommit
from trainconform.runner.assembly import ReportBuilder, VerdictRules
from trainconform.runner.discovery import discover_launches
from trainconform.runner.journal import Journal, LoadedAdapter, Order
from trainconform.runner.since import marking
from trainconform.runner.supervisor import Supervisor, new_journal


def _launch_laws() -> list[str]:
    return [law.id for law in all_laws().values() if law.contract == "launch"]


@dataclass
class Certification:
    order: Order
    rules: VerdictRules = field(default_factory=VerdictRules)
    on_progress: Callable[[str], None] = lambda activity: None
    """Is called many times a second, with a few words on what is being checked."""

    interrupted: bool = field(default=False, init=False)
    cases: dict[str, SavedCase] = field(default_factory=dict, init=False)
    """The failing cases, by their file name relative to the report."""
    pins_of_excused_guards: set[str] = field(default_factory=set, init=False)
    _has_loaded: bool = field(default=False, init=False)

    def run(self) -> Report:
        started = time.monotonic()
        other = self.rules.other_commit
        if other:
            self.order = self.order.model_copy(update={"against": str(other.exchange), "surveys_all": True})
        loaded, sweeps = self._run_the_probes()
        names_a_launch = self.order.launches and self._selects_a_launch_law()
        if not (sweeps or loaded.error or names_a_launch):
            raise UsageError(f"the selection is empty: {loaded.name} claims only {', '.join(loaded.contracts)}")
        if self.order.replay:
            for _, finding in guards.missing_guards(sweeps.values()) if self.order.replay.guard_is_excused else ():
                guards.excuse(finding)
        elif any(guards.missing_guards(sweeps.values())):
            sizes = [*self._launch_sizes(loaded, sweeps), *self.order.scenarios]
            guards.excuse_missing_guards(self.order, sweeps.values(), sizes)
            self.pins_of_excused_guards = guards.pins_of_those_excused(sweeps.values())
        builder = ReportBuilder(self.order, self.rules, loaded, sweeps)
        if other and not (self.interrupted or self.order.replay or other.other_release(self.order.target)):
            builder.inherited = self._failures_at(other, builder)
        report = builder.report()
        self.cases = builder.cases
        report = self._without_secrets(report, sweeps)
        report.seconds = round(time.monotonic() - started, 2)
        return report

    def _run_the_probes(self) -> tuple[LoadedAdapter, dict[str, Sweep]]:
        other = self.rules.other_commit
        with new_journal(self.order) as journal, other.recording(self.order) if other else nullcontext():
            loaded, sweeps = self._supervise(journal)
            if self._needs_a_launch(loaded, sweeps):
                added = [law for law in _launch_laws() if law != law_ids.UNCHANGED]
                self.order = self.order.model_copy(update={"laws": [*self.order.laws, *added]})
                journal.write_order(self.order)
                loaded, sweeps = self._supervise(journal)
        return loaded, sweeps

    def _supervise(self, journal: Journal) -> tuple[LoadedAdapter, dict[str, Sweep]]:
        """Runs the probes that have not run yet, and returns all finished sweeps by their probe's name."""
        supervisor = Supervisor(self.order, journal)
        try:
            supervisor.run(lambda: self._on_poll(journal, supervisor))
        except KeyboardInterrupt:
            self.interrupted = True
            supervisor.give_up("the run was interrupted")
        loaded = journal.loaded()
        assert loaded is not None
        sweeps = (journal.sweep(probe.name) for probe in supervisor.expected_probes())
        return loaded, {sweep.probe: sweep for sweep in sweeps if sweep and sweep.finished}

    def _on_poll(self, journal: Journal, supervisor: Supervisor) -> None:
        """Shows the progress. As soon as the adapter has loaded, it also checks that git knows the trainer's files."""
        if (loaded := journal.loaded()) is None:
            return
        # Under --against, the trainer may be an installed library on which the project only depends.
        may_be_installed = self.rules.other_commit and self.order.target.source is None
        if self.rules.base and not (self._has_loaded or may_be_installed):
            marking.require_the_trainer_in(self.rules.base, loaded)
        self._has_loaded = True
        self.on_progress(supervisor.progress())

    def _selects_a_launch_law(self) -> bool:
        return any(law in self.order.laws for law in _launch_laws())

    def _needs_a_launch(self, loaded: LoadedAdapter, sweeps: Mapping[str, Sweep]) -> bool:
        """Returns whether a CI stage must run the launch laws too, since only a launch can excuse a moved seam."""
        could_add_one = (
            self.rules.stage is not None and "launch" in loaded.contracts and not self._selects_a_launch_law()
        )
        return could_add_one and not self.interrupted and any(sweep.moved for sweep in sweeps.values())

    def _launch_sizes(self, loaded: LoadedAdapter, sweeps: Mapping[str, Sweep]) -> list[Scenario | None]:
        """Returns the launches' real sizes. If none ran, it reads them, so that a stage agrees with a whole run."""
        if "launch" not in loaded.contracts or self.interrupted:
            return []
        if any(sweep.launches for sweep in sweeps.values()):
            return [sizes for sweep in sweeps.values() for sizes in sweep.launch_sizes]
        self.on_progress("reading the sizes of the launches")
        return [launch.scenario for launch in discover_launches(self.order) if not launch.is_only_offered]

    def _failures_at(self, other: OtherCommit, builder: ReportBuilder) -> dict[str, gate.Pins]:
        """Judges at the other commit the laws that fail here, and returns the pins of those that fail there too."""
        checks = [builder.check(all_laws()[law]) for law in self.order.laws if law != law_ids.UNCHANGED]
        if not (failing := [check.id for check in checks if check.outcome == "failed" and check.failure]):
            return {}
        earlier = Certification(other.order_to_judge(self.order, failing), on_progress=self.on_progress)
        try:
            report = earlier.run()
        except UsageError:
            # The adapter of that commit claims none of these laws.
            return {}
        self.interrupted = earlier.interrupted
        # A guard that only warned there has the same pins, though it is this change that lets a launch meet it.
        excused = set() if self.rules.strict else earlier.pins_of_excused_guards
        return {
            check.id: {mode: kept for mode, pins in check.pins.items() if (kept := sorted(set(pins) - excused))}
            for check in report.checks
        }

    def _without_secrets(self, report: Report, sweeps: Mapping[str, Sweep]) -> Report:
        """Hides the secrets in the report and in the saved cases, from which all of a run's output is made."""
        secrets = secrets_in(os.environ).union(
            *(sweep.secrets for sweep in sweeps.values()),
            *(secrets_in_words(shlex.split(launch)) for launch in self.order.launches),
            self.rules.other_commit.secrets() if self.rules.other_commit else (),
        )
        for saved in self.cases.values():
            if "launch" in saved.case:
                saved.case = saved.case | {"launch": hidden(saved.case["launch"], secrets)}
        return without_secrets(report, secrets)
