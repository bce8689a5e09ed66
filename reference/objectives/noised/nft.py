"""The policy term of DiffusionNFT (Zheng et al., "Online Diffusion Reinforcement with Forward Process").

It moves the model's velocity towards the one that reconstructs a good sample, and away from that of a bad sample.
"""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import NoisedSample, term

_LEAST_ERROR = 1e-5


def _regression(row: NoisedSample, velocity: torch.Tensor) -> torch.Tensor:
    """Returns the squared error of the sample that a velocity predicts, over its detached absolute error."""
    error = row.latent - row.sigma * velocity - row.clean
    return error.square().mean() / error.detach().abs().mean().clamp(min=_LEAST_ERROR)


@term("policy")
def loss(row: NoisedSample) -> torch.Tensor:
    """Mixes the errors of two policies that mirror each other about the old one, by how good the sample is."""
    limit, beta = row.options.advantage_limit, row.options.nft_beta
    chance_of_good = (1 + row.advantage.clamp(-limit, limit) / limit) / 2
    shift = beta * (row.velocity - row.old_velocity)
    positive, negative = (_regression(row, row.old_velocity + side * shift) for side in (1, -1))
    # With the factor limit / β, the gradient depends on neither of them while the model equals the old one.
    return limit / beta * (chance_of_good * positive + (1 - chance_of_good) * negative)
