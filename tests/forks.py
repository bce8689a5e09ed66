"""Writes edited copies of the correct trainers and the examples, which stand for a team's fork, and runs laws."""

import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest

import trainconform.reference.trainer
from tests import honest
from tests.honest.adapter import Honest
from trainconform import policies
from trainconform.adapters import Reference
from trainconform.conformance import all_laws
from trainconform.fixtures.sweeps.examination import Examination
from trainconform.fixtures.sweeps.probe import Options

OF_LANGUAGE_JOBS = {f"launch.{law}" for law in ("prompt", "same-tokens", "rewards", "reference", "update")}
# The one needs --against, and the other a file of the user's. Each has a file of tests, with faults that it rejects.
ONLY_ON_REQUEST = {"launch.unchanged", "launch.own-laws"}
ORIGINAL = trainconform.reference.trainer
FILES = [file for file in Path(ORIGINAL.__file__).parent.iterdir() if file.suffix in (".py", ".sh")]
EXAMPLES = Path(__file__).parent.parent / "examples"
PACKAGE = "forked_trainer"
ADAPTER = f"""
from trainconform.adapters import Reference


class Fork(Reference):
    name = "fork"
    packages = ["{PACKAGE}"]
"""


class Edit(NamedTuple):
    module: str
    old: str
    new: str


class Fork(Reference):
    packages = (PACKAGE,)


class Sd3Fork(Fork):
    policies = tuple(kind(family="sd3") for kind in (policies.Conditioning, policies.Guidance, policies.Gradient))


class HonestFork(Honest):
    packages = (PACKAGE,)


def _write_copy(folder, original, files, edits):
    (folder / PACKAGE).mkdir(parents=True)
    sources = {file.stem: file.read_text(encoding="utf-8") for file in files}
    for module, old, new in edits:
        assert sources[module].count(old) == 1, f"{module} has {sources[module].count(old)} of {old!r}"
        sources[module] = sources[module].replace(old, new)
    for file in files:
        source = sources[file.stem].replace(original.__name__, PACKAGE)
        (folder / PACKAGE / file.name).write_text(source, encoding="utf-8")


def write_fork(folder, *edits):
    """Writes an edited copy of the reference trainer, with the adapter `adapter.py:Fork` beside it."""
    _write_copy(folder, ORIGINAL, FILES, edits)
    (folder / "adapter.py").write_text(ADAPTER)
    return folder


def _edit(file, old, new):
    source = file.read_text(encoding="utf-8")
    assert source.count(old) == 1, f"{file.name} has {source.count(old)} of {old!r}"
    file.write_text(source.replace(old, new), encoding="utf-8")


def edit_fork(folder, *edits):
    for module, old, new in edits:
        _edit(folder / PACKAGE / f"{module}.py", old, new)
    return folder


def edited_example(example, folder, *edits):
    shutil.copytree(EXAMPLES / example, folder)
    for name, old, new in edits:
        _edit(folder / name, old, new)
    return folder


def example_fixture(example):
    """Returns a fixture that gives a function, which copies the example with edits (file, old, new) into a folder."""

    @pytest.fixture
    def toy(tmp_path):
        return partial(edited_example, example, tmp_path / "toy")

    return toy


def claiming(folder, *contracts):
    """Makes `adapter.py:Fork` claim only these contracts."""
    (folder / "adapter.py").write_text(f"{ADAPTER}    contracts = {list(contracts)}\n")
    return folder


def honest_fork(folder, declared, *edits):
    """Writes an edited copy of the trainer in tests/honest, and returns its adapter with the `declared` policies."""
    files = [Path(honest.__file__).with_name(f"{name}.py") for name in ("__init__", "data", "model")]
    _write_copy(folder, honest, files, edits)
    return HonestFork(declared, source=folder)


def examine(adapter, *wanted, effort="quick", **options):
    """Runs the wanted laws and contracts (all, if none is named) in this process, and returns their checks by id."""
    laws = [law for law in all_laws().values() if not wanted or law.id in wanted or law.contract in wanted]
    examination = Examination(
        adapter, Options(effort=effort, may_fork=True, **options), selected=[law.id for law in laws]
    )
    return {law.id: examination.check(law) for law in laws}


def with_outcome(checks, *outcomes):
    return {check.id for check in checks.values() if check.outcome in outcomes}
