"""Parses the command line and runs the command.

Wrong usage and interruptions are handled here for all commands, so that each ends with one line and a fixed exit
status. A command's module is imported only when it is used, which keeps `--help` instant.
"""

import argparse
import io
import math
import signal
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from trainconform.contract.errors import UsageError
from trainconform.contract.version import VERSION
from trainconform.reports.base import plain
from trainconform.reports.secrets import hidden, secrets_in_words

DEFAULT_OUT = "conformance-report"
_INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    """Raises `UsageError` where argparse would print and exit, so that `main` can hide secrets in the message."""

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see `{self.prog} --help`)")


def _number(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    """Returns an argparse type for a number within these bounds."""

    def parse(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} from {least} to {most}")
        return value

    return parse


def _add_trainer(command: argparse.ArgumentParser) -> None:
    command.add_argument("--source", metavar="DIR", help="the trainer's checkout; alone, it picks the adapter")
    command.add_argument("--adapter", metavar="NAME|FILE.py:OBJECT|MODULE:OBJECT", help="the adapter that drives it")


def _add_timeout(command: argparse.ArgumentParser) -> None:
    help_text = "how long one call of the trainer may take (default 60)"
    command.add_argument("--timeout", type=_number(float, 0.1, 86_400), default=60, metavar="SECONDS", help=help_text)


def _add_verbose(command: argparse.ArgumentParser) -> None:
    command.add_argument("-v", "--verbose", action="store_true", help="print warnings and known failures in full")


def _add_out(command: argparse.ArgumentParser) -> None:
    command.add_argument("--out", type=Path, default=Path(DEFAULT_OUT), metavar="DIR", help="default: %(default)s")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="trainconform", description="A conformance suite for RL trainers.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"%(prog)s {VERSION}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    run = command("run", "certify a trainer")
    run.epilog = "Exit status: 0 conformant or partial, 1 non-conformant, 2 wrong usage, 3 a check gave no answer."
    _add_trainer(run)
    run.add_argument("--select", action="append", metavar="CONTRACT_OR_ID[,...]", help="run only these")
    run.add_argument("--launch", action="append", metavar="'FILE [ARG ...]'", help="judge this launch, and no other")
    run.add_argument("--stage", metavar="NAME", help="run one CI stage; `trainconform checks` lists them")
    history = run.add_mutually_exclusive_group()
    history.add_argument("--since", metavar="REF", help="also say which lines changed since REF no law has seen run")
    history.add_argument("--against", metavar="REF", help="as --since, and fail if the job no longer trains as at REF")
    run.add_argument("--device", choices=["cpu", "cuda"], help="where the model checks run (default cpu)")
    run.add_argument("--effort", choices=["quick", "standard", "thorough"], help="how many cases (default standard)")
    run.add_argument("--set", action="append", default=[], metavar="CONTRACT.POLICY=VALUE", help="declare a policy")
    run.add_argument("--seed", type=_number(int, 0, 2**32 - 1), default=0, metavar="N", help="default: 0")
    run.add_argument("-n", dest="workers", type=_number(int, 0, 64), metavar="WORKERS", help="default: up to 3")
    _add_timeout(run)
    run.add_argument("--strict", action="store_true", help="fail on warnings, and on what is not covered")
    _add_verbose(run)
    _add_out(run)

    replay = command("replay", "run one saved case again")
    replay.add_argument("case", type=Path, metavar="CASE.json")
    _add_trainer(replay)
    _add_timeout(replay)

    checks = command("checks", "list the laws and stages, or explain one law")
    checks.add_argument("id", nargs="?", metavar="ID", help="a law or a contract")

    init = command("init", "write settings, and an adapter if one is needed, into a fork")
    init.add_argument("--source", metavar="DIR", default=".", help="the fork (default: this folder)")
    init.add_argument("--adapter", metavar="NAME|FILE.py:OBJECT|MODULE:OBJECT", help="the adapter that drives it")
    init.add_argument("--launch", action="append", metavar="'FILE [ARG ...]'", help="name this launch, and no other")
    init.add_argument("--pin", action="store_true", help="run the checks, and list today's failures as known")
    init.add_argument("--force", action="store_true", help="overwrite files that exist")

    report = command("report", "merge stages of one trainer into one certificate, and render it again")
    report.add_argument("reports", nargs="+", type=Path, metavar="REPORT.json")
    report.add_argument("--format", choices=["text", "markdown", "github"], default="text", help="what to print")
    _add_verbose(report)
    _add_out(report)

    diff = command("diff", "what a change broke, mended or stopped claiming; exit status 1 on a regression")
    diff.add_argument("old", type=Path, metavar="OLD.json")
    diff.add_argument("new", type=Path, metavar="NEW.json")

    ci = command("ci", "write the CI stages into a fork")
    ci.add_argument("system", choices=["github", "gitlab", "miles"])
    ci.add_argument("--source", metavar="DIR", default=".", help="the fork (default: this folder)")
    ci.add_argument("--install", metavar="REQUIREMENT", help="how pip gets trainconform (default: its git URL)")
    ci.add_argument("--force", action="store_true", help="overwrite files that exist")
    return parser


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    try:
        args, extra = _parser().parse_known_args(argv)
        if extra:
            raise UsageError(f"unrecognized arguments: {' '.join(extra)} (see `trainconform {args.command} --help`)")
        return args
    except UsageError:
        if argv[:1] == ["run"]:
            # A CI job that goes on to upload the folder must not find the last run's report there.
            lenient = _Parser(add_help=False, allow_abbrev=False)
            _add_out(lenient)
            import_module("trainconform.runner.output").set_aside(lenient.parse_known_args(argv[1:])[0].out)
        raise


def _interrupt(*_: Any) -> None:
    raise KeyboardInterrupt


def main(argv: Sequence[str] | None = None) -> int:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # These signals end a run as Ctrl-C does, so that it still writes its report. Under nohup, SIGHUP stays ignored.
    stop_signals = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    previous_handlers = {number: signal.signal(number, _interrupt) for number in stop_signals}
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        args = _parse(arguments)
        status: int = import_module(f"trainconform.cli.{args.command}").main(args)
    except UsageError as error:
        # The message may echo the arguments, as when a launch lacks its quotes, and those may hold a secret.
        secrets = secrets_in_words(" ".join(arguments).split())
        print(f"trainconform: {plain(hidden(str(error), secrets))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("trainconform: interrupted", file=sys.stderr)
        return _INTERRUPTED
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    return status
