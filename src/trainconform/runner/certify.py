"""Carries out one run of the suite: it has the workers judge the trainer, and returns the report.

Under --against, it also judges the failing laws at the other commit, since a failure that exists there does not block.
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


def _pins_without(pins_by_mode: Mapping[str, list[str]], unwanted: set[str]) -> gate.Pins:
    """Removes the unwanted pins, and each mode that is then left with none."""
    remaining = {mode: sorted(set(pins) - unwanted) for mode, pins in pins_by_mode.items()}
    return {mode: pins for mode, pins in remaining.items() if pins}


@dataclass
class Certification:
    """One run of the suite. `run` returns the report, and fills in the fields that are not arguments."""

    order: Order
    rules: VerdictRules = field(default_factory=VerdictRules)
    on_progress: Callable[[str], None] = lambda activity: None
    """Is called many times a second, with a few words on what is being checked."""

    interrupted: bool = field(default=False, init=False)
    cases: dict[str, SavedCase] = field(default_factory=dict, init=False)
    """The failing cases, by their file name relative to the report."""
    pins_of_excused_guards: set[str] = field(default_factory=set, init=False)
    """The pins of the failures that `guards.py` turned into warnings."""
    _has_loaded: bool = field(default=False, init=False)

    def run(self) -> Report:
        started = time.monotonic()
        other_commit = self.rules.other_commit
        if other_commit:
            self.order = self.order.with_options(against=str(other_commit.exchange), surveys_all=True)
        loaded, sweeps = self._run_the_probes()
        names_a_launch = self.order.options.launches and self._selects_a_launch_law()
        if not (sweeps or loaded.error or names_a_launch):
            raise UsageError(f"the selection is empty: {loaded.name} claims only {', '.join(loaded.contracts)}")
        self._excuse_harmless_missing_guards(loaded, sweeps)
        builder = ReportBuilder(self.order, self.rules, loaded, sweeps)
        if other_commit and not (
            self.interrupted or self.order.replay or other_commit.other_release(self.order.target)
        ):
            builder.inherited = self._failures_at(other_commit, builder)
        report = builder.report()
        report.interrupted = self.interrupted
        self.cases = builder.cases
        report = self._without_secrets(report, sweeps)
        report.seconds = round(time.monotonic() - started, 2)
        return report

    def _excuse_harmless_missing_guards(self, loaded: LoadedAdapter, sweeps: Mapping[str, Sweep]) -> None:
        """Turns the trainer's failure to refuse a bad input into a warning, if no launch can give it that input."""
        if self.order.replay:
            # A replay has no launches to go by, so it repeats the decision of the run that saved the case.
            if self.order.replay.guard_is_excused:
                for _, finding in guards.missing_guards(sweeps.values()):
                    guards.excuse(finding)
        elif any(guards.missing_guards(sweeps.values())):
            sizes = [*self._launch_sizes(loaded, sweeps), *self.order.options.scenarios]
            guards.excuse_missing_guards(self.order, sweeps.values(), sizes)
            self.pins_of_excused_guards = guards.pins_of_excused_guards(sweeps.values())

    def _run_the_probes(self) -> tuple[LoadedAdapter, dict[str, Sweep]]:
        other_commit = self.rules.other_commit
        with new_journal(self.order) as journal, other_commit.recording(self.order) if other_commit else nullcontext():
            loaded, sweeps = self._supervise(journal)
            if self._must_add_launch_laws(loaded, sweeps):
                added_laws = [law for law in _launch_laws() if law != law_ids.UNCHANGED]
                self.order = self.order.model_copy(update={"laws": [*self.order.laws, *added_laws]})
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
        """Shows the progress. Once the adapter has loaded, also checks that git tracks the trainer's files."""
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

    def _must_add_launch_laws(self, loaded: LoadedAdapter, sweeps: Mapping[str, Sweep]) -> bool:
        """Returns whether a CI stage that selects no launch law must run those laws after all.

        It must if a function that the adapter calls has moved, since only a passing launch can excuse that error.
        """
        can_add_launch_laws = (
            self.rules.stage is not None and "launch" in loaded.contracts and not self._selects_a_launch_law()
        )
        return can_add_launch_laws and not self.interrupted and any(sweep.moved for sweep in sweeps.values())

    def _launch_sizes(self, loaded: LoadedAdapter, sweeps: Mapping[str, Sweep]) -> list[Scenario | None]:
        """Returns the launches' real sizes, which decide whether a missing guard can do harm.

        If no launch ran, the sizes are read from their options, so that a CI stage decides as a full run would.
        """
        if "launch" not in loaded.contracts or self.interrupted:
            return []
        if any(sweep.launches for sweep in sweeps.values()):
            return [sizes for sweep in sweeps.values() for sizes in sweep.launch_sizes]
        self.on_progress("reading the sizes of the launches")
        return [launch.scenario for launch in discover_launches(self.order) if not launch.is_only_offered]

    def _failures_at(self, other_commit: OtherCommit, builder: ReportBuilder) -> dict[str, gate.Pins]:
        """Judges at the other commit the laws that fail here, and returns the pins of those that fail there too."""
        checks = [builder.check(all_laws()[law]) for law in self.order.laws if law != law_ids.UNCHANGED]
        if not (failing_laws := [check.id for check in checks if check.outcome == "failed" and check.failure]):
            return {}
        base_run = Certification(
            other_commit.order_to_judge(self.order, failing_laws),
            on_progress=lambda activity: self.on_progress(f"at the other commit: {activity}"),
        )
        try:
            report = base_run.run()
        except UsageError:
            # The adapter of that commit claims none of these laws.
            return {}
        self.interrupted = base_run.interrupted
        # A missing guard that only warned at the other commit is not inherited. Its pins are the same in both runs, but
        # it fails here because this change lets a launch give the trainer that input.
        excused_pins = set() if self.rules.strict else base_run.pins_of_excused_guards
        return {check.id: _pins_without(check.pins, excused_pins) for check in report.checks}

    def _without_secrets(self, report: Report, sweeps: Mapping[str, Sweep]) -> Report:
        """Hides the secrets in the report and in the saved cases, from which all of a run's output is made."""
        secrets = secrets_in(os.environ).union(
            *(sweep.secrets for sweep in sweeps.values()),
            *(secrets_in_words(shlex.split(launch)) for launch in self.order.options.launches),
            self.rules.other_commit.secrets() if self.rules.other_commit else (),
        )
        for saved_case in self.cases.values():
            if "launch" in saved_case.case:
                saved_case.case = saved_case.case | {"launch": hidden(saved_case.case["launch"], secrets)}
        return without_secrets(report, secrets)
