"""The policy term of Diffusion-DPO (Wallace et al., "Diffusion Model Alignment Using Direct Preference Optimization").

It compares a row with its partner, and asks the model to improve on the base model more for the one with the higher
advantage. Here alone, a pair means two such samples, and not a denoising step.
"""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import NoisedSample, term


def _gain(row: NoisedSample) -> torch.Tensor:
    """Returns how much better the model fits this row than the base model does."""
    return row.error_of(row.base_velocity) - row.error_of(row.velocity)


@term("policy")
def loss(row: NoisedSample) -> torch.Tensor:
    """Both rows of a pair get the pair's loss, so the mean over rows equals the mean over pairs."""
    partner = row.partner or row
    lead = (row.advantage - partner.advantage).sign() * (_gain(row) - _gain(partner))
    return -torch.nn.functional.logsigmoid(row.options.dpo_beta / 2 * lead)
