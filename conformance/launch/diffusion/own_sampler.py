"""The checks for a trainer that samples with its own model, and not through an engine."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainconform.conformance.judging import tolerance
from trainconform.conformance.launch.diffusion.options import Reached, window
from trainconform.conformance.launch.diffusion.scores import scores
from trainconform.contract.data import Rollout
from trainconform.contract.launches import Drawn, Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Forward, Weights, pairs_of
from trainconform.contract.recipe import ANOTHER_NETWORK
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.checkpoints.families.base import dtype_of
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.trial import Violation, flag
from trainconform.reference import sde
from trainconform.reference.gradient import Scorer

# How far the spread of the noise may lie from 1, in standard errors. Chance exceeds this once in 500 million times.
_CHANCE = 6
# A model may be given its time in bf16, or as a whole number.
_TIME_ROUNDING = 0.01
# Two draws differ by √2 for each element, and two roundings of one draw by far less than this.
_SAME_NOISE = 0.3


def _scorer(run: RunSeen, rollout: Round, dtype: torch.dtype) -> Scorer:
    return oracle.scorer(run.recipe, run.declared, rollout.seen.weights, dtype, rollout.seen.device)


def require_distinct_noise(run: RunSeen, rollout: Round) -> None:
    """Requires that each sample has its own noise.

    Samples may start from one latent if their first noisy step differs.
    """
    earlier = [drawn for before in run.rounds[: rollout.number] for drawn in before.drawn]
    draws = [*rollout.drawn, *earlier]
    # Nothing says how the sampler of a job that trains another network takes its steps.
    has_steps = run.recipe.algorithm != ANOTHER_NETWORK
    firsts = torch.stack(
        [(drawn.noise if has_steps and len(drawn.noise) else drawn.latents)[0].flatten().double() for drawn in draws]
    )
    apart = torch.cdist(firsts[: len(rollout.drawn)], firsts).fill_diagonal_(math.inf) / math.sqrt(firsts.shape[1])
    if alike := (apart < _SAME_NOISE).nonzero().tolist():
        (number, other), summary, expected = alike[0], "samples share their noise", "noise of its own for each"
        when = "" if other < len(rollout.drawn) else " in an earlier rollout"
        got = f"sample {number} on rank {draws[number].rank} has the noise of one on rank {draws[other].rank}{when}"
        raise Violation(summary, kind="shared-noise", expected=expected, got=got, evidence=alike, line=rollout.line)


def require_own_prompts(rollout: Round) -> None:
    for number, (sample, drawn) in enumerate(zip(rollout.seen.samples, rollout.drawn, strict=True)):
        if drawn.rewarded_as != sample.prompt:
            summary = f"sample {number} is not given to the reward model with its prompt"
            expected, got, evidence = repr(sample.prompt), repr(drawn.rewarded_as), (number, drawn.rewarded_as)
            flag(
                Violation(
                    summary, kind="reward-prompt", expected=expected, got=got, evidence=evidence, line=rollout.line
                )
            )


def require_own_images(rollout: Round) -> None:
    for number, (sample, drawn) in enumerate(zip(rollout.seen.samples, rollout.drawn, strict=True)):
        if others := sorted(drawn.images_of - {sample.prompt}, key=str):
            violation = Violation(
                f"sample {number} is not drawn from its own input image",
                kind="input-image",
                expected=f"the image of {sample.prompt!r}",
                got=f"that of {others[0]!r}" if others[0] else "none, or one whose values were changed",
                evidence=(number, others[0]),
                line=drawn.line,
            )
            flag(violation)


def reached(run: RunSeen, rollout: Round) -> Iterator[Reached]:
    """Gives the settings that the sampler's forwards show: its steps, timesteps, guidance and noise level."""
    recipe, scorer, place = run.recipe, _scorer(run, rollout, torch.float64), "the sampler"
    for sample, drawn in zip(rollout.seen.samples, rollout.drawn, strict=True):
        yield Reached("denoising_steps", place, recipe.denoising_steps, len(drawn.latents), drawn.line)
        for step, (time, given) in enumerate(zip(drawn.scheduled.tolist(), sample.timesteps.tolist(), strict=True)):
            if abs(given - time) > _TIME_ROUNDING * time + 1:
                yield Reached("timesteps", "the model", f"{time:g}", f"{given:g}", drawn.line, (step, given))
            ways = "with one text", "with a negative text too"
            is_guided = scorer.guides(scorer.network(sample, step))
            yield Reached("guidance_scale", place, ways[is_guided], ways[step in drawn.negative], drawn.line, step)
        if recipe.is_grpo:
            yield from window(recipe, sample.steps or [], drawn.line)
    by_step: dict[int, list[torch.Tensor]] = {}
    for sample, drawn in zip(rollout.seen.samples, rollout.drawn, strict=True):
        for step, noise in zip(sample.steps or (), drawn.noise, strict=True):
            by_step.setdefault(step, []).append(noise.flatten())
    # In a narrow dtype, a latent's rounding can be as large as the noise of a late step.
    if recipe.is_grpo and recipe.precision == "fp32" and by_step:
        everywhere = [noise for noises in by_step.values() for noise in noises]
        for where, noises in [
            ("its steps", everywhere),
            *((f"step {step}", of_step) for step, of_step in by_step.items()),
        ]:
            spread, count = torch.cat(noises).square().mean().sqrt().item(), sum(map(len, noises))
            if not abs(spread - 1) <= _CHANCE / math.sqrt(2 * count):
                expected, got = "latents 1 standard deviation from the step's mean", f"{spread:.2f} from it"
                evidence = Deviation([spread - 1], 1e-3) if math.isfinite(spread) else spread
                yield Reached("noise_level", place, expected, f"in {where} they lie {got}", rollout.line, evidence)


def _compare_log_probs(run: RunSeen, rollout: Round, scorers: Sequence[Scorer]) -> tolerance.Comparison:
    pairs = pairs_of(rollout.seen.samples)
    exact, rounded = (
        torch.tensor([by_pair[number].log_prob.item() for number in range(len(pairs))], dtype=torch.float64)
        for by_pair in (scores(scorer, rollout.seen, range(len(pairs))) for scorer in scorers)
    )
    sampled = torch.tensor([sample.log_probs[step] for sample, step in pairs], dtype=torch.float64)
    return tolerance.compare(sampled, exact, rounded, tolerance.MARGINS[run.recipe.precision], least_scale=1)


def _compare_first_outputs(run: RunSeen, rollout: Round, scorers: Sequence[Scorer]) -> tolerance.Comparison:
    """For a sampler that may draw no noise, and so has no log-probs."""
    samples = [replace(sample, negative=None) for sample in rollout.seen.samples]
    exact, rounded = (torch.cat([one.velocities(one.model, [(sample, 0)]) for sample in samples]) for one in scorers)
    sampled = torch.stack([drawn.positive[0] for drawn in rollout.drawn])
    return tolerance.compare(sampled, exact, rounded, tolerance.MARGINS[run.recipe.precision])


def samplers_weights(run: RunSeen, rollout: Round) -> Weights:
    """Those on which a rollout is meant to be sampled. An EMA's are taken as seen, and launch.update judges them."""
    weights = rollout.seen.weights
    if run.recipe.samples_with_ema and rollout.sampled_on:
        return Weights({**weights.tensors, **rollout.sampled_on.weights}, weights.trainable)
    return weights


def require_the_trainers_weights(run: RunSeen, rollout: Round) -> None:
    weights, dtypes = samplers_weights(run, rollout), (torch.float64, dtype_of(run.recipe.precision))
    scorers = [oracle.scorer(run.recipe, run.declared, weights, dtype, rollout.seen.device) for dtype in dtypes]
    with torch.no_grad():
        comparison = (_compare_log_probs if run.recipe.is_grpo else _compare_first_outputs)(run, rollout, scorers)
    if not comparison.holds:
        cause = "it has other weights, as an EMA's or the base model's, or gives the model other settings"
        summary = "the sampler's forwards are not those of the model that is trained"
        violation = comparison.violation(
            summary, cause, kind="other-weights", drift=tolerance.DRIFTS[run.recipe.precision]
        )
        violation.line = rollout.line
        raise violation


def _log_prob(scorer: Scorer, sample: Rollout, drawn: Drawn, step: int, dtype: torch.dtype) -> float:
    """Gives the log-prob of a step, with the guidance computed in `dtype` and the SDE step in fp32 or wider."""
    negative = drawn.negative[step].to(dtype) if step in drawn.negative else None
    v = scorer.guided(drawn.positive[step].to(dtype), negative, scorer.network(sample, step))
    mean, std, _ = scorer.transition(sample, step, v)
    return sde.log_prob(sample.latents[step + 1].to(v), mean, std, scorer.sde).item()


def _ratios(forward: Forward) -> Iterator[tuple[int, int, float]]:
    """Gives the row, the pair and the log-ratio that the trainer itself computed, for each positive row."""
    places = [place for place in range(len(forward.rows)) if place not in forward.negative_rows]
    if forward.log_ratios is not None and len(forward.log_ratios) == len(places):
        for place, log_ratio in zip(places, forward.log_ratios.tolist(), strict=True):
            if (pair := forward.rows[place]) is not None:
                yield place, pair, log_ratio


def _size_of(log_ratios: list[float], noise: float) -> Deviation | None:
    """Gives a pin's evidence: the root mean square. If rounding is the fault, only that repeats from run to run."""
    size = math.hypot(*log_ratios) / math.sqrt(len(log_ratios))
    return Deviation([size], tolerance.FP32.multiple * noise, drift=0.5) if math.isfinite(size) else None


def require_stored_log_probs(run: RunSeen, rollout: Round) -> bool:
    """Requires that the trainer's own ratio is 1 wherever a forward repeats the sampler's to the last bit.

    Returns False if no such ratio was seen.
    """
    scorer, family = _scorer(run, rollout, torch.float64), diffusion(run.recipe.family)
    pairs = [
        (sample, drawn, step)
        for sample, drawn in zip(rollout.seen.samples, rollout.drawn, strict=True)
        for step in sample.steps or ()
    ]
    log_ratios, noise = {}, tolerance.FP32.floor
    for forward in rollout.seen.steps[0].forwards:
        for place, pair, log_ratio in _ratios(forward):
            sample, drawn, step = pairs[pair]
            latent, output = family.latents_in(forward.inputs)[place].float(), forward.output[place]
            if run.recipe.precision == "fp32" or (
                latent.equal(drawn.latents[step]) and output.equal(drawn.positive[step])
            ):
                log_ratios[pair, forward.line] = log_ratio
                rounded = _log_prob(scorer, sample, drawn, step, drawn.positive.dtype)
                noise = max(noise, abs(rounded - sample.log_probs[step].item()))
    for (pair, line), log_ratio in log_ratios.items():
        if not abs(log_ratio) <= tolerance.FP32.multiple * noise:
            raise Violation(
                "the stored log-prob is not that of the stored latent",
                kind="stored-log-prob",
                evidence=_size_of(list(log_ratios.values()), noise),
                expected=f"a first ratio within {tolerance.FP32.multiple * noise:.2g} of 1",
                got=f"{math.exp(min(log_ratio, 700)):.6g} for pair {pair}",
                blame="the latent was rounded after it was scored, or the sampler and the loop score it differently",
                line=line,
            )
    return bool(log_ratios)
