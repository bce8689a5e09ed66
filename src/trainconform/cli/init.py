"""`trainconform init`"""

import shlex
from argparse import Namespace
from pathlib import Path

from trainconform.cli.pinning import pin
from trainconform.cli.scaffold import render, write_files
from trainconform.contract.errors import UsageError
from trainconform.fixtures.jobs.documented import documented_commands
from trainconform.reports.terminal import Terminal
from trainconform.runner.journal import Order
from trainconform.runner.settings import settings_above, settings_in
from trainconform.runner.survey import Surveyed, survey_in_child
from trainconform.runner.target import Target, existing_folder, recognise

_ADAPTER_FILE = "conformance_adapter.py"
_SIGNS_OF_A_JOB = (
    (b"GRPOConfig", b".train("),
    (b"RLOOConfig", b".train("),
    (b"transformers", b".generate(", b".backward("),
)


def _scenarios(found: list[Surveyed]) -> list[dict[str, object]]:
    """One for each set of sizes."""
    by_sizes: dict[str, dict[str, object]] = {}
    for scenario in filter(None, (own.scenario for own in found)):
        fields = scenario.model_dump(by_alias=True, exclude_unset=True)
        by_sizes.setdefault(scenario.model_dump_json(exclude={"name"}), fields)
    return list(by_sizes.values())


def _language_jobs(folder: Path) -> list[str]:
    """The scripts at the top of the folder, and one level below, that train with TRL or sample and train by hand."""
    files = sorted(file for pattern in ("*.py", "[!.]*/*.py") for file in folder.glob(pattern) if file.is_file())
    return [
        str(file.relative_to(folder))
        for file in files
        if not file.name.startswith("test_")
        and any(all(word in file.read_bytes() for word in words) for words in _SIGNS_OF_A_JOB)
    ]


def main(args: Namespace) -> int:
    folder = existing_folder(args.source, Path.cwd())
    if not (args.pin and settings_in(folder)) or args.force:
        _write(folder, force=args.force)
    file = settings_in(folder)
    return pin(file) if args.pin and file else 0


def _write(folder: Path, *, force: bool) -> None:
    other = None if (folder / "trainconform.toml").exists() else settings_above(folder)
    if other and (other.path.parent == folder or not force):
        raise UsageError(f"{other.path} already holds the settings, so nothing was written")
    known = recognise(folder)
    found: list[Surveyed] = []
    if known:
        found = survey_in_child(Order(target=Target(adapter=known, source=folder, base=folder), laws=[]))
    elif jobs := _language_jobs(folder):
        known, commands = "job", documented_commands(folder, {folder / script for script in jobs}.__contains__)
        found = [Surveyed(name=shlex.quote(script)) for script in jobs]
        found += [Surveyed(name=command, is_only_offered=True) for command in commands.values()]
    offered = [launch.name for launch in found if launch.is_only_offered]
    found = [launch for launch in found if not launch.is_only_offered]
    # A broken launch is named too, or the settings would be what hides it.
    launches = [launch.name for launch in found if launch.is_supported]
    adapter = known or f"{_ADAPTER_FILE}:MyTrainer"
    settings = render("settings", adapter=adapter, launches=launches, offered=offered, scenarios=_scenarios(found))
    files = {"trainconform.toml": settings}
    if known == "job":
        advice = "Next: add each launch's ARGs in trainconform.toml, `trainconform run`, and `trainconform ci github`."
    elif known:
        advice = f"This is a fork of {known}. Next, in it: `trainconform run`, and then `trainconform ci github`."
    else:
        files[_ADAPTER_FILE] = render("adapter", name=folder.name.encode(errors="replace").decode())
        advice = f"No shipped adapter fits this trainer. Next: fill in {_ADAPTER_FILE}, and `trainconform run`."
    write_files(folder, files, force=force)
    for launch in found:
        if not launch.is_supported:
            Terminal().say(f"{launch.name} is not covered: {launch.obstacle}")
        else:
            trouble = launch.obstacle and f", which does not start here: {launch.obstacle}"
            Terminal().say(f"Named the launch {launch.name}{trouble}")
    for command in offered:
        Terminal().say(f"A document gives this launch, which is in the settings as a comment: {command}")
    Terminal().say(advice)
