"""What the diffusion families share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trainconform.contract.data import Text
from trainconform.contract.lazy import torch
from trainconform.contract.observation import MAIN_NETWORK
from trainconform.contract.recipe import Dynamics
from trainconform.reference.model import Model


class Family:
    def time(self, timestep: float, dynamics: Dynamics) -> float:
        """What the model is given for a timestep of the scheduler's."""
        return timestep

    def network(self, timestep: float, dynamics: Dynamics) -> str:
        """Which of the pipeline's networks denoises at this timestep."""
        return MAIN_NETWORK

    def conditioning(self, model: Model, texts: Sequence[Text]) -> dict[str, Any]:
        """The texts have one length, so that there is no padding and no mask."""
        return {"encoder_hidden_states": torch.stack([text.embeds[: text.length] for text in texts])}

    def embedded(self, dynamics: Dynamics, rows: int) -> dict[str, Any]:
        """The settings that the model itself is given."""
        return {}

    def velocity(
        self,
        model: Model,
        latents: torch.Tensor,
        times: Sequence[float],
        texts: Sequence[Text],
        network: str = MAIN_NETWORK,
        dynamics: Dynamics | None = None,
    ) -> torch.Tensor:
        given = {"hidden_states": latents, "timestep": torch.tensor(times, dtype=torch.float64), "return_dict": False}
        given |= self.embedded(dynamics or Dynamics(), len(latents))
        velocity: torch.Tensor = model.call(network, given | self.conditioning(model, texts))[0]
        return velocity
