"""Defines `Family`, which builds the arguments of a diffusion model's forward. Each model family subclasses it.

The oracle predicts every velocity through it, so the code for log-probs and gradients need not know the family.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from trainconform.contract.data import Text
from trainconform.contract.lazy import torch
from trainconform.contract.observation import MAIN_NETWORK
from trainconform.contract.recipe import Dynamics
from trainconform.reference.model import Model


def _batched(rows: Sequence[Any]) -> Any:
    """Joins rows into a batch. Each row is a tensor or a list, with a first axis of length 1."""
    return torch.cat(list(rows)) if isinstance(rows[0], torch.Tensor) else list(chain.from_iterable(rows))


class Family:
    """Calls one family's model.

    An argument that this class does not know how to build is copied from the forward that drew the sample.
    """

    def __init__(self, *, divides_time: bool = False, mask_argument: str = "") -> None:
        """With `divides_time`, the model's time runs from 1 to 0. A `mask_argument` is given a mask of all ones."""
        self._divides_time, self._mask_argument = divides_time, mask_argument

    def time(self, timestep: float, dynamics: Dynamics) -> float:
        """Returns the time that the model is given for a timestep of the scheduler."""
        return timestep / dynamics.num_train_timesteps if self._divides_time else timestep

    def network(self, timestep: float, dynamics: Dynamics) -> str:
        """Returns the name of the pipeline's network that denoises at this timestep."""
        return MAIN_NETWORK

    def conditioning(self, model: Model, texts: Sequence[Text]) -> dict[str, Any]:
        """Returns the model's arguments for these texts. They must have one length, so that there is no padding."""
        embeds = torch.stack([text.embeds[: text.length] for text in texts])
        mask = {self._mask_argument: torch.ones(embeds.shape[:2], dtype=torch.long)} if self._mask_argument else {}
        per_row = {name: _batched([text.of_its_row[name] for text in texts]) for name in texts[0].of_its_row}
        return {**texts[0].of_its_batch, **per_row, **mask, "encoder_hidden_states": embeds}

    def embedded(self, dynamics: Dynamics, rows: int) -> dict[str, Any]:
        """Returns the sampling settings that the model takes as arguments, such as Flux's guidance scale."""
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
        """Runs the model without guidance."""
        arguments = self._arguments(model, latents, times, texts, dynamics or Dynamics())
        return self._velocity_in(model.call(network, {"return_dict": False} | arguments)[0], latents)

    def _arguments(
        self, model: Model, latents: torch.Tensor, times: Sequence[float], texts: Sequence[Text], dynamics: Dynamics
    ) -> dict[str, Any]:
        """Builds the forward's arguments. A sample's input image follows its latent, as further tokens or channels."""
        images = [text.image for text in texts if text.image is not None]
        joined = torch.cat([latents, torch.stack(images).to(latents)], dim=1) if images else latents
        arguments = {"hidden_states": joined, "timestep": torch.tensor(times, dtype=torch.float64)}
        return arguments | self.conditioning(model, texts) | self.embedded(dynamics, len(latents))

    def _velocity_in(self, output: Any, latents: torch.Tensor) -> torch.Tensor:
        """Extracts the latents' velocities from the model's output, which may also cover the input images."""
        velocity: torch.Tensor = output[:, : latents.shape[1]]
        return velocity
