"""Compares two sets of a diffusion model's weights, and says which set a rollout should have been sampled with.

`launch.weight-sync` compares an engine's weights with the trainer's, and `launch.resume` compares a resumed job's with
those of the job that never stopped.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from trainconform.conformance.judging import tolerance
from trainconform.contract.launches import Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Weights
from trainconform.contract.recipe import Precision
from trainconform.fixtures.sweeps.evidence import Deviation

# The tolerance, as a share of a tensor's largest value. Weights may be sent, and LoRA merged, in the forward's dtype.
_ROUNDING = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 2e-2}


class WrongWeight(NamedTuple):
    """The weight that differs most between two sets of weights."""

    name: str
    error: float
    """The largest difference in any of its elements. It is infinite if the weight is missing, misshapen or NaN."""
    evidence: object
    """The errors of all the weights, by which a pin recognises this failure."""

    def __str__(self) -> str:
        return f"{self.name} is off by {self.error:.2g}"


def furthest_weight(
    got: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor], precision: Precision
) -> WrongWeight | None:
    """Returns the weight that is furthest off and by how much, or None if all are within rounding."""

    def error(name: str) -> float:
        if name not in got or got[name].shape != expected[name].shape:
            return math.inf
        return float((got[name].double() - expected[name]).abs().max().nan_to_num(math.inf, math.inf))

    errors = {name: error(name) for name in expected}
    wrong_names = [
        name
        for name, tensor in expected.items()
        if errors[name] > _ROUNDING[precision] * max(1.0, float(tensor.abs().max()))
    ]
    if not wrong_names:
        return None
    furthest = max(wrong_names, key=errors.__getitem__)
    if math.isinf(errors[furthest]):
        unusable_names = {name for name in wrong_names if math.isinf(errors[name])}
        return WrongWeight(furthest, error=math.inf, evidence=unusable_names)
    all_got, all_expected = (
        torch.cat([side[name].double().flatten() for name in sorted(expected)]) for side in (got, expected)
    )
    relative_errors = (all_got - all_expected) / all_expected.norm()
    evidence = Deviation(
        relative_errors, _ROUNDING[precision], tolerance.DRIFTS[precision], is_coarse=precision != "fp32"
    )
    return WrongWeight(furthest, errors[furthest], evidence)


def samplers_weights(run: RunSeen, rollout: Round) -> Weights:
    """Returns the weights that a rollout should have been sampled with.

    If the job samples with its EMA, the suite cannot compute those weights, and takes the ones that it saw in the
    model. `launch.update` checks that they are an average of the trained weights.
    """
    weights = rollout.seen.weights
    if run.recipe.samples_with_ema and rollout.sampled_on:
        return Weights({**weights.tensors, **rollout.sampled_on.weights}, weights.trainable)
    return weights
