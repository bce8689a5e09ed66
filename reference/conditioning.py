"""What conditioning means: one sample at a time, with no padding and no mask."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any

from trainconform.contract.data import Text
from trainconform.contract.lazy import torch


def mask(lengths: Sequence[int], width: int) -> list[list[bool]]:
    return [[position < length for position in range(width)] for length in lengths]


@cache
def parameters_of(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def velocity(model: torch.nn.Module, latent: torch.Tensor, time: float, text: Text) -> torch.Tensor:
    """The forward of one pair alone, in the model's dtype. `time` runs from 1 to 0."""
    from trainconform.reference.precision import NoDowncast

    weight = next(model.parameters())
    lengths = {"txt_seq_lens": [text.length]} if "txt_seq_lens" in parameters_of(type(model).forward) else {}
    with NoDowncast() if weight.dtype == torch.float64 else nullcontext():
        output: torch.Tensor = model(
            hidden_states=latent[None].to(weight),
            timestep=weight.new_tensor([time]),
            encoder_hidden_states=text.embeds[None, : text.length].to(weight),
            img_shapes=[[text.image_shape]],
            return_dict=False,
            **lengths,
        )[0]
    return output[0]
