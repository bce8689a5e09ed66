"""The checks: pytest tests, one file for each contract."""

from importlib import import_module
from types import ModuleType

from trainconform.contract.laws import REGISTRY, Law
from trainconform.contract.policies import CONTRACTS


def modules() -> list[ModuleType]:
    return [import_module(f"{__name__}.test_{contract}") for contract in CONTRACTS]


def all_laws() -> dict[str, Law]:
    """By id, in the order of the data path."""
    modules()
    order = list(CONTRACTS)
    return {law.id: law for law in sorted(REGISTRY.values(), key=lambda law: order.index(law.contract))}
