"""Follows the weights of an fp32 run from its checkpoint through every step, and finds where they go wrong.

Each step must start from the weights that the step before left, which shows weights that change outside the optimizer.
It must end on the weights that AdamW gives for the trainer's own gradients, which shows a wrong optimizer, or one that
has lost its state. `launch.options` and `launch.resume` both use this.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from trainconform.conformance.judging.tolerance import DRIFTS
from trainconform.conformance.launch.diffusion.readings import Reading
from trainconform.contract.launches import Round, RunSeen, Update
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Step
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.reference.model import merged
from trainconform.reference.update import AdamW

_Tensors = Mapping[str, "torch.Tensor"]
# The most by which any element of a weight may change between two steps.
_ROUNDING = 1e-5


class UnexpectedWeights(NamedTuple):
    """An optimizer step that starts from wrong weights, or ends on them."""

    rollout: Round
    step_number: int
    reading: Reading
    """Its `setting` is "weights" if the step starts from wrong weights, and "optimizer" if it ends on them."""


def _largest_change(expected: _Tensors, got: _Tensors) -> tuple[float, str]:
    """Returns the largest difference in any element, and the name of the weight that has it."""
    return max(
        (float((got[name].double() - tensor).abs().max().nan_to_num(math.inf)), name)
        for name, tensor in expected.items()
    )


def _evidence(change: float, rounding: float) -> object:
    """Returns the size of the change, by which a pin recognises this failure.

    It names no weight. Adam moves many weights equally far, so rounding decides which of them is furthest off.
    """
    return Deviation([change], rounding, DRIFTS["fp32"]) if change < 1e30 else math.inf


def _changed_before_step(run: RunSeen, step: Step, step_number: int, previous: _Tensors | None) -> Reading | None:
    """Compares a step's starting weights with those that the `previous` step left, or else with the checkpoint's."""
    current = step.weights.tensors
    expected = "as the step before left them"
    if previous is None:
        expected = "the checkpoint's before the first step"
        change, name = _largest_change(run.checkpoint.tensors, merged(current, run.recipe.lora_scale))
    elif previous.keys() == current.keys():
        change, name = _largest_change(previous, current)
    else:
        change, name = math.inf, "the set of weights"
    if change <= _ROUNDING:
        return None
    got = f"before step {step_number}, {name} is off by {change:.2g}"
    return Reading("weights", "the model", expected, got, evidence=_evidence(change, _ROUNDING))


def _difference_from_adamw(step: Step, update: Update, step_number: int, states: Mapping[str, AdamW]) -> Reading | None:
    """Advances AdamW's `states` by the trainer's own gradient, and compares the weights that result."""
    (group,) = update.groups
    learning_rate = float(group["lr"])
    weights = {name: step.weights.tensors[name].double() for name in step.weights.trainable}
    gradients = step.gradients[0].split([weight.numel() for weight in weights.values()])
    expected_after = dict(weights)
    for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
        if name in update.moved:
            expected_after[name] = weight + states[name].change(
                weight,
                gradient.view_as(weight),
                lr=learning_rate,
                betas=group["betas"],
                eps=group["eps"],
                weight_decay=group["weight_decay"],
            )
    change, name = _largest_change(expected_after, update.after.tensors)
    rounding = 0.01 * learning_rate + 1e-6
    if change <= rounding:
        return None
    expected = "AdamW's, on the gradients so far"
    got = f"step {step_number} leaves {name} off by {change / (learning_rate or 1):.2g} learning rates"
    return Reading("optimizer", "the update", expected, got, update.line, evidence=_evidence(change, rounding))


def unexpected_weights(run: RunSeen) -> Iterator[UnexpectedWeights]:
    """Yields each place in the run where the weights are not as they should be."""
    states: dict[str, AdamW] = defaultdict(AdamW)
    previous = None
    for rollout in run.rounds:
        for step_number, (step, update) in enumerate(zip(rollout.seen.steps, rollout.updates, strict=True)):
            if reading := _changed_before_step(run, step, step_number, previous):
                yield UnexpectedWeights(rollout, step_number, reading)
            previous = update.after.tensors
            can_be_followed = run.recipe.optimizer == "adamw" and len(update.groups) == 1 and not update.skipped
            if can_be_followed and (reading := _difference_from_adamw(step, update, step_number, states)):
                yield UnexpectedWeights(rollout, step_number, reading)
