"""Builds the oracle's arguments for Flux and Flux Kontext.

Beside SD3's arguments, they take the guidance scale as an input, and a position for each text and image token.
"""

from collections.abc import Sequence
from typing import Any

from trainconform.contract.data import Text
from trainconform.contract.lazy import torch
from trainconform.contract.recipe import Dynamics
from trainconform.reference.families.positions import places
from trainconform.reference.families.sd3 import Sd3
from trainconform.reference.model import Model


class Flux(Sd3):
    def embedded(self, dynamics: Dynamics, rows: int) -> dict[str, Any]:
        return {"guidance": torch.full((rows,), dynamics.guidance_scale, dtype=torch.float64)}

    def conditioning(self, model: Model, texts: Sequence[Text]) -> dict[str, Any]:
        image_positions = torch.tensor(places(texts[0], frame_of_the_image=1), dtype=torch.float64)
        return super().conditioning(model, texts) | {
            "img_ids": image_positions,
            "txt_ids": torch.zeros(texts[0].length, 3),
        }


FLUX = Flux(divides_time=True)
