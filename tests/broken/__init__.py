"""Holds small, realistic faults that show that the laws can fail. Each is an edit of a correct trainer's source.

Every module of this package has a list `FAULTS`, in which each fault names the laws that must reject it.
"""

import pkgutil
from importlib import import_module
from typing import NamedTuple

from tests.forks import Edit, Fork, honest_fork, write_fork
from trainconform.contract.policies import Policy


class Fault(NamedTuple):
    name: str
    laws: list[str]
    edits: tuple[Edit, ...]
    declared: Policy | None = None
    """With a policy, the edits apply to the trainer in tests/honest, which follows it; otherwise to the reference."""

    def adapter(self, folder):
        if self.declared:
            return honest_fork(folder, [self.declared], *self.edits)
        return Fork(write_fork(folder, *self.edits))


def fault(name, laws, *edits, declared=None):
    """Builds a `Fault` from law ids separated by spaces, and from edits as (module, old text, new text)."""
    return Fault(name, laws.split(), tuple(Edit(*edit) for edit in edits), declared)


def all_faults():
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {planted.name: planted for module in modules for planted in module.FAULTS}
