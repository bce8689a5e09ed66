"""`trainconform init` writes a project's settings, with the launches that it finds there.

With those settings a bare `trainconform run` judges the same launches locally and in CI. If no shipped adapter fits the
project, it also writes a skeleton of one.
"""

import os
import shlex
from argparse import Namespace
from pathlib import Path

from trainconform.cli.pinning import pin
from trainconform.cli.scaffold import render, write_files
from trainconform.contract.errors import UsageError
from trainconform.fixtures.adapters import SHIPPED
from trainconform.fixtures.jobs.documented import documented_commands
from trainconform.reports.secrets import HIDDEN, secrets_in_words
from trainconform.reports.terminal import Terminal
from trainconform.runner.discovery import DiscoveredLaunch, discover_launches
from trainconform.runner.journal import Order
from trainconform.runner.settings import Settings, settings_above, settings_in
from trainconform.runner.target import Target, choose_target, existing_folder, located, recognise

_ADAPTER_FILE = "conformance_adapter.py"
# A script is taken for an RL job if it contains all the words of one of these rows.
_SIGNS_OF_A_JOB = (
    (b"GRPOConfig", b".train("),
    (b"RLOOConfig", b".train("),
    (b"transformers", b".generate(", b".backward("),
)


def _scenarios(launches: list[DiscoveredLaunch]) -> list[dict[str, object]]:
    """Returns a scenario for each distinct set of sizes among the launches."""
    by_sizes: dict[str, dict[str, object]] = {}
    for scenario in filter(None, (launch.scenario for launch in launches)):
        fields = scenario.model_dump(by_alias=True, exclude_unset=True)
        by_sizes.setdefault(scenario.model_dump_json(exclude={"name"}), fields)
    return list(by_sizes.values())


def _language_jobs(folder: Path) -> list[str]:
    """Returns the scripts in the folder, or one level below, that train with TRL or sample and train by hand."""
    files = sorted(file for pattern in ("*.py", "[!.]*/*.py") for file in folder.glob(pattern) if file.is_file())
    return [
        str(file.relative_to(folder))
        for file in files
        if not file.name.startswith("test_")
        and any(all(word in file.read_bytes() for word in words) for words in _SIGNS_OF_A_JOB)
    ]


def _relative_launch(launch: str, folder: Path) -> str:
    """Rewrites a launch from the command line, so that its FILE is relative to the folder of the settings."""
    file, *arguments = shlex.split(located(launch, Path.cwd()))
    if HIDDEN in launch or secrets_in_words([file, *arguments]):
        raise UsageError("the launch holds a secret, which does not belong in the settings; pass it in the environment")
    return shlex.join([os.path.relpath(file, folder) if Path(file).is_absolute() else file, *arguments])


def _source(adapter: str | None, folder: Path) -> str | None:
    """Returns the value of the setting `source`, which is "." if the code to judge is in this folder.

    It is None if a shipped adapter is named and the folder is no checkout of its trainer. The installed trainer is then
    judged.
    """
    is_installed = adapter in SHIPPED and adapter != "job" and recognise(folder) != adapter
    return None if is_installed else "."


def _target(adapter: str | None, folder: Path) -> Target:
    """Returns the trainer that the new settings would name, and raises `UsageError` if the adapter does not exist."""
    return choose_target(None, None, Settings(adapter=adapter, source=_source(adapter, folder)), folder)


def _find_launches(adapter: str | None, folder: Path) -> list[DiscoveredLaunch]:
    """Returns a known trainer's own launches, or else the scripts that look like RL jobs and their documented uses."""
    if adapter not in (None, "job"):
        launches = discover_launches(Order(target=_target(adapter, folder), laws=[]))
        return [launch for launch in launches if not launch.is_one_of_too_many]
    scripts = _language_jobs(folder)
    script_paths = {folder / script for script in scripts}
    commands = documented_commands(folder, lambda program: program in script_paths)
    offered = [DiscoveredLaunch(name=command, is_only_offered=True) for command in commands.values()]
    return [DiscoveredLaunch(name=shlex.quote(script)) for script in scripts] + offered


def _relative_adapter(adapter: str, folder: Path) -> str:
    file, _, member = adapter.rpartition(":")
    return f"{os.path.relpath(file, folder)}:{member}" if file.endswith(".py") else adapter


def _print_launches(terminal: Terminal, launches: list[DiscoveredLaunch]) -> None:
    for launch in launches:
        if launch.is_only_offered:
            terminal.say(f"A document gives this launch, which is in the settings as a comment: {launch.name}")
        elif not launch.is_supported:
            terminal.say(f"{launch.name} is not covered: {launch.obstacle}")
        elif launch.obstacle:
            terminal.say(f"Named the launch {launch.name}, which does not start here: {launch.obstacle}")
        else:
            terminal.say(f"Named the launch {launch.name}")


def _write_settings(args: Namespace, folder: Path) -> str:
    """Writes the settings, and returns a sentence on what to do next."""
    existing = None if (folder / "trainconform.toml").exists() else settings_above(folder)
    if existing and (existing.path.parent == folder or not args.force):
        raise UsageError(f"{existing.path} already holds the settings, so nothing was written")
    adapter = _relative_adapter(args.adapter, folder) if args.adapter else recognise(folder)
    if adapter:
        _target(adapter, folder)
    if args.launch:
        launches = [DiscoveredLaunch(name=_relative_launch(launch, folder)) for launch in args.launch]
    else:
        launches = _find_launches(adapter, folder)
    adapter = adapter or ("job" if launches else None)
    settings = render(
        "settings",
        adapter=adapter or f"{_ADAPTER_FILE}:MyTrainer",
        source=_source(adapter, folder),
        # A launch that fails to start is named too, since leaving it out would hide that fault from every run.
        launches=[launch.name for launch in launches if launch.is_supported and not launch.is_only_offered],
        offered=[launch.name for launch in launches if launch.is_only_offered],
        scenarios=_scenarios(launches),
    )
    files = {"trainconform.toml": settings}
    advice = "`trainconform run` now reads these settings. Next: `trainconform ci github --install REQUIREMENT`."
    if adapter is None:
        files[_ADAPTER_FILE] = render("adapter", name=folder.name.encode(errors="replace").decode())
        advice = f"No shipped adapter fits this trainer. Next: fill in {_ADAPTER_FILE}, and `trainconform run`."
    elif adapter == "job" and not args.launch:
        advice = "Next: add each launch's ARGs in trainconform.toml, `trainconform run`, and `trainconform ci github`."
    write_files(folder, files, force=args.force)
    _print_launches(Terminal(), launches)
    return advice


def main(args: Namespace) -> int:
    folder = existing_folder(args.source, Path.cwd())
    if not args.pin:
        Terminal().say(_write_settings(args, folder))
        return 0
    if args.force or args.launch or args.adapter or not settings_in(folder):
        _write_settings(args, folder)
    file = settings_in(folder)
    assert file is not None
    return pin(file)
