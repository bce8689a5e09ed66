"""Checks the old log-probs that a trainer's own sampler stores, by way of the first ratios that the trainer computes.

If a latent is rounded after it was scored, every input to the model is right, and the ratio is still not 1.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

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


def _trainers_log_ratios(forward: Forward) -> Iterator[tuple[int, int, float]]:
    """Yields the row, the pair and the log-ratio that the trainer itself computed, for each positive row."""
    places = [place for place in range(len(forward.rows)) if place not in forward.negative_rows]
    if forward.log_ratios is not None and len(forward.log_ratios) == len(places):
        for place, log_ratio in zip(places, forward.log_ratios.tolist(), strict=True):
            if (pair := forward.rows[place]) is not None:
                yield place, pair, log_ratio


def _evidence(log_ratios: list[float], allowed: float) -> Deviation | None:
    """Returns what a pin records: the root mean square. If rounding is the fault, only that repeats between runs."""
    size = math.hypot(*log_ratios) / math.sqrt(len(log_ratios))
    return Deviation([size], allowed, drift=0.5) if math.isfinite(size) else None


def require_stored_log_probs(run: RunSeen, rollout: Round) -> bool:
    """Requires that the trainer's own ratio is 1 wherever a forward repeats the sampler's to the last bit.

    Returns False if no such ratio was seen.
    """
    scorer = oracle.scorer(run.recipe, run.declared, rollout.seen.weights, torch.float64, rollout.seen.device)
    family = diffusion(run.recipe.family)
    pairs = [
        (sample, drawn, step)
        for sample, drawn in zip(rollout.seen.samples, rollout.drawn, strict=True)
        for step in sample.steps or ()
    ]
    log_ratios = {}
    noise = tolerance.FP32.floor
    for forward in rollout.seen.steps[0].forwards:
        for place, pair, log_ratio in _trainers_log_ratios(forward):
            sample, drawn, step = pairs[pair]
            latent = family.latents_in(forward.inputs)[place].float()
            output = drawn.positive[step]
            if run.recipe.precision == "fp32" or (
                latent.equal(drawn.latents[step]) and forward.output[place].equal(output)
            ):
                log_ratios[pair, forward.line] = log_ratio
                # Guidance in the dtype of the sampler's outputs shows how much rounding is honest.
                negative = drawn.negative[step].to(output.dtype) if step in drawn.negative else None
                rounded = scorer.log_prob(sample, step, output, negative).item()
                noise = max(noise, abs(rounded - sample.log_probs[step].item()))
    allowed = tolerance.FP32.multiple * noise
    for (pair, line), log_ratio in log_ratios.items():
        if not abs(log_ratio) <= allowed:
            raise Violation(
                "the stored log-prob is not that of the stored latent",
                kind="stored-log-prob",
                evidence=_evidence(list(log_ratios.values()), allowed),
                expected=f"a first ratio within {allowed:.2g} of 1",
                got=f"{math.exp(min(log_ratio, _LARGEST_EXPONENT)):.6g} for pair {pair}",
                blame="the latent was rounded after it was scored, or the sampler and the loop score it differently",
                line=line,
            )
    return bool(log_ratios)
