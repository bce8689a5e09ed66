"""Builds the oracle's arguments for QwenImage and its editing models.

They compute their tokens' positions themselves, and so must be told the shapes of the latent and of any input image.
"""

from collections.abc import Sequence
from typing import Any

from trainconform.contract.data import Text
from trainconform.reference.families.base import Family
from trainconform.reference.families.positions import shapes
from trainconform.reference.model import Model


class QwenImage(Family):
    def conditioning(self, model: Model, texts: Sequence[Text]) -> dict[str, Any]:
        # Old diffusers needs the lengths, and new diffusers rejects them.
        lengths = {"txt_seq_lens": [text.length for text in texts]} if model.takes("txt_seq_lens") else {}
        return super().conditioning(model, texts) | {"img_shapes": list(map(shapes, texts))} | lengths


QWEN_IMAGE = QwenImage(divides_time=True)
