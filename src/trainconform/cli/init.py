"""`trainconform init`"""

from argparse import Namespace
from pathlib import Path

from trainconform.cli.scaffold import render, write_files
from trainconform.contract.errors import UsageError
from trainconform.reports.terminal import Terminal
from trainconform.runner.settings import SettingsFile
from trainconform.runner.target import existing_folder, recognise

_ADAPTER_FILE = "conformance_adapter.py"


def main(args: Namespace) -> int:
    folder = existing_folder(args.source, Path.cwd())
    pyproject = folder / "pyproject.toml"
    if pyproject.is_file() and SettingsFile(pyproject).table() is not None:
        raise UsageError(f"{pyproject} already holds the settings, so nothing was written")
    known = recognise(folder)
    files = {"trainconform.toml": render("settings", adapter=known or f"{_ADAPTER_FILE}:MyTrainer")}
    if known:
        advice = f"This is a fork of {known}. Next, in it: `trainconform run`, and then `trainconform ci github`."
    else:
        files[_ADAPTER_FILE] = render("adapter", name=folder.name.encode(errors="replace").decode())
        advice = f"No shipped adapter fits this trainer. Next: fill in {_ADAPTER_FILE}, and `trainconform run`."
    write_files(folder, files, force=args.force)
    Terminal().say(advice)
    return 0
