"""Runs a model's networks on given weights and in one dtype, and differentiates a loss by those weights.

The oracle must run on whatever weights the trainer had at a step, both in fp64 and in the trainer's dtype, without
touching the trainer's own model. LoRA is merged into the layers that it adapts, so the oracle needs no LoRA library. A
model has several networks if, like Wan 2.2, it uses different ones at different timesteps.
"""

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
_LORA_A, _LORA_B = "lora_A.weight", "lora_B.weight"
_TIME_ARGUMENTS = {"timestep", "t"}


@cache
def parameters_of(forward: Callable[..., Any]) -> tuple[str, ...]:
    """Returns the names of a method's parameters, without `self`."""
    return tuple(inspect.signature(forward).parameters)[1:]


def without_lora(tensors: Mapping[str, Value]) -> dict[str, Value]:
    return {name: tensor for name, tensor in tensors.items() if not name.endswith((_LORA_A, _LORA_B))}


def merged(tensors: Mapping[str, torch.Tensor], lora_scale: float) -> dict[str, torch.Tensor]:
    """Returns the weights with W + scale · B·A in place of each layer that has both LoRA matrices."""
    result = without_lora(tensors)
    for layer in (name.removesuffix(_LORA_A) for name in tensors if name.endswith(_LORA_A)):
        if layer + _LORA_B not in tensors:
            continue
        weight = result[f"{layer}weight"]
        change = tensors[layer + _LORA_B].flatten(1) @ tensors[layer + _LORA_A].flatten(1)
        result[f"{layer}weight"] = weight + lora_scale * change.view_as(weight)
    return result


class Model:
    def __init__(self, architecture: torch.nn.Module, weights: Weights, lora_scale: float = 0.0) -> None:
        """Every network has this `architecture`. It sets the dtype and the device, and its own weights are not used."""
        self._architecture = architecture
        self._any_parameter = next(architecture.parameters())
        self._time_dtype = self._any_parameter.dtype
        tensors = {name: tensor.to(self._any_parameter, copy=True) for name, tensor in weights.tensors.items()}
        self._trainable = [tensors[name].requires_grad_() for name in weights.trainable]
        with torch.enable_grad():
            self._active_weights = _by_network(merged(tensors, lora_scale))
            self._base_weights = _by_network(without_lora(tensors))

    def base(self) -> Model:
        """Returns this model with LoRA switched off."""
        model = copy.copy(self)
        model._active_weights = self._base_weights
        return model

    def with_wide_time(self) -> Model:
        """Returns a copy that is given its timestep in fp32 or wider, whatever its own dtype is."""
        model = copy.copy(self)
        model._time_dtype = torch.promote_types(self._any_parameter.dtype, torch.float32)
        return model

    def takes(self, argument: str) -> bool:
        return argument in parameters_of(type(self._architecture).forward)

    def call(self, network: str, arguments: Mapping[str, Any]) -> Any:
        # `precision.py` imports torch, which must not load until a model is run.
        from trainconform.reference.precision import NoDowncast

        placed = {name: self._placed(value) for name, value in arguments.items()}
        placed |= {
            name: arguments[name].to(self._any_parameter.device, self._time_dtype)
            for name in _TIME_ARGUMENTS & arguments.keys()
        }
        with NoDowncast() if self._any_parameter.dtype == torch.float64 else nullcontext():
            return torch.func.functional_call(
                self._architecture, self._active_weights[network], (), placed, tie_weights=False
            )

    def _placed(self, value: object) -> object:
        """Moves the tensors of an argument to the model's device, and casts those of floats to its dtype."""
        if isinstance(value, list):
            return list(map(self._placed, value))
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(self._any_parameter) if value.is_floating_point() else value.to(self._any_parameter.device)

    def gradient(self, loss: torch.Tensor) -> torch.Tensor:
        """Returns the gradient by the trainable weights, as one fp64 vector on the CPU. The graph is kept."""
        parts = torch.autograd.grad(loss, self._trainable, retain_graph=True, allow_unused=True, materialize_grads=True)
        return torch.cat([part.flatten() for part in parts]).cpu().double()


def _by_network(tensors: Mapping[str, torch.Tensor]) -> dict[str, dict[str, torch.Tensor]]:
    networks: dict[str, dict[str, torch.Tensor]] = {MAIN_NETWORK: {}}
    for name, tensor in tensors.items():
        network, _, name_in_network = name.partition(".")
        networks.setdefault(network, {})[name_in_network] = tensor
    return networks
