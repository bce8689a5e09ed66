"""Z-Image: it takes lists of samples, its time runs from 0 to 1, and its velocity points to the image."""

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
