"""The KL terms of NFT and AWM, which keep the model near the base model or a moving average (EMA) of its weights.

These methods have no log-probabilities, so what they call KL is the mean squared distance between two velocities.
"""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import NoisedSample, term

EMA_KL = "EMA's KL"


@term("KL")
def from_the_base(row: NoisedSample) -> torch.Tensor:
    return row.options.kl_beta * (row.velocity - row.base_velocity).square().mean()


@term(EMA_KL)
def from_the_ema(row: NoisedSample) -> torch.Tensor:
    return row.options.ema_kl_beta * (row.velocity - row.ema_velocity).square().mean()
