"""Adds LoRA to linear layers, so that the launch laws have a job with LoRA to judge, without a need for peft.

The weights have peft's names, because those are the names by which the suite recognises LoRA's weights.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn


class Lora(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int, alpha: float) -> None:
        super().__init__()
        self.base_layer = layer
        self.scaling = {"default": alpha / rank}
        self.is_on = True
        self.lora_A = nn.Linear(layer.in_features, rank, bias=False)
        self.lora_B = nn.Linear(rank, layer.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self.base_layer(x)
        return out + self.scaling["default"] * self.lora_B(self.lora_A(x)) if self.is_on else out


def add(model: nn.Module, targets: Sequence[str], rank: int, alpha: float) -> None:
    """Freezes the model, and wraps each linear layer whose name ends in one of `targets`."""
    model.requires_grad_(False)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and any(name.endswith(f".{target}") for target in targets):
            parent, _, attribute = name.rpartition(".")
            model.get_submodule(parent).add_module(attribute, Lora(layer, rank, alpha))


def layers(model: nn.Module) -> dict[str, Lora]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Lora)}


@contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """Makes the model compute as its frozen base does, which serves as the reference of the KL term."""
    for layer in layers(model).values():
        layer.is_on = False
    try:
        yield
    finally:
        for layer in layers(model).values():
            layer.is_on = True
