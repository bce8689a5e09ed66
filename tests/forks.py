"""Edited copies of the reference trainer, as a team's fork would be."""

from pathlib import Path
from typing import NamedTuple

import trainconform.reference.trainer
from trainconform.adapters import Reference
from trainconform.conformance import all_laws
from trainconform.fixtures.engine.examination import Examination
from trainconform.fixtures.engine.probe import Options

ORIGINAL = trainconform.reference.trainer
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


def write_fork(folder, *edits):
    """The trainer, and `adapter.py:Fork` beside it."""
    (folder / PACKAGE).mkdir(parents=True)
    sources = {file.stem: file.read_text(encoding="utf-8") for file in Path(ORIGINAL.__file__).parent.glob("*.py")}
    for module, old, new in edits:
        assert sources[module].count(old) == 1, f"{module}.py has {sources[module].count(old)} of {old!r}"
        sources[module] = sources[module].replace(old, new)
    for module, source in sources.items():
        (folder / PACKAGE / f"{module}.py").write_text(source.replace(ORIGINAL.__name__, PACKAGE), encoding="utf-8")
    (folder / "adapter.py").write_text(ADAPTER)
    return folder


def examine(adapter, *wanted, effort="quick", **options):
    """The checks of these laws and contracts (all, if none), by id, run in this process."""
    laws = [law for law in all_laws().values() if not wanted or law.id in wanted or law.contract in wanted]
    examination = Examination(
        adapter, Options(effort=effort, may_fork=True, **options), selected=[law.id for law in laws]
    )
    return {law.id: examination.check(law) for law in laws}


def with_outcome(checks, *outcomes):
    return {check.id for check in checks.values() if check.outcome in outcomes}
