"""Judges `launch.options` for a diffusion job: each option reaches the sampler, LoRA, the optimizer and FSDP.

A trainer can parse an option and then never pass it on. So the functions here read each value where it takes effect,
such as the betas in the optimizer's parameter groups. They yield a `Reading` of the expected and the actual value, and
each reading whose values differ becomes a violation.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from trainconform.conformance.launch.diffusion.expected_weights import unexpected_weights
from trainconform.conformance.launch.diffusion.readings import Reading, at_most
from trainconform.conformance.launch.diffusion.rounds import finished_rollouts, locating_violations
from trainconform.conformance.launch.diffusion.sampler_options import require_a_moving_window, sampler_readings
from trainconform.contract.launches import LaunchSeen, RunSeen, Update
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Step
from trainconform.contract.recipe import Recipe
from trainconform.fixtures.checkpoints.families.base import dtype_of
from trainconform.fixtures.sweeps.trial import Remark, Violation, flag, part
from trainconform.reference.model import without_lora

# The summaries for the readings that no single option sets.
_SUMMARIES = {
    "weights": "the weights change outside the optimizer's steps",
    "timesteps": "the model is not given the scheduler's timesteps",
    "optimizer": "the optimizer is not the one that the launch asks for",
}


def _lora_readings(run: RunSeen, step: Step, update: Update) -> Iterator[Reading]:
    recipe = run.recipe
    tensors = step.weights.tensors
    place = "the LoRA layers"
    lora_a = {name.removesuffix(".lora_A.weight"): tensor for name, tensor in tensors.items() if ".lora_A." in name}
    for lora_rank in {len(matrix) for matrix in lora_a.values()} or {0}:
        yield Reading("lora_rank", place, recipe.lora_rank, lora_rank)
    for scale in update.lora_scales:
        yield Reading("lora_alpha", place, recipe.lora_alpha, scale * recipe.lora_rank)
    networks = {name.partition(".")[0] for name in step.weights.trainable}
    layers = {name.removesuffix(".weight") for name in run.checkpoint.tensors if name.partition(".")[0] in networks}
    if recipe.lora_rank and recipe.lora_targets is not None:
        target_layers = {
            layer for layer in layers if layer.endswith(tuple(f".{target}" for target in recipe.lora_targets))
        }
        for layer in sorted(target_layers ^ lora_a.keys()):
            expected = f"{layer} {'with' if layer in target_layers else 'without'} LoRA"
            yield Reading("lora_targets", place, expected, "it is not", evidence=layer)
    if recipe.lora_rank:
        lora_weights = tensors.keys() - without_lora(tensors).keys()
        for name in sorted(set(step.weights.trainable) ^ lora_weights):
            expected = "LoRA's weights are trained, and no others"
            yield Reading("lora_rank", place, expected, f"not so for {name}", evidence=name)


def _optimizer_readings(run: RunSeen, update: Update) -> Iterator[Reading]:
    recipe = run.recipe
    place = "the optimizer"
    line = update.line
    # A backend's config, such as DeepSpeed's, wins over the launch's options where the two disagree.
    for overruled in update.overruled:
        yield Reading(overruled.setting, overruled.place, overruled.asked, overruled.got, line)
    for name in sorted(update.left_out):
        yield Reading("optimizer", place, "it holds every trainable weight", f"it lacks {name}", line, evidence=name)
    for group in update.groups:
        # Adam is the same as AdamW if its weight decay is decoupled, or if it has none.
        decouples = update.optimizer == "AdamW" or group.get("decoupled_weight_decay") or not group.get("weight_decay")
        beta1, beta2 = group.get("betas", (None, None))
        actual = {
            "optimizer": "adamw" if "adam" in update.optimizer.lower() and decouples else update.optimizer,
            # A rate that follows a schedule always passes here, since `launch.update` judges it.
            "learning_rate": float(group["lr"]) if recipe.learning_rate_is_constant else recipe.learning_rate,
            "beta1": beta1,
            "beta2": beta2,
            "adam_eps": group.get("eps"),
        }
        # A setting of None is left to the trainer.
        stated = {setting: value for setting, value in actual.items() if getattr(recipe, setting) is not None}
        yield from (Reading(setting, place, getattr(recipe, setting), value, line) for setting, value in stated.items())
    if recipe.weight_decay is not None:
        # Biases and norms are often a group of their own, without decay.
        largest_decay = max(group.get("weight_decay", 0) for group in update.groups)
        yield Reading("weight_decay", place, recipe.weight_decay, largest_decay, line)


def _computed_in(output: torch.Tensor, wanted: torch.dtype) -> torch.dtype:
    """Returns the dtype in which a forward was computed.

    accelerate casts outputs up to fp32. So an fp32 output counts as `wanted` if that dtype can hold all its values
    exactly.
    """
    values = output.nan_to_num(0, 0, 0)
    return wanted if output.dtype == torch.float32 and values.to(wanted).float().equal(values) else output.dtype


def _master_weights(recipe: Recipe, step: Step) -> list[torch.Tensor]:
    """Returns the weights that must be in the master dtype. A frozen weight needs no master copy."""
    tensors = step.weights.tensors
    master_is_wider = dtype_of(recipe.master_precision or "fp32").itemsize > dtype_of(recipe.precision).itemsize
    if recipe.casts_frozen:
        frozen_may_differ = recipe.master_precision != recipe.precision
    else:
        frozen_may_differ = master_is_wider and not recipe.lora_rank
    # peft keeps LoRA's weights in fp32 whatever it is asked, and diffusers does so with some layers. The trainable
    # weights alone may therefore not show the option, so the frozen ones count too, unless they may have another dtype.
    return [tensors[name] for name in (step.weights.trainable if frozen_may_differ else tensors)]


def _forward_readings(run: RunSeen, step: Step) -> Iterator[Reading]:
    recipe = run.recipe
    yield Reading("ranks", "the process group", recipe.ranks, run.ranks)
    for forward in step.forwards:
        wanted = dtype_of(recipe.precision)
        yield Reading("precision", "the forward", wanted, _computed_in(forward.output, wanted), forward.line)
        if recipe.is_grpo:
            row_count = len(forward.positive_rows)
            yield at_most("micro_batch_size", "the forward", recipe.micro_batch_size, row_count, forward.line)
    if recipe.reduce_precision:
        yield from (
            Reading("reduce_precision", "FSDP", recipe.reduce_precision, precision)
            for precision in run.reduce_precisions
        )
    if recipe.master_precision:
        narrowest = min((weight.dtype for weight in _master_weights(recipe, step)), key=lambda dtype: dtype.itemsize)
        yield Reading("master_precision", "the weights", dtype_of(recipe.master_precision), narrowest)


def _flag_unless_it_holds(launch: LaunchSeen, reading: Reading) -> None:
    if reading.holds:
        return
    violation = Violation(
        _SUMMARIES.get(reading.setting, f"{launch.option(reading.setting)} does not reach {reading.place}"),
        kind=reading.setting,
        expected=reading.expected,
        got=reading.got,
        evidence=reading.got if reading.evidence is None else reading.evidence,
        line=reading.line,
    )
    flag(violation)


def require_options(launch: LaunchSeen) -> Remark:
    """Takes readings from every rollout and every step, and flags each one that differs from the options."""
    for run, rollout in finished_rollouts(launch):
        with locating_violations(launch, run, rollout, stage="groups"):
            for reading in sampler_readings(run, rollout):
                _flag_unless_it_holds(launch, reading)
        with locating_violations(launch, run, rollout, stage="steps"):
            for step_number, (step, update) in enumerate(zip(rollout.seen.steps, rollout.updates, strict=True)):
                readings = (
                    _lora_readings(run, step, update),
                    _optimizer_readings(run, update),
                    _forward_readings(run, step),
                )
                with part(step_number):
                    for reading in chain(*readings):
                        _flag_unless_it_holds(launch, reading)
    for unexpected in unexpected_weights(launch.exact):
        with locating_violations(launch, launch.exact, unexpected.rollout, stage="steps"), part(unexpected.step_number):
            _flag_unless_it_holds(launch, unexpected.reading)
    with locating_violations(launch, launch.exact, stage="groups"):
        require_a_moving_window(launch)
    unjudged = {}
    if launch.native.recipe.reduce_precision and not launch.native.reduce_precisions:
        unjudged[launch.option("reduce_precision")] = "no call of FSDP2's fully_shard was seen"
    return Remark(0, "every option that was read arrived", unjudged=unjudged)
