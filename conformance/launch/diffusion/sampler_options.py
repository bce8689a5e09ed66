"""Reads off which settings a diffusion job samples with, for `launch.options`.

An engine is told its settings in each request. Those of a trainer's own sampler show only in its forwards and latents.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields

from trainconform.conformance.launch.diffusion.readings import Reading, at_most
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Line
from trainconform.contract.policies import Sde
from trainconform.contract.recipe import Dynamics, Recipe, Sampling
from trainconform.fixtures import oracle
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.trial import Violation

_SAMPLER = "the sampler"
# How far the spread of the noise may lie from 1, in standard errors. Chance exceeds this once in 500 million times.
_CHANCE = 6
# A model may be given its time in bf16, or as a whole number.
_TIME_ROUNDING = 0.01


def _window_readings(recipe: Recipe, steps: list[int], line: Line | None) -> Iterator[Reading]:
    """Checks the SDE window, the denoising steps that draw noise. Last steps that are not trained need not draw any."""
    if not recipe.pairs_per_sample - recipe.skipped_last <= len(set(steps)) == len(steps) <= recipe.pairs_per_sample:
        yield Reading("sde_window", _SAMPLER, f"{recipe.pairs_per_sample} steps", f"steps {steps}", line, steps)
    if recipe.sde_candidates is not None and not set(steps) <= set(recipe.sde_candidates):
        yield Reading("sde_candidates", _SAMPLER, f"among {list(recipe.sde_candidates)}", f"steps {steps}", line, steps)


def _engine_readings(run: RunSeen, rollout: Round) -> Iterator[Reading]:
    recipe = run.recipe
    policy = run.declared.policy(Sde)
    stated = [field.name for field in fields(Sampling) if getattr(recipe, field.name) is not None]
    for served in rollout.served:
        request, line = served.request, served.line
        for setting in (*(field.name for field in fields(Dynamics)), *stated):
            yield Reading(setting, _SAMPLER, getattr(recipe, setting), getattr(request, setting), line)
        yield Reading("sde.kernel", _SAMPLER, policy.kernel, request.kernel, line)
        if request.variance:
            yield Reading("sde.variance", _SAMPLER, "in" if policy.divides else "out", request.variance, line)
        if policy.kernel != "cps":
            yield Reading("sde.constant", _SAMPLER, policy.constant, request.constant, line)
        if recipe.request_size:
            yield at_most("request_size", _SAMPLER, recipe.request_size, len(request.seeds), line)
        steps = list(range(request.denoising_steps) if request.sde_steps is None else request.sde_steps)
        yield from _window_readings(recipe, steps, line)


def _guidance_in_words(is_guided: bool) -> str:
    return "with a negative text too" if is_guided else "with one text"


def _noise_level_readings(rollout: Round) -> Iterator[Reading]:
    """Checks that the latents lie 1 standard deviation from the oracle's means, over all steps and in each."""
    by_step = defaultdict(list)
    for sample, drawn in zip(rollout.seen.samples, rollout.drawn, strict=True):
        for step, noise in zip(sample.steps or (), drawn.noise, strict=True):
            by_step[f"step {step}"].append(noise.flatten())
    if not by_step:
        return
    everywhere = [noise for noises in by_step.values() for noise in noises]
    for where, noises in {"its steps": everywhere, **by_step}.items():
        values = torch.cat(noises)
        spread = values.square().mean().sqrt().item()
        if not abs(spread - 1) <= _CHANCE / math.sqrt(2 * len(values)):
            expected = "latents 1 standard deviation from the step's mean"
            got = f"in {where} they lie {spread:.2f} from it"
            evidence = Deviation([spread - 1], 1e-3) if math.isfinite(spread) else spread
            yield Reading("noise_level", _SAMPLER, expected, got, rollout.line, evidence)


def _own_sampler_readings(run: RunSeen, rollout: Round) -> Iterator[Reading]:
    recipe = run.recipe
    scorer = oracle.scorer(recipe, run.declared, rollout.seen.weights, torch.float64, rollout.seen.device)
    for sample, drawn in zip(rollout.seen.samples, rollout.drawn, strict=True):
        yield Reading("denoising_steps", _SAMPLER, recipe.denoising_steps, len(drawn.latents), drawn.line)
        for step, (time, given) in enumerate(zip(drawn.scheduled.tolist(), sample.timesteps.tolist(), strict=True)):
            if abs(given - time) > _TIME_ROUNDING * time + 1:
                yield Reading("timesteps", "the model", f"{time:g}", f"{given:g}", drawn.line, (step, given))
            expected = _guidance_in_words(scorer.guides(scorer.network(sample, step)))
            got = _guidance_in_words(step in drawn.negative)
            yield Reading("guidance_scale", _SAMPLER, expected, got, drawn.line, step)
        if recipe.is_grpo:
            yield from _window_readings(recipe, sample.steps or [], drawn.line)
    # In a narrow dtype, a latent's rounding can be as large as the noise of a late step.
    if recipe.is_grpo and recipe.precision == "fp32":
        yield from _noise_level_readings(rollout)


def sampler_readings(run: RunSeen, rollout: Round) -> Iterator[Reading]:
    return _own_sampler_readings(run, rollout) if rollout.drawn else _engine_readings(run, rollout)


def require_a_moving_window(seen: LaunchSeen) -> None:
    """Requires that an SDE window which is drawn at random changes. In the short run it may have stayed by chance."""
    run = seen.long
    if run is None or run.raised or run.stuck:
        return
    if run.recipe.window_moves and seen.exact.has_one_window and run.has_one_window:
        rollout = run.rounds[0]
        raise Violation(
            "the SDE window never moves",
            kind="fixed-window",
            expected=f"steps that are drawn anew from {list(run.recipe.sde_candidates or ())}",
            got=f"steps {rollout.seen.samples[0].steps} in all {len(run.rounds)} rollouts",
            evidence=rollout.seen.samples[0].steps,
            blame="its random generator has the same seed in every rollout",
            line=rollout.line,
        )
