"""Small, realistic faults: each is an edit of a correct trainer that the named laws must reject.

Every module of this package has a list `FAULTS`.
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
    """With a policy, the edits are of the honest trainer that follows it. Without, of the reference."""

    def adapter(self, folder):
        if self.declared:
            return honest_fork(folder, [self.declared], *self.edits)
        return Fork(write_fork(folder, *self.edits))


def fault(name, laws, *edits, declared=None):
    """`laws` is separated by spaces. Each edit is (module, old text, new text)."""
    return Fault(name, laws.split(), tuple(Edit(*edit) for edit in edits), declared)


def all_faults():
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {own.name: own for module in modules for own in module.FAULTS}
