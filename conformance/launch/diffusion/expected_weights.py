"""Follows the weights of an fp32 run from its checkpoint through AdamW's steps, and finds where the job's differ.

That shows weights which change outside the optimizer, and an optimizer that has lost its state.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from trainconform.conformance.judging.tolerance import DRIFTS
from trainconform.conformance.launch.diffusion.readings import Reading
from trainconform.contract.launches import Round, RunSeen, Update
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Step
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.reference.model import merged
from trainconform.reference.update import AdamW

_Tensors = Mapping[str, "torch.Tensor"]
_ROUNDING = 1e-5


def _largest_change(expected: _Tensors, got: _Tensors) -> tuple[float, str]:
    """Returns the largest difference in any element, and the name of the weight that has it."""
    return max(
        (float((got[name].double() - tensor).abs().max().nan_to_num(math.inf)), name)
        for name, tensor in expected.items()
    )


def _evidence(change: float, rounding: float) -> object:
    """Returns what a pin records: the change's size. It names no weight, since Adam moves many equally far."""
    return Deviation([change], rounding, DRIFTS["fp32"]) if change < 1e30 else math.inf


def _changed_before_step(run: RunSeen, step: Step, number: int, previous: _Tensors | None) -> Reading | None:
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
    got = f"before step {number}, {name} is off by {change:.2g}"
    return Reading("weights", "the model", expected, got, evidence=_evidence(change, _ROUNDING))


def _unlike_adamw(step: Step, update: Update, number: int, states: Mapping[str, AdamW]) -> Reading | None:
    """Advances AdamW's `states` by the trainer's own gradient, and compares the weights that result."""
    (group,) = update.groups
    rate = float(group["lr"])
    weights = {name: step.weights.tensors[name].double() for name in step.weights.trainable}
    gradients = step.gradients[0].split([weight.numel() for weight in weights.values()])
    after = dict(weights)
    for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
        if name in update.moved:
            settings = rate, group["betas"], group["eps"], group["weight_decay"]
            after[name] = weight + states[name].change(weight, gradient.view_as(weight), *settings)
    change, name = _largest_change(after, update.after.tensors)
    rounding = 0.01 * rate + 1e-6
    if change <= rounding:
        return None
    expected = "AdamW's, on the gradients so far"
    got = f"step {number} leaves {name} off by {change / (rate or 1):.2g} learning rates"
    return Reading("optimizer", "the update", expected, got, update.line, _evidence(change, rounding))


def unexpected_weights(run: RunSeen) -> Iterator[tuple[Round, int, Reading]]:
    """Yields the rollout, the step's number and a reading, wherever the weights are not as they should be."""
    states: dict[str, AdamW] = defaultdict(AdamW)
    previous = None
    for rollout in run.rounds:
        for number, (step, update) in enumerate(zip(rollout.seen.steps, rollout.updates, strict=True)):
            if reading := _changed_before_step(run, step, number, previous):
                yield rollout, number, reading
            previous = update.after.tensors
            can_be_followed = run.recipe.optimizer == "adamw" and len(update.groups) == 1 and not update.skipped
            if can_be_followed and (reading := _unlike_adamw(step, update, number, states)):
                yield rollout, number, reading
