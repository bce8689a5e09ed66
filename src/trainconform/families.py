"""Exports the classes with which users describe a diffusion model family that the suite does not have.

The suite runs a launch on a tiny version of its model, so it must know how to build one. The setting `job.family` names
the file with that description, and docs/model-families.md shows how to write it.
"""

from trainconform.fixtures.checkpoints.families.base import Diffusion, Encoder

__all__ = ["Diffusion", "Encoder"]
