"""Text embeddings to the model's keyword arguments for one micro-batch."""

import inspect
from functools import cache
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from trainconform.contract.data import Text


@cache
def _model_takes_lengths() -> bool:
    """Old diffusers needs `txt_seq_lens`, and new diffusers rejects it."""
    from diffusers import QwenImageTransformer2DModel

    return "txt_seq_lens" in inspect.signature(QwenImageTransformer2DModel.forward).parameters


def _shapes(texts: list[Text]) -> dict[str, Any]:
    lengths = {"txt_seq_lens": [text.length for text in texts]} if _model_takes_lengths() else {}
    return {"img_shapes": [[text.image_shape] for text in texts], **lengths}


def collate(texts: list[Text]) -> dict[str, Any]:
    if len({text.image_shape for text in texts}) > 1:
        raise ValueError("one micro-batch cannot mix image shapes: the model takes the first for all")
    embeds = pad_sequence([text.embeds[: text.length] for text in texts], batch_first=True)
    lengths = torch.tensor([text.length for text in texts])
    mask = torch.arange(embeds.shape[1]) < lengths[:, None]
    return {"encoder_hidden_states": embeds, "encoder_hidden_states_mask": mask.to(embeds.device), **_shapes(texts)}


def expand(text: Text, copies: int) -> dict[str, Any]:
    """For a micro-batch of one sample: no copy and no mask."""
    tokens = text.embeds[: text.length]
    return {"encoder_hidden_states": tokens.expand(copies, -1, -1), **_shapes([text] * copies)}
