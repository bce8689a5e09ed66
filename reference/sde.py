"""Defines one stochastic denoising step of a flow model: the Gaussian that the next latent is drawn from.

Its log-probability is what GRPO's ratio is made of. The `sde` laws compare a trainer's with it, and the suite's own
sampler draws from it. Trainers use one of three formulas, called kernels, and declare which in their policy.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

from trainconform.contract.lazy import torch
from trainconform.contract.policies import Sde

Latent = TypeVar("Latent", "torch.Tensor", float)


def transition(
    latent: Latent, velocity: Latent, sigmas: Sequence[float], step: int, noise_level: float, policy: Sde
) -> tuple[Latent, float]:
    """Returns the mean and the standard deviation of the next latent, under the kernel cps, flow or dance."""
    sigma, next_sigma = sigmas[step], sigmas[step + 1]
    predicted_sample = latent - sigma * velocity
    predicted_noise = latent + (1 - sigma) * velocity
    if policy.kernel == "cps":
        std = next_sigma * math.sin(noise_level * math.pi / 2)
        return (1 - next_sigma) * predicted_sample + math.sqrt(next_sigma**2 - std**2) * predicted_noise, std
    diffusion = noise_level
    if policy.kernel == "flow":
        # At σ = 1 the denominator would be 0, so the schedule's second σ stands in there.
        diffusion *= math.sqrt(sigma / (1 - (sigmas[1] if sigma == 1 else sigma)))
    step_size = sigma - next_sigma
    drift = velocity + diffusion**2 * predicted_noise / (2 * sigma)
    return latent - step_size * drift, diffusion * math.sqrt(step_size)


def log_prob(next_latent: torch.Tensor, mean: torch.Tensor, std: float, policy: Sde) -> torch.Tensor:
    """Returns the Gaussian log-density averaged over the elements, without the parts that the policy leaves out."""
    squared_error = (next_latent - mean).square().mean()
    if not policy.divides:
        return -squared_error
    constant = math.log(std) + math.log(2 * math.pi) / 2 if policy.constant == "in" else 0
    return -squared_error / (2 * std**2) - constant
