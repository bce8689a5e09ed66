"""A family's networks on given weights, in one dtype, with LoRA as the sum that it stands for."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any, TypeVar

from trainconform.contract.lazy import torch
from trainconform.contract.observation import MAIN_NETWORK, Weights

Value = TypeVar("Value")
_DOWN, _UP = "lora_A.weight", "lora_B.weight"
_TIMES = {"timestep", "t"}


@cache
def parameters_of(forward: Callable[..., Any]) -> tuple[str, ...]:
    """The names after `self`."""
    return tuple(inspect.signature(forward).parameters)[1:]


def without_lora(tensors: Mapping[str, Value]) -> dict[str, Value]:
    return {name: tensor for name, tensor in tensors.items() if not name.endswith((_DOWN, _UP))}


def merged(tensors: Mapping[str, torch.Tensor], lora_scale: float) -> dict[str, torch.Tensor]:
    """W + scale · B·A for each LoRA layer that has both."""
    result = without_lora(tensors)
    for layer in (name.removesuffix(_DOWN) for name in tensors if name.endswith(_DOWN)):
        if layer + _UP not in tensors:
            continue
        weight, change = result[f"{layer}weight"], tensors[layer + _UP].flatten(1) @ tensors[layer + _DOWN].flatten(1)
        result[f"{layer}weight"] = weight + lora_scale * change.view_as(weight)
    return result


class Model:
    def __init__(self, architecture: torch.nn.Module, weights: Weights, lora_scale: float = 0.0) -> None:
        """Every network has this `architecture`, which gives the dtype and the device, and none of the weights."""
        self._architecture, self._like = architecture, next(architecture.parameters())
        self._time_dtype = self._like.dtype
        tensors = {name: tensor.to(self._like, copy=True) for name, tensor in weights.tensors.items()}
        self._trainable = [tensors[name].requires_grad_() for name in weights.trainable]
        with torch.enable_grad():
            self._in_use, self._base = _by_network(merged(tensors, lora_scale)), _by_network(without_lora(tensors))

    def base(self) -> Model:
        """With LoRA switched off."""
        other = copy.copy(self)
        other._in_use = self._base
        return other

    def with_wide_time(self) -> Model:
        """It is given its timestep in no less than fp32."""
        other = copy.copy(self)
        other._time_dtype = torch.promote_types(self._like.dtype, torch.float32)
        return other

    def takes(self, argument: str) -> bool:
        return argument in parameters_of(type(self._architecture).forward)

    def call(self, network: str, arguments: Mapping[str, Any]) -> Any:
        from trainconform.reference.precision import NoDowncast

        placed = {name: self._placed(value) for name, value in arguments.items()}
        placed |= {name: arguments[name].to(self._like.device, self._time_dtype) for name in _TIMES & arguments.keys()}
        with NoDowncast() if self._like.dtype == torch.float64 else nullcontext():
            return torch.func.functional_call(self._architecture, self._in_use[network], (), placed, tie_weights=False)

    def _placed(self, value: object) -> object:
        if isinstance(value, list):
            return list(map(self._placed, value))
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(self._like) if value.is_floating_point() else value.to(self._like.device)

    def gradient(self, loss: torch.Tensor) -> torch.Tensor:
        """Over the trainable weights, as one fp64 vector on the CPU. The loss can be differentiated again."""
        parts = torch.autograd.grad(loss, self._trainable, retain_graph=True, allow_unused=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts]).cpu().double()


def _by_network(tensors: Mapping[str, torch.Tensor]) -> dict[str, dict[str, torch.Tensor]]:
    networks: dict[str, dict[str, torch.Tensor]] = {MAIN_NETWORK: {}}
    for name, tensor in tensors.items():
        network, _, within = name.partition(".")
        networks.setdefault(network, {})[within] = tensor
    return networks
