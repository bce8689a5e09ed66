"""`trainconform run` judges a trainer, writes the report, and exits with the status of the verdict.

This module combines the command line with the settings into an `Order`, which says what to run, and `VerdictRules`,
which say how the results count. `runner/certify.py` does the rest.
"""

import json
import shlex
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

from trainconform.conformance import all_laws
from trainconform.contract.errors import UsageError, unknown
from trainconform.fixtures.adapters import SHIPPED
from trainconform.fixtures.ranks.placement import torchrun_variables
from trainconform.fixtures.sweeps.probe import Options
from trainconform.reports import law_ids
from trainconform.reports.model import EXIT_STATUS, Report
from trainconform.reports.terminal import Terminal
from trainconform.runner import output, torchrun
from trainconform.runner.against.commit import copy_of_commit
from trainconform.runner.assembly import VerdictRules
from trainconform.runner.certify import Certification
from trainconform.runner.journal import Order
from trainconform.runner.known import pinned_laws
from trainconform.runner.settings import Settings, SettingsFile, checked_policy, find_settings
from trainconform.runner.since.history import BaseCommit, base_of
from trainconform.runner.stages import select, stages
from trainconform.runner.supervisor import default_workers
from trainconform.runner.target import Target, choose_target, existing_folder, located, recognise


def _override(assignment: str) -> tuple[str, object]:
    """Parses one `--set`. The value is read as JSON if it can be, and otherwise as a text."""
    key, equals, text = assignment.partition("=")
    if not equals:
        raise UsageError(f"--set takes CONTRACT.POLICY=VALUE, not {assignment!r}")
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = text
    return checked_policy(key.strip(), value)


def _settings(args: Namespace, source: Path | None) -> tuple[Settings, SettingsFile | None]:
    file = find_settings(source)
    settings = file.load() if file else Settings()
    # A fork's policies and known failures say nothing of the reference trainer.
    if args.adapter == "reference" and (settings.source or settings.adapter not in (None, "reference")):
        return Settings(), None
    return settings, file


def _launches(args: Namespace, settings: Settings, file: SettingsFile | None) -> list[str]:
    if args.launch or file is None:
        return [located(text, Path.cwd()) for text in args.launch or ()]
    return [located(text, file.path.parent) for text in settings.launches]


def _selection(args: Namespace) -> list[str]:
    return list(filter(None, (name.strip() for names in args.select or () for name in names.split(","))))


def _base(args: Namespace, target: Target) -> BaseCommit | None:
    """Returns the commit that --against or --since names, or None if neither is given."""
    if args.against is not None:
        if target.adapter == "reference":
            raise UsageError("--against needs a job of yours; name it with --source and --launch, or in the settings")
        return base_of(target.source or target.base.resolve(), args.against, "--against")
    if args.since is None:
        return None
    if target.source is None and target.adapter in SHIPPED:
        raise UsageError("--since needs the trainer's checkout; name it with --source")
    return base_of(target.source or target.base.resolve(), args.since)


def _order(args: Namespace, settings: Settings, target: Target, launches: list[str]) -> Order:
    laws = tuple(all_laws().values()) if args.select is None else select(_selection(args))
    device, effort = args.device, args.effort
    all_stages = stages(settings)
    if args.stage is not None:
        if args.stage not in all_stages:
            raise UsageError(unknown("stage", args.stage, all_stages))
        stage = all_stages[args.stage]
        if device not in (None, stage.device):
            raise UsageError(f"the stage {stage.name} runs on {stage.device}, not on {device}")
        laws = tuple(law for law in laws if law in stage.laws)
        device = stage.device
        effort = effort or stage.effort
    if not laws:
        raise UsageError("the selection is empty")
    if law_ids.UNCHANGED in _selection(args) and args.against is None:
        raise UsageError(f"{law_ids.UNCHANGED} compares the job with another commit; name that with --against REF")
    if args.launch and not any(law.contract == "launch" for law in laws):
        raise UsageError("--launch names a launch, and the selection leaves out every launch law")
    options = Options(
        seed=args.seed,
        effort=effort or "standard",
        timeout=args.timeout,
        workers=default_workers() if args.workers is None else args.workers,
        overrides=settings.policies | dict(map(_override, args.set)),
        stand_ins=settings.stand_ins,
        scenarios=settings.scenarios,
        launches=launches,
        lists_other_launches=not args.launch,
        torchrun=torchrun_variables(),
        has_known_failures=bool(settings.known_failures),
        surveyed=pinned_laws(settings.known()),
        notes_lines=args.since is not None or args.against is not None,
        job=settings.job,
        objective=settings.objective,
    )
    return Order(target=target, laws=[law.id for law in laws], device=device or "cpu", options=options)


def _announcement(order: Order, file: SettingsFile | None) -> str:
    target = order.target
    if target.adapter == "reference":
        trainer_here = recognise(Path.cwd())
        hint = f" This folder looks like {trainer_here}: add --source . for it." if trainer_here else ""
        return f"Certifying the built-in reference trainer, not your code, on {order.device}.{hint}"
    settings = f", with the settings in {file.path}" if file else ""
    place = target.source or "the current environment"
    if target.adapter == "job":
        return f"Certifying the job in {place} on {order.device}{settings}"
    return f"Certifying {Path(target.adapter).name} in {place} on {order.device}{settings}"


def _init_command(args: Namespace, file: SettingsFile | None, report: Report) -> str:
    """Returns the command that writes or updates the settings for what this run judges."""
    words = ["trainconform", "init"]
    if args.source is not None and Path(args.source).resolve() != Path.cwd().resolve():
        words += ["--source", args.source]
    if file is None:
        words += ["--adapter", args.adapter] if args.adapter else []
        # The command is printed, so the launches are taken from the report, in which their secrets are hidden.
        names = dict.fromkeys(launch.name for launch in report.selected_launches) if args.launch else {}
        words += [word for name in names for word in ("--launch", name)]
    return shlex.join(words)


def main(args: Namespace) -> int:
    variables = torchrun_variables()
    writes_the_report = variables is None or variables["RANK"] == "0"
    if writes_the_report:
        output.set_aside(args.out)
    source = None if args.source is None else existing_folder(args.source, Path.cwd())
    settings, file = _settings(args, source)
    target = choose_target(args.adapter, source, settings, file.path.parent if file else None, args.launch or ())
    order = _order(args, settings, target, _launches(args, settings, file))
    if variables is None:
        return _certify(args, order, settings, file)
    if writes_the_report:
        return torchrun.lead(variables, lambda: _certify(args, order, settings, file))
    return torchrun.follow(variables, order)


def _certify(args: Namespace, order: Order, settings: Settings, file: SettingsFile | None) -> int:
    terminal = Terminal(verbose=args.verbose, asked=_selection(args))
    base = _base(args, order.target)
    with (
        output.claimed(args.out),
        copy_of_commit(base, file) if base and args.against else nullcontext() as other_commit,
    ):
        terminal.say(_announcement(order, file))
        rules = VerdictRules(
            strict=args.strict,
            known_failures=settings.known(),
            drop_warning=settings.drop_warning,
            stage=args.stage,
            base=base,
            other_commit=other_commit,
        )
        with terminal.progress() as on_progress:
            certification = Certification(order, rules, on_progress)
            report = certification.run()
        report.settings_file = str(file.path) if file else None
        output.write(args.out, report, certification.cases)
    terminal.conclude(report, args.out, _init_command(args, file, report))
    if certification.interrupted:
        raise KeyboardInterrupt
    return EXIT_STATUS[report.verdict]
