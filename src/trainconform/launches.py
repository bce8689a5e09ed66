"""What an adapter needs for the launch contract."""

from trainconform.contract.launcher import ENTRY_POINT, Launcher, Run
from trainconform.contract.launches import Request
from trainconform.contract.recipe import Recipe
from trainconform.fixtures.launching.engine import Engine
from trainconform.fixtures.launching.labels import HELD_OUT, planned_rewards, stored_text

__all__ = [
    "ENTRY_POINT",
    "HELD_OUT",
    "Engine",
    "Launcher",
    "Recipe",
    "Request",
    "Run",
    "planned_rewards",
    "stored_text",
]
