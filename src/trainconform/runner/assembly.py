"""Builds the report from the workers' results, which come as one sweep for each probe.

Workers only record what broke. This module decides how that counts, under --strict, the known failures and --against.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from trainconform.conformance import all_laws
from trainconform.contract.laws import Law
from trainconform.contract.policies import CONTRACTS
from trainconform.fixtures.sweeps.examination import device_of
from trainconform.fixtures.sweeps.outcome import ALL_MODES, KnownFailure, blank_check, conclude, difference_from_known
from trainconform.fixtures.sweeps.results import NOT_YET_JUDGED, Finding, Sweep
from trainconform.reports import law_ids, wording
from trainconform.reports.base import plain
from trainconform.reports.model import Check, LaunchResult, Place, Report, SavedCase, ScenarioResult
from trainconform.reports.since import Since
from trainconform.runner import identity, verdict
from trainconform.runner.against import gate
from trainconform.runner.against.commit import TRAILER, OtherCommit
from trainconform.runner.journal import LoadedAdapter, Order
from trainconform.runner.known import apply_known_failures, by_mode, modes_not_judged
from trainconform.runner.since import marking
from trainconform.runner.since.history import BaseCommit
from trainconform.runner.since.unseen import JudgedUpTo
from trainconform.runner.stages import home_stage


@dataclass(frozen=True)
class VerdictRules:
    """The user's choices that decide how results count, as opposed to which cases are run."""

    strict: bool = False
    known_failures: Mapping[str, KnownFailure] = field(default_factory=dict)
    drop_warning: float = 1.0
    """A scenario warns if more than this share of its samples would be dropped."""
    stage: str | None = None
    base: BaseCommit | None = None
    """The commit that --since or --against names."""
    other_commit: OtherCommit | None = None
    """The copy of that commit, under --against."""


def _functions_that_ran(sweeps: Sequence[Sweep]) -> list[Place]:
    by_line = {(place.file, place.line): place for sweep in sweeps for place in sweep.functions}
    return [by_line[line] for line in sorted(by_line)]


@dataclass
class ReportBuilder:
    """Builds the report of one run, and collects the failing cases that are saved beside it."""

    order: Order
    rules: VerdictRules
    loaded: LoadedAdapter
    sweeps: Mapping[str, Sweep]
    """The finished sweeps, by their probe's name."""
    inherited: Mapping[str, gate.Pins] = field(default_factory=dict)
    """Under --against, the pins that identify how each law already fails at the other commit, by the law's id."""
    cases: dict[str, SavedCase] = field(default_factory=dict, init=False)
    """The failing cases of the checks that have been built, by their file name relative to the report."""

    def report(self) -> Report:
        checks = [self.check(law) for law in all_laws().values()]
        sweeps = list(self.sweeps.values())
        by_contract = {name: [sweep for sweep in sweeps if sweep.probe.startswith(f"{name}/")] for name in CONTRACTS}
        functions = {name: _functions_that_ran(group) for name, group in by_contract.items()}
        moved_seams = {(sweep.moved.contract, sweep.error): sweep.moved for sweep in sweeps if sweep.moved}
        report = Report(
            verdict="error",
            trainer=identity.describe_trainer(self.order.target, self.loaded),
            adapter=identity.describe_adapter(self.order.target, self.loaded),
            created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            seed=self.order.options.seed,
            effort=self.order.options.effort,
            strict=self.rules.strict,
            stage=self.rules.stage,
            checks=checks,
            launches=self._launches(checks),
            scenarios=self._scenarios(checks),
            moved=list(moved_seams.values()),
            forced_off=self.loaded.forced_off,
            since=self._changed_lines(sweeps),
            policies={name: sweep.policies for name, group in by_contract.items() for sweep in group if sweep.policies},
            coverage=[coverage for sweep in sweeps for coverage in sweep.coverage],
            libraries=identity.libraries(),
            stand_ins=self.loaded.stand_ins,
            shims=sorted({shim for sweep in sweeps for shim in sweep.shims}),
            functions={name: places for name, places in functions.items() if places},
        )
        self._name_the_changes_behind(report.checks)
        verdict.settle(report)
        return report

    def check(self, law: Law) -> Check:
        """Returns a law's entry in the report, and adds its failing case to `cases`."""
        is_selected = law.id in self.order.laws
        known = self._known_failures_of(law)
        inherited = self.inherited.get(law.id, {})
        check, finding = self._conclude(law, gate.with_inherited(known, inherited))
        if finding:
            check.case_file = f"cases/{law.id}.cuda.json" if check.device == "cuda" else f"cases/{law.id}.json"
            self.cases[check.case_file] = self._saved_case(check, finding)
        check.stage = home_stage(law, check.device)
        verdict.apply_strictness(check, self.rules.strict)
        may_be_inherited = inherited and check.outcome == "failed"
        if may_be_inherited and self.rules.base and finding and difference_from_known(finding, known) is not None:
            gate.inherit(check, finding, known, inherited, self.rules.base.ref)
        elif is_selected and known:
            apply_known_failures(check, finding, known)
        if law.id == law_ids.UNCHANGED and self.rules.other_commit and is_selected and not self.order.replay:
            self._adjust_the_unchanged_law(check, self.rules.other_commit, self._sweeps_of(law))
        return check

    def _name_the_changes_behind(self, checks: list[Check]) -> None:
        """Adds to each new failure of a launch law, under --against, the changed lines that can have caused it."""
        # Finding the changed lines runs git and parses files, so laws that share their sweeps share the result.
        places_by_sweeps: dict[tuple[str, ...], list[str]] = {}
        for check in checks:
            is_new = bool(self.rules.other_commit) and check.contract == "launch" and check.outcome == "failed"
            if not (check.failure and (is_new or check.id == law_ids.UNCHANGED)):
                continue
            sweeps = self._sweeps_of(all_laws()[check.id])
            probes = tuple(sweep.probe for sweep in sweeps)
            if probes not in places_by_sweeps:
                changes = self._changed_lines(sweeps)
                places_by_sweeps[probes] = list(wording.changes_that_may_bear(changes)) if changes else []
            check.failure.changed = list(places_by_sweeps[probes])

    def _sweeps_of(self, law: Law) -> list[Sweep]:
        return [self.sweeps[probe.name] for probe in law.probes if probe.name in self.sweeps]

    def _known_failures_of(self, law: Law) -> dict[str, KnownFailure]:
        """Returns a law's known failures, by mode.

        The entry of a launch that was not judged is left out, or the report would claim that its failure is fixed.
        """
        known = by_mode(law.id, self.rules.known_failures)
        if law.contract != "launch":
            return known
        launches = [launch for sweep in self.sweeps.values() for launch in sweep.launches]
        judged_modes = {launch.mode for launch in launches} - modes_not_judged(law.id, launches)
        return {mode: failure for mode, failure in known.items() if mode in judged_modes or mode == ALL_MODES}

    def _conclude(self, law: Law, excused: Mapping[str, KnownFailure]) -> tuple[Check, Finding | None]:
        """Returns a law's outcome before any failure is excused. `excused` only decides which finding is shown."""
        device = device_of(law, self.order.device)
        is_selected = law.id in self.order.laws
        check = blank_check(law, device)
        if not self.loaded.error and law.contract not in self.loaded.contracts:
            check.outcome, check.message = "not-claimed", f"the adapter does not claim {law.contract}"
            if law.contract == "launch" and is_selected and self.order.options.launches:
                check.outcome = "error"
                check.message += ", so no launch can be driven; give it a launcher() as docs/launches.md shows"
            elif law.id == law_ids.UNCHANGED and is_selected and self.rules.other_commit:
                check.outcome = "not-covered"
        elif not is_selected:
            check.outcome = "not-selected"
        elif self.loaded.error:
            check.message = self.loaded.error
        else:
            probes = [self.order.replay.probe] if self.order.replay else [probe.name for probe in law.probes]
            return conclude(law, device, [self.sweeps[name] for name in probes], excused, strict=self.rules.strict)
        return check, None

    def _adjust_the_unchanged_law(self, check: Check, other_commit: OtherCommit, sweeps: list[Sweep]) -> None:
        """Adjusts the outcome of the law that compares training with the other commit's.

        A pass becomes `not-covered` if the change asks for another release of the trainer, since both commits ran on
        the installed release. A failure is accepted if a commit message has the trailer that announces the change.
        """
        if check.outcome == "passed" and (reason := other_commit.other_release(self.order.target)):
            check.outcome, check.message = "not-covered", reason
        elif sweeps:
            gate.accept(check, sweeps, other_commit.base.trailers(TRAILER))

    def _saved_case(self, check: Check, finding: Finding) -> SavedCase:
        target = self.order.target
        other_commit = self.rules.other_commit
        return SavedCase(
            law=check.id,
            probe=finding.probe,
            mode=finding.witness.mode,
            device=check.device,
            case=finding.case,
            guard_is_excused=bool(finding.missing_guard and finding.witness.only_warns),
            adapter=target.adapter,
            source=str(target.source) if target.source else None,
            base=str(target.base),
            policies=dict(self.order.options.overrides),
            stand_ins=list(self.order.options.stand_ins),
            strict=self.rules.strict,
            job=self.order.options.job.model_dump(exclude_defaults=True),
            objective=self.order.options.objective,
            against=other_commit.base.commit if other_commit and check.id == law_ids.UNCHANGED else None,
        )

    def _scenarios(self, checks: list[Check]) -> list[ScenarioResult]:
        """Returns the scenarios' results. If all laws ran, a scenario that fits no probe gets a warning."""
        results = [result for sweep in self.sweeps.values() for result in sweep.scenarios]
        for result in results:
            result.warning = result.would != "run" or result.dropped > self.rules.drop_warning
        names = [plain(scenario.name) for scenario in self.order.options.scenarios]
        if all(check.outcome not in ("not-selected", "error") for check in checks):
            message = "no claimed contract takes these sizes"
            results += [
                ScenarioResult(name=name, contract="", would="not fit", message=message, warning=True)
                for name in names
                if all(result.name != name for result in results)
            ]
        return sorted(results, key=lambda result: names.index(result.name))

    def _launches(self, checks: list[Check]) -> list[LaunchResult]:
        """Returns the launches' results. A launch that the user named is listed even if an error came first."""
        results = []
        for sweep in self.sweeps.values():
            for result in sweep.launches:
                if sweep.error and result.reason == NOT_YET_JUDGED:
                    result.reason = sweep.error
                results.append(result)
        errors = [check.message for check in checks if check.contract == "launch" and check.outcome == "error"]
        if results or not errors:
            return results
        return [
            LaunchResult(name=launch, mode="", outcome="error", reason=errors[0])
            for launch in self.order.options.launches
        ]

    def _changed_lines(self, sweeps: list[Sweep]) -> Since | None:
        """Returns the lines that changed since the base commit, each marked with whether it ran in these sweeps."""
        if self.rules.base is None or self.loaded.error:
            return None
        lines_that_ran: dict[Path, set[int]] = {}
        for sweep in sweeps:
            for file, lines in sweep.lines.items():
                lines_that_ran.setdefault(Path(file), set()).update(lines)
        # A line counts only if a law could see its effect. Depending on the laws that ran, they followed a training
        # step up to its gradient, its optimizer update, or its learning rate.
        if any(result.law == law_ids.UNCHANGED and result.cases for sweep in sweeps for result in sweep.law_results):
            judged_up_to = JudgedUpTo.RATE
        elif any(launch.has_a_right_gradient for sweep in sweeps for launch in sweep.launches):
            judged_up_to = JudgedUpTo.UPDATE
        else:
            judged_up_to = JudgedUpTo.GRADIENT
        since = marking.since(self.rules.base, self.loaded, lines_that_ran, judged_up_to)
        since.is_compared = self.rules.other_commit is not None
        return since
