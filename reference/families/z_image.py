"""Z-Image: it takes lists of samples, its time runs from 0 to 1, and its velocity points to the image."""

from __future__ import annotations

from collections.abc import Sequence

from trainconform.contract.data import Text
from trainconform.contract.lazy import torch
from trainconform.contract.observation import MAIN_NETWORK
from trainconform.contract.recipe import Dynamics
from trainconform.reference.families.base import Family
from trainconform.reference.model import Model


class ZImage(Family):
    def velocity(
        self,
        model: Model,
        latents: torch.Tensor,
        times: Sequence[float],
        texts: Sequence[Text],
        network: str = MAIN_NETWORK,
        dynamics: Dynamics | None = None,
    ) -> torch.Tensor:
        arguments = {
            "x": [latent[:, None] for latent in latents],
            "t": 1 - torch.tensor(times, dtype=torch.float64),
            "cap_feats": [text.embeds[: text.length] for text in texts],
        }
        return -torch.stack(model.call(network, arguments | {"return_dict": False})[0])[:, :, 0]


Z_IMAGE = ZImage(divides_time=True)
