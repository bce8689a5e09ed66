"""Checks, for `launch.on-policy`, the old log-probs that a trainer stores when it samples by itself.

A sampler may compute a latent's log-prob and then store that latent in a narrower dtype. Every input to the model is
then right, and yet the first importance ratio is not 1. The suite cannot see the stored log-probs, but it does see the
log-ratios that the trainer passes to `exp`, so it checks that those are 0.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from trainconform.conformance.judging import tolerance
from trainconform.contract.launches import Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Forward
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.trial import Violation

# `math.exp` overflows a little above this.
_LARGEST_EXPONENT = 700


class _RowRatio(NamedTuple):
    place: int
    """The row's index in the forward's batch."""
    pair_number: int
    log_ratio: float


def _trainers_log_ratios(forward: Forward) -> Iterator[_RowRatio]:
    """Yields the log-ratio that the trainer itself computed for each positive row that holds a pair."""
    places = [place for place in range(len(forward.rows)) if place not in forward.negative_rows]
    if forward.log_ratios is not None and len(forward.log_ratios) == len(places):
        for place, log_ratio in zip(places, forward.log_ratios.tolist(), strict=True):
            if (pair_number := forward.rows[place]) is not None:
                yield _RowRatio(place, pair_number, log_ratio)


def _evidence(log_ratios: list[float], allowed: float) -> Deviation | None:
    """Returns the root mean square of the log-ratios, by which a pin recognises this failure.

    If the fault is a rounding, the single values differ from run to run, and only their overall size repeats.
    """
    size = math.hypot(*log_ratios) / math.sqrt(len(log_ratios))
    return Deviation([size], allowed, drift=0.5) if math.isfinite(size) else None


def require_stored_log_probs(run: RunSeen, rollout: Round) -> bool:
    """Requires that the trainer's own ratios in the first step are 1.

    In bf16 and fp16, a forward's own rounding could move a ratio, so only the rows that repeat the sampler's input and
    output to the last bit count. Returns False if no ratio could be judged.
    """
    scorer = oracle.scorer(run.recipe, run.declared, rollout.seen.weights, torch.float64, rollout.seen.device)
    family = diffusion(run.recipe.family)
    pairs = [
        (sample, drawn, denoising_step)
        for sample, drawn in zip(rollout.seen.samples, rollout.drawn, strict=True)
        for denoising_step in sample.steps or ()
    ]
    log_ratios = {}
    rounding_error = tolerance.FP32.floor
    for forward in rollout.seen.steps[0].forwards:
        for place, pair_number, log_ratio in _trainers_log_ratios(forward):
            sample, drawn, denoising_step = pairs[pair_number]
            latent = family.latents_in(forward.inputs)[place].float()
            samplers_output = drawn.positive[denoising_step]
            is_comparable = run.recipe.precision == "fp32" or (
                latent.equal(drawn.latents[denoising_step]) and forward.output[place].equal(samplers_output)
            )
            if is_comparable:
                log_ratios[pair_number, forward.line] = log_ratio
                # A correct trainer may apply guidance in the dtype of the model's outputs. Doing so here shows how far
                # that alone moves the log-prob.
                negative = (
                    drawn.negative[denoising_step].to(samplers_output.dtype)
                    if denoising_step in drawn.negative
                    else None
                )
                rounded = scorer.log_prob(sample, denoising_step, samplers_output, negative).item()
                rounding_error = max(rounding_error, abs(rounded - sample.log_probs[denoising_step].item()))
    allowed = tolerance.FP32.multiple * rounding_error
    for (pair_number, line), log_ratio in log_ratios.items():
        if not abs(log_ratio) <= allowed:
            raise Violation(
                "the stored log-prob is not that of the stored latent",
                kind="stored-log-prob",
                evidence=_evidence(list(log_ratios.values()), allowed),
                expected=f"a first ratio within {allowed:.2g} of 1",
                got=f"{math.exp(min(log_ratio, _LARGEST_EXPONENT)):.6g} for pair {pair_number}",
                blame="the latent was rounded after it was scored, or the sampler and the loop score it differently",
                line=line,
            )
    return bool(log_ratios)
