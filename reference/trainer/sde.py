"""Implements the `sde` contract: one stochastic denoising step, as a Gaussian over the next latent.

A flow model's usual step is deterministic, and so has no log-probability for GRPO's ratio. The step of a stochastic
differential equation (SDE) adds noise, and has one. The rows of a batch may be at different denoising steps.
"""

import torch
from torch.distributions import Normal, kl_divergence

from trainconform.contract.data import SdeStep


def _next_latent(step: SdeStep) -> Normal:
    """Returns the distribution of the next latent, given the current one and the model's velocity."""
    indices = torch.tensor(step.steps, device=step.sigmas.device)
    by_row = (-1,) + (1,) * (step.latent.ndim - 1)
    sigma = step.sigmas[indices].view(by_row)
    dt = step.sigmas[indices + 1].view(by_row) - sigma
    # At sigma 1 the variance would divide by zero, so the schedule's second sigma is used in the denominator.
    below_one = torch.where(sigma == 1, step.sigmas[1], sigma)
    variance = step.noise_level**2 * sigma / (1 - below_one)
    noise_estimate = step.latent + (1 - sigma) * step.velocity
    drift = step.velocity + variance / (2 * sigma) * noise_estimate
    return Normal(step.latent + drift * dt, torch.sqrt(-dt * variance), validate_args=False)


def log_prob(step: SdeStep, next_latent: torch.Tensor) -> torch.Tensor:
    """Returns each row's log-density, as a mean over the latent's elements and not as their sum."""
    per_element: torch.Tensor = _next_latent(step).log_prob(next_latent)
    return per_element.mean(dim=tuple(range(1, per_element.ndim)))


def divergence(step: SdeStep, base: SdeStep) -> torch.Tensor:
    """Returns each row's KL divergence from the same step under the base model, as a mean over the elements."""
    return kl_divergence(_next_latent(step), _next_latent(base)).flatten(1).mean(1)


def sample(step: SdeStep) -> tuple[torch.Tensor, torch.Tensor]:
    drawn = _next_latent(step).sample()
    return drawn, log_prob(step, drawn)
