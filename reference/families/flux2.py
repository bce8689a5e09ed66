"""Builds the oracle's arguments for FLUX.2 and its klein models.

A token's position has four axes: frame, row and column for an image token, and an index for a text token. FLUX.2 takes
the guidance scale as an input, as Flux does, and the klein models do not.
"""

from collections.abc import Sequence
from typing import Any

from trainconform.contract.data import Text
from trainconform.contract.lazy import torch
from trainconform.contract.recipe import Dynamics
from trainconform.reference.families.base import Family
from trainconform.reference.families.flux import FLUX
from trainconform.reference.families.positions import places
from trainconform.reference.model import Model


class Flux2Klein(Family):
    def conditioning(self, model: Model, texts: Sequence[Text]) -> dict[str, Any]:
        image_positions = [(*place, 0) for place in places(texts[0], frame_of_the_image=10)]
        text_positions = [(0, 0, 0, token) for token in range(texts[0].length)]
        positions = {"img_ids": torch.tensor(image_positions), "txt_ids": torch.tensor(text_positions)}
        return super().conditioning(model, texts) | positions


class Flux2(Flux2Klein):
    def embedded(self, dynamics: Dynamics, rows: int) -> dict[str, Any]:
        return FLUX.embedded(dynamics, rows)


FLUX2, FLUX2_KLEIN = Flux2(divides_time=True), Flux2Klein(divides_time=True)
