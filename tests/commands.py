"""Runs the command line as a user does."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.warm import run_warm

ROOT = Path(__file__).parent.parent
# Laws of pure-Python code, so that a run starts in a second.
FAST = ["--effort", "quick", "-n", "1", "--select", "schedule.covers,schedule.offsets,schedule.sizes"]
FORK = ["--adapter", "adapter.py:Fork"]
RELATIVE_INDICES = ("schedule", "first = step * pairs_per_step", "first = 0")


class Done:
    def __init__(self, process, cwd):
        self.status, self.out, self.err = process.returncode, process.stdout, process.stderr
        self.folder = Path(cwd, "conformance-report")

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text(encoding="utf-8"))

    @property
    def checks(self):
        return {check["id"]: check for check in self.report["checks"]}

    def ids(self, outcome):
        return {law for law, check in self.checks.items() if check["outcome"] == outcome}

    def __repr__(self):
        return f"exit {self.status}\n{self.out}\n{self.err}"


def command(*arguments):
    return [sys.executable, "-m", "trainconform", *map(str, arguments)]


def trainconform(*arguments, cwd, env=None):
    """Runs the command. With `env`, even an empty one, it and its workers start Python anew, as they do for a user."""
    if env is None and sys.platform == "linux":
        process = run_warm(list(map(str, arguments)), Path(cwd).resolve())
    else:
        environment = os.environ | (env or {})
        process = subprocess.run(command(*arguments), cwd=cwd, env=environment, capture_output=True, encoding="utf-8")
    assert "Traceback" not in process.stderr, process.stderr
    return Done(process, cwd)


def assert_usage_error(done, *words):
    assert done.status == 2, done
    assert done.err.count("\n") == 1, done
    for word in words:
        assert word in done.err


def checkout(name):
    folder = Path(os.environ.get("TRAINCONFORM_CHECKOUTS", "/nonexistent"), name).resolve()
    if not folder.is_dir():
        pytest.skip(f"needs the checkout $TRAINCONFORM_CHECKOUTS/{name}")
    return folder


def checkout_to_launch(name):
    """Returns a diffusion trainer's checkout, or skips the test if the libraries that it imports are missing."""
    if not all(map(find_spec, ["datasets", "einops", "imageio", "ml_collections", "peft"])):
        pytest.skip("needs the diffusion trainers' extras, which `nox -s language_models` installs")
    return checkout(name)


def marked_processes(mark):
    """Returns the live processes that inherited the environment variable TEST_MARK=`mark`."""
    found = []
    for process in psutil.process_iter(["environ", "status", "name"]):
        if (process.info["environ"] or {}).get("TEST_MARK") == mark and process.info["status"] != "zombie":
            found.append(process)
    return found


def git(folder, *steps):
    for step in steps:
        identity = "-c", "user.name=test", "-c", "user.email=test@example.org"
        subprocess.run(["git", *identity, *step.split()], cwd=folder, check=True, capture_output=True)
    return folder


def committed(folder):
    return git(folder, "init -q -b main", "add .", "commit -qm fork")
