"""DiffusionNFT, of Zheng et al., "Online Diffusion Reinforcement with Forward Process"."""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import NoisedSample, term

_LEAST_ERROR = 1e-5


def _regression(row: NoisedSample, velocity: torch.Tensor) -> torch.Tensor:
    """The squared error of the sample that a velocity predicts, over its absolute error, which has no gradient."""
    error = row.latent - row.sigma * velocity - row.clean
    return error.square().mean() / error.detach().abs().mean().clamp(min=_LEAST_ERROR)


@term("policy")
def loss(row: NoisedSample) -> torch.Tensor:
    """A sample is good with a probability that its advantage gives, and fits one of two mirrored policies."""
    limit, beta = row.options.advantage_limit, row.options.nft_beta
    is_good, shift = (1 + row.advantage.clamp(-limit, limit) / limit) / 2, beta * (row.velocity - row.old_velocity)
    positive, negative = (_regression(row, row.old_velocity + side * shift) for side in (1, -1))
    # This factor takes the limit and β out of the size of the gradient on policy.
    return limit / beta * (is_good * positive + (1 - is_good) * negative)
