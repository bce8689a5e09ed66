"""What a trainer's own sampler is held to."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainconform.conformance.judging import tolerance
from trainconform.conformance.launch.diffusion.options import Reached, window
from trainconform.conformance.launch.diffusion.scores import scores
from trainconform.contract.data import Rollout
from trainconform.contract.launches import Drawn, Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Forward, pairs_of
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.checkpoints.families.base import dtype_of
from trainconform.fixtures.engine.evidence import Deviation
from trainconform.fixtures.engine.trial import Violation, flag
from trainconform.reference import sde
from trainconform.reference.gradient import Scorer

# In standard errors. Chance goes beyond once in 500 million times.
_CHANCE = 6
# A model may be given its time in bf16, or as a whole number.
_TIME_ROUNDING = 0.01
# Two draws differ by √2 for each element, and two roundings of one draw by far less than this.
_SAME_NOISE = 0.3


def _scorer(run: RunSeen, own: Round, dtype: torch.dtype) -> Scorer:
    return oracle.scorer(run.recipe, run.declared, own.seen.weights, dtype, own.seen.device)


def require_distinct_noise(run: RunSeen, own: Round) -> None:
    """Samples may start from one latent, as long as they part."""
    earlier = [drawn for before in run.rounds[: own.number] for drawn in before.drawn]
    draws = [*own.drawn, *earlier]
    firsts = torch.stack([(one.noise if len(one.noise) else one.latents)[0].flatten().double() for one in draws])
    apart = torch.cdist(firsts[: len(own.drawn)], firsts).fill_diagonal_(math.inf) / math.sqrt(firsts.shape[1])
    if alike := (apart < _SAME_NOISE).nonzero().tolist():
        (one, other), summary, expected = alike[0], "samples share their noise", "noise of its own for each"
        when = "" if other < len(own.drawn) else " in an earlier rollout"
        got = f"sample {one} on rank {draws[one].rank} has the noise of one on rank {draws[other].rank}{when}"
        raise Violation(summary, kind="shared-noise", expected=expected, got=got, evidence=alike, line=own.line)


def require_own_prompts(own: Round) -> None:
    for number, (sample, drawn) in enumerate(zip(own.seen.samples, own.drawn, strict=True)):
        if drawn.rewarded_as != sample.prompt:
            summary = f"sample {number} is not given to the reward model with its prompt"
            expected, got, evidence = repr(sample.prompt), repr(drawn.rewarded_as), (number, drawn.rewarded_as)
            flag(Violation(summary, kind="reward-prompt", expected=expected, got=got, evidence=evidence, line=own.line))


def reached(run: RunSeen, own: Round) -> Iterator[Reached]:
    recipe, scorer, place = run.recipe, _scorer(run, own, torch.float64), "the sampler"
    for sample, drawn in zip(own.seen.samples, own.drawn, strict=True):
        yield Reached("denoising_steps", place, recipe.denoising_steps, len(drawn.latents), drawn.line)
        for step, (time, given) in enumerate(zip(drawn.scheduled.tolist(), sample.timesteps.tolist(), strict=True)):
            if abs(given - time) > _TIME_ROUNDING * time + 1:
                yield Reached("timesteps", "the model", f"{time:g}", f"{given:g}", drawn.line, (step, given))
            ways = "with one text", "with a negative text too"
            is_guided = scorer.guides(scorer.network(sample, step))
            yield Reached("guidance_scale", place, ways[is_guided], ways[step in drawn.negative], drawn.line, step)
        if recipe.algorithm == "grpo":
            yield from window(recipe, sample.steps or [], drawn.line)
    by_step: dict[int, list[torch.Tensor]] = {}
    for sample, drawn in zip(own.seen.samples, own.drawn, strict=True):
        for step, noise in zip(sample.steps or (), drawn.noise, strict=True):
            by_step.setdefault(step, []).append(noise.flatten())
    # In a narrow dtype, a latent's rounding can be as large as the noise of a late step.
    if recipe.algorithm == "grpo" and recipe.precision == "fp32" and by_step:
        everywhere = [noise for noises in by_step.values() for noise in noises]
        for where, noises in [("its steps", everywhere), *((f"step {step}", own) for step, own in by_step.items())]:
            spread, count = torch.cat(noises).square().mean().sqrt().item(), sum(map(len, noises))
            if not abs(spread - 1) <= _CHANCE / math.sqrt(2 * count):
                expected, got = "latents 1 standard deviation from the step's mean", f"{spread:.2f} from it"
                evidence = Deviation([spread - 1], 1e-3) if math.isfinite(spread) else spread
                yield Reached("noise_level", place, expected, f"in {where} they lie {got}", own.line, evidence)


def require_the_trainers_weights(run: RunSeen, own: Round) -> None:
    numbers = range(len(pairs_of(own.seen.samples)))
    with torch.no_grad():
        exact, rounded = (
            torch.tensor([found[number].log_prob.item() for number in numbers], dtype=torch.float64)
            for dtype in (torch.float64, dtype_of(run.recipe.precision))
            for found in [scores(_scorer(run, own, dtype), own.seen, numbers)]
        )
    sampled = torch.tensor([sample.log_probs[step] for sample, step in pairs_of(own.seen.samples)], dtype=torch.float64)
    comparison = tolerance.compare(sampled, exact, rounded, tolerance.MARGINS[run.recipe.precision], least_scale=1)
    if not comparison.holds:
        cause = "it has other weights, as an EMA's or the base model's, or gives the model other settings"
        summary = "the sampler's forwards are not those of the model that is trained"
        violation = comparison.violation(
            summary, cause, kind="other-weights", drift=tolerance.DRIFTS[run.recipe.precision]
        )
        violation.line = own.line
        raise violation


def _log_prob(scorer: Scorer, sample: Rollout, drawn: Drawn, step: int, dtype: torch.dtype) -> float:
    """With the guidance in `dtype`, and the step in no less than fp32."""
    negative = drawn.negative[step].to(dtype) if step in drawn.negative else None
    v = scorer.guided(drawn.positive[step].to(dtype), negative, scorer.network(sample, step))
    mean, std, _ = scorer.transition(sample, step, v)
    return sde.log_prob(sample.latents[step + 1].to(v), mean, std, scorer.sde).item()


def _ratios(forward: Forward) -> Iterator[tuple[int, int, float]]:
    places = [place for place in range(len(forward.rows)) if place not in forward.negative_rows]
    if forward.log_ratios is not None and len(forward.log_ratios) == len(places):
        for place, log_ratio in zip(places, forward.log_ratios.tolist(), strict=True):
            if (pair := forward.rows[place]) is not None:
                yield place, pair, log_ratio


def _size_of(log_ratios: list[float], noise: float) -> Deviation | None:
    """As a pin's evidence. Where rounding is the fault, each ratio is chance, and only their size comes again."""
    size = math.hypot(*log_ratios) / math.sqrt(len(log_ratios))
    return Deviation([size], tolerance.FP32.multiple * noise, drift=0.5) if math.isfinite(size) else None


def require_stored_log_probs(run: RunSeen, own: Round) -> bool:
    """Where a forward repeats the sampler's to the last bit, the trainer's own ratio is 1. False if none was seen."""
    scorer, family = _scorer(run, own, torch.float64), diffusion(run.recipe.family)
    pairs = [(*made, step) for made in zip(own.seen.samples, own.drawn, strict=True) for step in made[0].steps or ()]
    log_ratios, noise = {}, tolerance.FP32.floor
    for forward in own.seen.steps[0].forwards:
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
