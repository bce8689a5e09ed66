"""Exports what an adapter needs so that the suite can run a diffusion trainer's whole training script.

The adapter's `launcher()` returns a `Launcher`, which says what the script's options mean and how to shrink them. The
other names stand in for the sampling engine, the reward model and the data. docs/own-sampler.md shows their use.
"""

from trainconform.contract.launcher import ENTRY_POINT, Launcher, Run
from trainconform.contract.launches import Request
from trainconform.contract.recipe import Recipe
from trainconform.fixtures.checkpoints.diffusion.input_images import write_input_image
from trainconform.fixtures.checkpoints.diffusion.labels import HELD_OUT, stored_text
from trainconform.fixtures.checkpoints.diffusion.pictures import planned_rewards
from trainconform.fixtures.samplers.diffusion.engine import Engine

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
    "write_input_image",
]
