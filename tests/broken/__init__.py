"""Small, realistic faults: each is an edit of the reference trainer that the named laws must reject.

Every module of this package has a list `FAULTS`.
"""

import pkgutil
from importlib import import_module
from typing import NamedTuple

from tests.forks import Edit


class Fault(NamedTuple):
    name: str
    laws: list[str]
    edits: tuple[Edit, ...]


def fault(name, laws, *edits):
    """`laws` is separated by spaces. Each edit is (module, old text, new text)."""
    return Fault(name, laws.split(), tuple(Edit(*edit) for edit in edits))


def all_faults():
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return {own.name: own for module in modules for own in module.FAULTS}
