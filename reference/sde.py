"""The log-probability of one denoising step, for one sample."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeVar

from trainconform.contract.lazy import torch
from trainconform.contract.policies import Sde

Latent = TypeVar("Latent", "torch.Tensor", float)


def transition(
    x: Latent, v: Latent, sigmas: Sequence[float], step: int, noise_level: float, policy: Sde
) -> tuple[Latent, float]:
    """The mean and the standard deviation of the next latent."""
    sigma, following = sigmas[step], sigmas[step + 1]
    h = sigma - following
    x0, x1 = x - sigma * v, x + (1 - sigma) * v
    if policy.kernel == "cps":
        d = following * math.sin(noise_level * math.pi / 2)
        return (1 - following) * x0 + math.sqrt(following**2 - d**2) * x1, d
    g = noise_level
    if policy.kernel == "flow":
        g *= math.sqrt(sigma / (1 - (sigmas[1] if sigma == 1 else sigma)))
    return x - h * (v + g**2 * x1 / (2 * sigma)), g * math.sqrt(h)


def log_prob(y: torch.Tensor, mean: torch.Tensor, d: float, policy: Sde) -> torch.Tensor:
    square = (y - mean).square().mean()
    if not policy.divides:
        return -square
    constant = math.log(d) + math.log(2 * math.pi) / 2 if policy.constant == "in" else 0
    return -square / (2 * d**2) - constant
