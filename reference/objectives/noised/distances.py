"""The KL terms of NFT and AWM, which keep a model's velocity near that of the base model or of an EMA."""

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
