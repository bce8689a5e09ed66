"""The laws that a trainer is held to. Each is a pytest test, and each contract has one file of them."""

from importlib import import_module
from types import ModuleType

from trainconform.contract.laws import REGISTRY, Law
from trainconform.contract.policies import CONTRACTS


def modules() -> list[ModuleType]:
    """Imports each contract's file, which registers its laws."""
    return [import_module(f"{__name__}.test_{contract}") for contract in CONTRACTS]


def all_laws() -> dict[str, Law]:
    """Returns every law by its id, in the order of the data path."""
    modules()
    order = list(CONTRACTS)
    return {law.id: law for law in sorted(REGISTRY.values(), key=lambda law: order.index(law.contract))}
