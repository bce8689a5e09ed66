"""Flux: time runs from 1 to 0, the guidance scale is an input, and each token is given its position."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from trainconform.contract.data import Text
from trainconform.contract.lazy import torch
from trainconform.contract.recipe import Dynamics
from trainconform.reference.families.sd3 import Sd3
from trainconform.reference.model import Model


class Flux(Sd3):
    def time(self, timestep: float, dynamics: Dynamics) -> float:
        return timestep / dynamics.num_train_timesteps

    def embedded(self, dynamics: Dynamics, rows: int) -> dict[str, Any]:
        return {"guidance": torch.full((rows,), dynamics.guidance_scale, dtype=torch.float64)}

    def conditioning(self, model: Model, texts: Sequence[Text]) -> dict[str, Any]:
        places = torch.tensor(list(product(*map(range, texts[0].image_shape))), dtype=torch.float64)
        return super().conditioning(model, texts) | {"img_ids": places, "txt_ids": torch.zeros(texts[0].length, 3)}


FAMILY = Flux()
