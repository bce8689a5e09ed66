"""How to call each model family on one sample. A family is the file of its name."""

from importlib import import_module

from trainconform.reference.families.base import Family


def family(name: str) -> Family:
    found: Family = import_module(f"{__name__}.{name.replace('-', '_')}").FAMILY
    return found
