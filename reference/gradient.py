"""The gradient of the clipped objective, one pair at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from trainconform.contract.data import Rollout
from trainconform.contract.lazy import torch
from trainconform.contract.policies import Guidance, Sde
from trainconform.reference import conditioning, guidance, sde, sigmas


class Dynamics(NamedTuple):
    """All that a pair's log-probability depends on, besides the model and the rollout."""

    noise_level: float
    guidance_scale: float
    true_cfg_scale: float | None
    num_train_timesteps: int
    guidance: Guidance
    sde: Sde


class Score(NamedTuple):
    log_prob: float
    gradient: torch.Tensor
    """Of the log-probability, over all parameters, as one fp64 vector on the CPU."""


def score(model: torch.nn.Module, rollout: Rollout, step: int, dynamics: Dynamics) -> Score:
    """The forward runs in the model's dtype, and the SDE step in no less than fp32."""
    parameters = list(model.parameters())
    timesteps = rollout.timesteps.tolist()
    time = timesteps[step] / dynamics.num_train_timesteps
    scales = dynamics.guidance_scale, dynamics.true_cfg_scale

    v = conditioning.velocity(model, rollout.latents[step], time, rollout.positive)
    if rollout.negative is not None and guidance.scale(*scales) > dynamics.guidance.guides_above:
        negative = conditioning.velocity(model, rollout.latents[step], time, rollout.negative)
        v = guidance.combine(v, negative, *scales, dynamics.guidance)
    v = v.to(torch.promote_types(v.dtype, torch.float32))

    stored = None if rollout.sigmas is None else rollout.sigmas.tolist()
    table = sigmas.table(timesteps, stored, dynamics.num_train_timesteps)
    x, y = rollout.latents[step].to(v), rollout.latents[step + 1].to(v)
    log_prob = sde.log_prob(y, *sde.transition(x, v, table, step, dynamics.noise_level, dynamics.sde), dynamics.sde)
    parts = torch.autograd.grad(log_prob, parameters, allow_unused=True, materialize_grads=True)
    return Score(log_prob.item(), torch.cat([part.flatten() for part in parts]).cpu().double())


def unclipped_slope(ratio: float, advantage: float, limit: float) -> float:
    """d(−Aρ) / d(log-prob), since dρ / d(log-prob) = ρ."""
    return -max(-limit, min(limit, advantage)) * ratio


def is_clipped(ratio: float, advantage: float, clip_range: float) -> bool:
    """Whether the constant branch is the larger in max(−Aρ, −A·clip(ρ)), so that the pair has no gradient."""
    return -advantage * max(1 - clip_range, min(1 + clip_range, ratio)) > -advantage * ratio


def step_gradient(slopes: Sequence[float], scores: Sequence[Score]) -> torch.Tensor:
    """The mean over a step's pairs, by the chain rule."""
    terms = [slope * pair.gradient for slope, pair in zip(slopes, scores, strict=True)]
    return torch.stack(terms).sum(0) / len(terms)
