"""Implements the `conditioning` contract, which batches text embeddings into the model's keyword arguments.

A sample must get the same prediction whichever samples share its micro-batch, so all padding is masked. Two model
families are supported: a text with a pooled embedding is taken to be SD3's, and any other to be QwenImage's.
"""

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
    """Returns the arguments from which QwenImage computes the positions of its tokens."""
    lengths = {"txt_seq_lens": [text.length for text in texts]} if _model_takes_lengths() else {}
    return {"img_shapes": [[text.image_shape] for text in texts], **lengths}


def _with_pooled(texts: list[Text]) -> dict[str, Any]:
    """Returns SD3's arguments. Its texts all have one length, and its model takes neither a mask nor a shape."""
    pooled = [text.pooled for text in texts if text.pooled is not None]
    embeds = [text.embeds for text in texts]
    return {"encoder_hidden_states": torch.stack(embeds), "pooled_projections": torch.stack(pooled)}


def model_time(text: Text, timesteps: torch.Tensor, num_train_timesteps: int) -> torch.Tensor:
    """Returns the time that the model takes: from 1 to 0 for QwenImage, and the scheduler's timestep for SD3."""
    return timesteps / num_train_timesteps if text.pooled is None else timesteps


def collate(texts: list[Text]) -> dict[str, Any]:
    """Returns the arguments for a micro-batch of any texts. QwenImage's are padded to the longest, and masked."""
    if texts[0].pooled is not None:
        return _with_pooled(texts)
    if len({text.image_shape for text in texts}) > 1:
        raise ValueError("one micro-batch cannot mix image shapes: the model takes the first for all")
    embeds = pad_sequence([text.embeds[: text.length] for text in texts], batch_first=True)
    lengths = torch.tensor([text.length for text in texts])
    mask = torch.arange(embeds.shape[1]) < lengths[:, None]
    return {"encoder_hidden_states": embeds, "encoder_hidden_states_mask": mask.to(embeds.device), **_shapes(texts)}


def expand(text: Text, copies: int) -> dict[str, Any]:
    """Returns the arguments for a micro-batch whose rows share one text, which needs neither a copy nor a mask."""
    if text.pooled is not None:
        return {name: tensor.expand(copies, *tensor.shape[1:]) for name, tensor in _with_pooled([text]).items()}
    tokens = text.embeds[: text.length]
    return {"encoder_hidden_states": tokens.expand(copies, -1, -1), **_shapes([text] * copies)}
