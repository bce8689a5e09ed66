"""`trainconform replay` runs one saved failing case again, so that a fix can be tried without a whole run."""

from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from pydantic import ValidationError

from trainconform.conformance import all_laws
from trainconform.contract.errors import UsageError, unknown
from trainconform.contract.job import JobSettings
from trainconform.fixtures.sweeps.probe import Options
from trainconform.fixtures.sweeps.shrink import codec
from trainconform.reports.model import EXIT_STATUS, SavedCase
from trainconform.reports.secrets import HIDDEN
from trainconform.reports.terminal import Terminal
from trainconform.runner.against.commit import copy_of_commit
from trainconform.runner.assembly import VerdictRules
from trainconform.runner.certify import Certification
from trainconform.runner.files import first_problem, read_case
from trainconform.runner.journal import Order
from trainconform.runner.settings import Settings, checked_policy, settings_above
from trainconform.runner.since.history import base_of
from trainconform.runner.target import Target, choose_target, existing_folder


def described(saved: SavedCase, path: Path) -> str:
    """Returns a saved case in words, and raises `UsageError` if this release cannot run it."""
    if saved.law not in all_laws():
        raise UsageError(f"{path}: {unknown('law', saved.law, all_laws())}")
    probes = {probe.name: probe for probe in all_laws()[saved.law].probes}
    if saved.probe not in probes:
        raise UsageError(f"{path}: {unknown('probe', saved.probe, probes)}")
    try:
        return str(codec(probes[saved.probe].case_type).validate_python(saved.case))
    except ValidationError as error:
        raise UsageError(f"{path} holds no valid case: {first_problem(error)}") from None


def _target(args: Namespace, saved: SavedCase) -> Target:
    source = None if args.source is None else existing_folder(args.source, Path.cwd())
    try:
        base = existing_folder(saved.base, Path.cwd())
    except UsageError:
        base = Path.cwd()
    # The saved adapter and source are passed as settings, so that --adapter and --source override them as in `run`.
    as_saved = Settings(adapter=saved.adapter, source=None if args.adapter == "reference" else saved.source)
    if source is not None and saved.adapter == "reference":
        as_saved = Settings()
    try:
        return choose_target(args.adapter, source, as_saved, base)
    except UsageError as error:
        raise UsageError(f"{error}. If the case was saved elsewhere, give --source or --adapter") from None


def _job(saved: SavedCase, path: Path) -> JobSettings:
    try:
        return JobSettings.model_validate(saved.job)
    except ValidationError as error:
        raise UsageError(f"{path} holds no valid settings of a job: {first_problem(error)}") from None


def main(args: Namespace) -> int:
    saved = read_case(args.case)
    case = described(saved, args.case)
    target = _target(args, saved)
    options = Options(
        timeout=args.timeout,
        overrides=dict(checked_policy(key, value) for key, value in saved.policies.items()),
        stand_ins=saved.stand_ins,
        job=_job(saved, args.case),
        objective=saved.objective,
    )
    order = Order(target=target, laws=[saved.law], device=saved.device, options=options, replay=saved)
    terminal = Terminal(verbose=True)
    terminal.say(f"Replaying {saved.law} on {Path(order.target.adapter).name}: {case}")
    if HIDDEN in case:
        terminal.say(f"The launch's secrets were not saved, so the job is given {HIDDEN} for each.")
    folder = order.target.source or order.target.base.resolve()
    base = None if saved.against is None else base_of(folder, saved.against, "the case")
    with copy_of_commit(base, settings_above(folder)) if base else nullcontext() as other_commit:
        certification = Certification(order, VerdictRules(strict=saved.strict, other_commit=other_commit))
        report = certification.run()
    terminal.problems(report)
    (check,) = (check for check in report.checks if check.id == saved.law)
    if check.outcome in ("passed", "not-applicable"):
        terminal.say(f"{check.outcome.upper()} {check.id}: {check.message or 'the law holds on this case'}")
    if certification.interrupted:
        raise KeyboardInterrupt
    return EXIT_STATUS[report.verdict]
