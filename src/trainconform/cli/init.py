"""`trainconform init`"""

from argparse import Namespace
from pathlib import Path

from trainconform.cli.scaffold import render, write_files
from trainconform.contract.errors import UsageError
from trainconform.reports.terminal import Terminal
from trainconform.runner.settings import settings_above
from trainconform.runner.target import existing_folder, recognise

_ADAPTER_FILE = "conformance_adapter.py"


def main(args: Namespace) -> int:
    folder = existing_folder(args.source, Path.cwd())
    other = None if (folder / "trainconform.toml").exists() else settings_above(folder)
    if other and (other.path.parent == folder or not args.force):
        raise UsageError(f"{other.path} already holds the settings, so nothing was written")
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
