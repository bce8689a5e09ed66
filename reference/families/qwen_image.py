"""QwenImage: time runs from 1 to 0, and positions come from the image's shape."""

from collections.abc import Sequence
from typing import Any

from trainconform.contract.data import Text
from trainconform.contract.recipe import Dynamics
from trainconform.reference.families.base import Family
from trainconform.reference.model import Model


class QwenImage(Family):
    def time(self, timestep: float, dynamics: Dynamics) -> float:
        return timestep / dynamics.num_train_timesteps

    def conditioning(self, model: Model, texts: Sequence[Text]) -> dict[str, Any]:
        # Old diffusers needs the lengths, and new diffusers rejects them.
        lengths = {"txt_seq_lens": [text.length for text in texts]} if model.takes("txt_seq_lens") else {}
        return super().conditioning(model, texts) | {"img_shapes": [[text.image_shape] for text in texts]} | lengths


FAMILY = QwenImage()
