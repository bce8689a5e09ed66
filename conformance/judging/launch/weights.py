"""Compares two sets of weights."""

from __future__ import annotations

import math
from collections.abc import Mapping

from trainconform.contract.lazy import torch
from trainconform.contract.recipe import Precision

# Of a tensor's largest value. Weights may travel in the forward's dtype, and LoRA may be merged in it.
_ROUNDING = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 2e-2}


def furthest_weight(
    got: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor], precision: Precision
) -> tuple[str, float] | None:
    """The one that is furthest off, and by how much. None where all are within rounding."""

    def error(name: str) -> float:
        if name not in got or got[name].shape != expected[name].shape:
            return math.inf
        return float((got[name].double() - expected[name]).abs().max().nan_to_num(math.inf))

    errors = {name: error(name) for name in expected}
    wrong = [
        name for name, own in expected.items() if errors[name] > _ROUNDING[precision] * max(1.0, float(own.abs().max()))
    ]
    return max(((name, errors[name]) for name in wrong), key=lambda own: own[1], default=None)


def relative_difference(got: torch.Tensor, expected: torch.Tensor) -> float:
    if got.shape != expected.shape:
        return math.inf
    return float(((got - expected).norm() / expected.norm().clamp(min=1e-30)).nan_to_num(math.inf))
