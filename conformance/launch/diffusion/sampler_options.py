"""Finds out which settings a diffusion job really samples with, so that `launch.options` can check them.

A sampling engine is told its settings in each request, so they are read from there. The settings of a trainer that
samples by itself are inferred from its forwards and latents. Each is yielded as a `Reading`, beside the value that the
options ask for.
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
_MOST_STANDARD_ERRORS = 6
# A model may be given its time in bf16, or as a whole number.
_TIME_ROUNDING = 0.01


def _window_readings(recipe: Recipe, steps: list[int], line: Line | None) -> Iterator[Reading]:
    """Checks the size and the place of the SDE window, given the denoising `steps` that drew noise."""
    # The last steps need not draw noise if they are never trained on.
    has_right_size = recipe.pairs_per_sample - recipe.skipped_last <= len(steps) <= recipe.pairs_per_sample
    has_repeats = len(set(steps)) < len(steps)
    if has_repeats or not has_right_size:
        yield Reading(
            "sde_window", _SAMPLER, f"{recipe.pairs_per_sample} steps", f"steps {steps}", line, evidence=steps
        )
    if recipe.sde_candidates is not None and not set(steps) <= set(recipe.sde_candidates):
        yield Reading(
            "sde_candidates", _SAMPLER, f"among {list(recipe.sde_candidates)}", f"steps {steps}", line, evidence=steps
        )


def _engine_readings(run: RunSeen, rollout: Round) -> Iterator[Reading]:
    recipe = run.recipe
    policy = run.declared.policy(Sde)
    settings = [field.name for field in fields(Dynamics)]
    # A sampling setting of None is left to the trainer.
    settings += [field.name for field in fields(Sampling) if getattr(recipe, field.name) is not None]
    for served in rollout.served:
        request, line = served.request, served.line
        for setting in settings:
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
    """Checks that the sampler draws as much noise as the options say, over all denoising steps and in each one.

    `drawn.noise` is measured in the standard deviations that the options give, so its root mean square must be 1.
    """
    by_step = defaultdict(list)
    for sample, drawn in zip(rollout.seen.samples, rollout.drawn, strict=True):
        for step, noise in zip(sample.steps or (), drawn.noise, strict=True):
            by_step[f"step {step}"].append(noise.flatten())
    if not by_step:
        return
    all_noises = [noise for noises in by_step.values() for noise in noises]
    for where, noises in {"its steps": all_noises, **by_step}.items():
        values = torch.cat(noises)
        spread = values.square().mean().sqrt().item()
        allowed = _MOST_STANDARD_ERRORS / math.sqrt(2 * len(values))
        # The test is negated so that a spread of NaN fails it.
        if not abs(spread - 1) <= allowed:
            expected = "latents 1 standard deviation from the step's mean"
            got = f"in {where} they lie {spread:.2f} from it"
            evidence = Deviation([spread - 1], tolerance=1e-3) if math.isfinite(spread) else spread
            yield Reading("noise_level", _SAMPLER, expected, got, rollout.line, evidence)


def _own_sampler_readings(run: RunSeen, rollout: Round) -> Iterator[Reading]:
    recipe = run.recipe
    scorer = oracle.scorer(recipe, run.declared, rollout.seen.weights, torch.float64, rollout.seen.device)
    for sample, drawn in zip(rollout.seen.samples, rollout.drawn, strict=True):
        yield Reading("denoising_steps", _SAMPLER, recipe.denoising_steps, len(drawn.latents), drawn.line)
        for step, (scheduled, given) in enumerate(
            zip(drawn.scheduled.tolist(), sample.timesteps.tolist(), strict=True)
        ):
            if abs(given - scheduled) > _TIME_ROUNDING * scheduled + 1:
                yield Reading(
                    "timesteps", "the model", f"{scheduled:g}", f"{given:g}", drawn.line, evidence=(step, given)
                )
            expected = _guidance_in_words(scorer.guides(scorer.network(sample, step)))
            got = _guidance_in_words(step in drawn.negative)
            yield Reading("guidance_scale", _SAMPLER, expected, got, drawn.line, evidence=step)
        if recipe.is_grpo:
            yield from _window_readings(recipe, sample.steps or [], drawn.line)
    # In a narrow dtype, a latent's rounding can be as large as the noise of a late step.
    if recipe.is_grpo and recipe.precision == "fp32":
        yield from _noise_level_readings(rollout)


def sampler_readings(run: RunSeen, rollout: Round) -> Iterator[Reading]:
    return _own_sampler_readings(run, rollout) if rollout.drawn else _engine_readings(run, rollout)


def require_a_moving_window(launch: LaunchSeen) -> None:
    """Requires that an SDE window which should be drawn anew for each rollout does change.

    In the few rollouts of the exact run it may stay in place by chance, so it must also have stayed throughout the long
    run to count as fixed.
    """
    run = launch.long
    if run is None or run.raised or run.stuck:
        return
    if run.recipe.window_moves and launch.exact.has_one_window and run.has_one_window:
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
