"""Diffusion-DPO, of Wallace et al., "Diffusion Model Alignment Using Direct Preference Optimization"."""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import NoisedSample, term


def _gain(row: NoisedSample) -> torch.Tensor:
    """How much better than the base model the model fits this row."""
    return row.error_of(row.base_velocity) - row.error_of(row.velocity)


@term("policy")
def loss(row: NoisedSample) -> torch.Tensor:
    """Both rows of a pair have the pair's loss, so the mean over rows is that over pairs."""
    other = row.partner or row
    lead = (row.advantage - other.advantage).sign() * (_gain(row) - _gain(other))
    return -torch.nn.functional.logsigmoid(row.options.dpo_beta / 2 * lead)
