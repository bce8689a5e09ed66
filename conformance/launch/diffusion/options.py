"""Compares what reached the sampler, the LoRA layers, the optimizer and FSDP with what the options say."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields
from typing import NamedTuple

from trainconform.conformance.judging.tolerance import DRIFTS
from trainconform.contract.launches import Round, RunSeen, Update
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Line, Step
from trainconform.contract.policies import Sde
from trainconform.contract.recipe import Dynamics, Recipe, Sampling
from trainconform.fixtures.checkpoints.families.base import dtype_of
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.reference.model import merged, without_lora
from trainconform.reference.update import AdamW

_ADAM_SETTINGS = ("lr", "betas", "eps", "weight_decay")


class Reached(NamedTuple):
    """A setting, and the value that was seen of it at one place."""

    setting: str
    place: str
    expected: object
    got: object
    line: Line | None = None
    evidence: object = None
    """What a pin records in place of `got`, if that is a sentence that may be reworded."""

    @property
    def holds(self) -> bool:
        if isinstance(self.expected, float | int) and isinstance(self.got, float | int):
            return math.isclose(self.expected, self.got, rel_tol=1e-6)
        return self.expected == self.got


def _at_most(setting: str, place: str, most: int, got: int, line: Line | None) -> Reached:
    return Reached(setting, place, most, max(most, got), line)


def sampler(run: RunSeen, rollout: Round) -> Iterator[Reached]:
    recipe, policy, place = run.recipe, run.declared.policy(Sde), "the sampler"
    for request, *_, line in rollout.served:
        stated = [field.name for field in fields(Sampling) if getattr(recipe, field.name) is not None]
        for setting in (*(field.name for field in fields(Dynamics)), *stated):
            yield Reached(setting, place, getattr(recipe, setting), getattr(request, setting), line)
        yield Reached("sde.kernel", place, policy.kernel, request.kernel, line)
        if request.variance:
            yield Reached("sde.variance", place, "in" if policy.divides else "out", request.variance, line)
        if policy.kernel != "cps":
            yield Reached("sde.constant", place, policy.constant, request.constant, line)
        if recipe.request_size:
            yield _at_most("request_size", place, recipe.request_size, len(request.seeds), line)
        steps = list(range(request.denoising_steps) if request.sde_steps is None else request.sde_steps)
        yield from window(recipe, steps, line)


def window(recipe: Recipe, steps: list[int], line: Line | None) -> Iterator[Reached]:
    """Checks which denoising steps draw noise. The last steps, if they are not trained on, need not draw any."""
    if not recipe.pairs_per_sample - recipe.skipped_last <= len(set(steps)) == len(steps) <= recipe.pairs_per_sample:
        yield Reached("sde_window", "the sampler", f"{recipe.pairs_per_sample} steps", f"steps {steps}", line, steps)
    if recipe.sde_candidates is not None and not set(steps) <= set(recipe.sde_candidates):
        expected = f"among {list(recipe.sde_candidates)}"
        yield Reached("sde_candidates", "the sampler", expected, f"steps {steps}", line, steps)


def lora(run: RunSeen, step: Step, update: Update) -> Iterator[Reached]:
    recipe, tensors, place = run.recipe, step.weights.tensors, "the LoRA layers"
    downs = {name.removesuffix(".lora_A.weight"): tensor for name, tensor in tensors.items() if ".lora_A." in name}
    for rank in {len(down) for down in downs.values()} or {0}:
        yield Reached("lora_rank", place, recipe.lora_rank, rank)
    for scale in update.lora_scales:
        yield Reached("lora_alpha", place, recipe.lora_alpha, scale * recipe.lora_rank)
    networks = {name.partition(".")[0] for name in step.weights.trainable}
    layers = {name.removesuffix(".weight") for name in run.checkpoint.tensors if name.partition(".")[0] in networks}
    if recipe.lora_rank and recipe.lora_targets is not None:
        wanted = {layer for layer in layers if layer.endswith(tuple(f".{target}" for target in recipe.lora_targets))}
        for layer in sorted(wanted ^ downs.keys()):
            expected = f"{layer} {'with' if layer in wanted else 'without'} LoRA"
            yield Reached("lora_targets", place, expected, "it is not", evidence=layer)
    if recipe.lora_rank:
        for name in sorted(set(step.weights.trainable) ^ (tensors.keys() - without_lora(tensors).keys())):
            expected = "LoRA's weights are trained, and no others"
            yield Reached("lora_rank", place, expected, f"not so for {name}", evidence=name)


def optimizer(run: RunSeen, update: Update) -> Iterator[Reached]:
    recipe, place, line = run.recipe, "the optimizer", update.line
    for setting, config, asked, got in update.overruled:
        yield Reached(setting, config, asked, got, line)
    for name in sorted(update.left_out):
        yield Reached("optimizer", place, "it holds every trainable weight", f"it lacks {name}", line, name)
    for group in update.groups:
        decouples = update.optimizer == "AdamW" or group.get("decoupled_weight_decay") or not group.get("weight_decay")
        beta1, beta2 = group.get("betas", (None, None))
        got = {
            "optimizer": "adamw" if "adam" in update.optimizer.lower() and decouples else update.optimizer,
            "learning_rate": float(group["lr"]) if recipe.learning_rate_is_constant else recipe.learning_rate,
            "beta1": beta1,
            "beta2": beta2,
            "adam_eps": group.get("eps"),
        }
        stated = {setting: value for setting, value in got.items() if getattr(recipe, setting) is not None}
        yield from (Reached(setting, place, getattr(recipe, setting), value, line) for setting, value in stated.items())
    if recipe.weight_decay is not None:
        # Biases and norms are often a group of their own, without decay.
        yield Reached(
            "weight_decay",
            place,
            recipe.weight_decay,
            max(group.get("weight_decay", 0) for group in update.groups),
            line,
        )


def _computed_in(output: torch.Tensor, wanted: torch.dtype) -> torch.dtype:
    """Gives the dtype of a forward.

    accelerate casts outputs up to fp32, but their values still fit the narrow dtype.
    """
    values = output.nan_to_num(0, 0, 0)
    return wanted if output.dtype == torch.float32 and values.to(wanted).float().equal(values) else output.dtype


def _master_weights(recipe: Recipe, step: Step) -> list[torch.Tensor]:
    """Gives the weights that must be in the master dtype. A frozen weight needs no master copy, and may be narrower."""
    tensors = step.weights.tensors
    is_wider = dtype_of(recipe.master_precision or "fp32").itemsize > dtype_of(recipe.precision).itemsize
    frozen_may_differ = (
        recipe.master_precision != recipe.precision if recipe.casts_frozen else is_wider and not recipe.lora_rank
    )
    # peft keeps LoRA's weights in fp32 whatever it is asked, as diffusers does some layers. So the frozen weights count
    # too, unless they may differ.
    return [tensors[name] for name in (step.weights.trainable if frozen_may_differ else tensors)]


def forwards(run: RunSeen, step: Step) -> Iterator[Reached]:
    recipe = run.recipe
    yield Reached("ranks", "the process group", recipe.ranks, run.ranks)
    for forward in step.forwards:
        wanted = dtype_of(recipe.precision)
        yield Reached("precision", "the forward", wanted, _computed_in(forward.output, wanted), forward.line)
        if recipe.is_grpo:
            rows = len(forward.positive_rows)
            yield _at_most("micro_batch_size", "the forward", recipe.micro_batch_size, rows, forward.line)
    if recipe.reduce_precision:
        yield from (
            Reached("reduce_precision", "FSDP", recipe.reduce_precision, precision)
            for precision in run.reduce_precisions
        )
    if recipe.master_precision:
        narrowest = min((weight.dtype for weight in _master_weights(recipe, step)), key=lambda dtype: dtype.itemsize)
        yield Reached("master_precision", "the weights", dtype_of(recipe.master_precision), narrowest)


def _largest_change(expected: dict[str, torch.Tensor], got: dict[str, torch.Tensor]) -> tuple[float, str]:
    return max(
        (float((got[name].double() - tensor).abs().max().nan_to_num(math.inf)), name)
        for name, tensor in expected.items()
    )


def _size(change: float, rounding: float) -> object:
    """Gives a pin's evidence: the size of the change. It names no weight, since Adam moves many of them equally far."""
    return Deviation([change], rounding, DRIFTS["fp32"]) if change < 1e30 else math.inf


def weights_off_course(run: RunSeen) -> Iterator[tuple[Round, int, Reached]]:
    """Finds the steps of an fp32 run at which the weights are not the checkpoint's plus AdamW's steps so far."""
    states: dict[str, AdamW] = defaultdict(AdamW)
    last = None
    for rollout in run.rounds:
        for number, (step, update) in enumerate(zip(rollout.seen.steps, rollout.updates, strict=True)):
            now = dict(step.weights.tensors)
            if last is None:
                change, name = _largest_change(dict(run.checkpoint.tensors), merged(now, run.recipe.lora_scale))
                course = "the checkpoint's before the first step"
            else:
                change, name = (
                    _largest_change(last, now) if last.keys() == now.keys() else (math.inf, "the set of weights")
                )
                course = "as the step before left them"
            if change > 1e-5:
                got = f"before step {number}, {name} is off by {change:.2g}"
                yield rollout, number, Reached("weights", "the model", course, got, evidence=_size(change, 1e-5))
            last = dict(update.after.tensors)
            if run.recipe.optimizer == "adamw" and len(update.groups) == 1 and not update.skipped:
                lr, betas, eps, decay = (update.groups[0][key] for key in _ADAM_SETTINGS)
                sizes = [now[name].numel() for name in step.weights.trainable]
                expected = {name: now[name].double() for name in step.weights.trainable}
                for name, gradient in zip(step.weights.trainable, step.gradients[0].split(sizes), strict=True):
                    if name in update.moved:
                        weight = expected[name]
                        expected[name] = weight + states[name].change(
                            weight, gradient.view_as(weight), float(lr), betas, eps, decay
                        )
                change, name = _largest_change(expected, last)
                if change > (rounding := 0.01 * float(lr) + 1e-6):
                    got = f"step {number} leaves {name} off by {change / float(lr or 1):.2g} learning rates"
                    course, evidence = "AdamW's, on the gradients so far", _size(change, rounding)
                    yield rollout, number, Reached("optimizer", "the update", course, got, update.line, evidence)
