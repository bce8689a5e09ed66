"""Builds the oracle's arguments for Z-Image, and converts its output to the convention of the other families.

Z-Image takes lists of samples in place of batched tensors. Its time runs from 0 (noise) to 1 (image), and its velocity
points towards the image. Both are the reverse of what the oracle's SDE step assumes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainconform.contract.data import Text
from trainconform.contract.lazy import torch
from trainconform.contract.recipe import Dynamics
from trainconform.reference.families.base import Family
from trainconform.reference.model import Model


class ZImage(Family):
    def _arguments(
        self, model: Model, latents: torch.Tensor, times: Sequence[float], texts: Sequence[Text], dynamics: Dynamics
    ) -> dict[str, Any]:
        return {
            "x": [latent[:, None] for latent in latents],
            "t": 1 - torch.tensor(times, dtype=torch.float64),
            "cap_feats": [text.embeds[: text.length] for text in texts],
        }

    def _velocity_in(self, output: Any, latents: torch.Tensor) -> torch.Tensor:
        return -torch.stack(output)[:, :, 0]


Z_IMAGE = ZImage(divides_time=True)
