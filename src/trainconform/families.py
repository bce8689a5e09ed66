"""What a file needs that describes a diffusion model family of the user's own."""

from trainconform.fixtures.checkpoints.families.base import Diffusion, Encoder

__all__ = ["Diffusion", "Encoder"]
