"""Builds the oracle's arguments for Stable Diffusion 3.

It takes the scheduler's timestep unscaled, and one pooled embedding of the whole prompt beside those of its tokens.
"""

from collections.abc import Sequence
from typing import Any

from trainconform.contract.data import Text
from trainconform.contract.lazy import torch
from trainconform.reference.families.base import Family
from trainconform.reference.model import Model


class Sd3(Family):
    def conditioning(self, model: Model, texts: Sequence[Text]) -> dict[str, Any]:
        pooled = torch.stack([text.pooled for text in texts if text.pooled is not None])
        return super().conditioning(model, texts) | {"pooled_projections": pooled}


SD3 = Sd3()
