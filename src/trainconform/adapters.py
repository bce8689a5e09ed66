"""Exports the adapters that ship with the suite, each of which drives one known trainer.

The owner of a fork subclasses one to follow what the fork has changed, or returns one from the `trainer` fixture that
`trainconform.suite` needs.
"""

from trainconform.fixtures.adapters.dance_grpo import DanceGrpo
from trainconform.fixtures.adapters.fastvideo import FastVideo
from trainconform.fixtures.adapters.flow_factory import FlowFactory
from trainconform.fixtures.adapters.flow_grpo import FlowGrpo
from trainconform.fixtures.adapters.miles import Miles
from trainconform.fixtures.adapters.miles_diffusion import MilesDiffusion
from trainconform.fixtures.adapters.reference import Reference
from trainconform.fixtures.adapters.slime import Slime
from trainconform.fixtures.adapters.trl import Trl
from trainconform.fixtures.adapters.verl import Verl

__all__ = [
    "DanceGrpo",
    "FastVideo",
    "FlowFactory",
    "FlowGrpo",
    "Miles",
    "MilesDiffusion",
    "Reference",
    "Slime",
    "Trl",
    "Verl",
]
