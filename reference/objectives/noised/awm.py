"""The policy term of Advantage Weighted Matching (AWM), by Xue et al.

It is PPO's clipped loss, in which the negative of the flow-matching error takes the place of the log-probability.
"""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.objective import NoisedSample, term
from trainconform.reference.objectives.clipping import clipped_loss

# This is added to the error, so that a fractional power of it has a finite slope at 0.
_SMOOTHING = 1e-10


def _weighted_error(row: NoisedSample, velocity: torch.Tensor) -> torch.Tensor:
    options = row.options
    powered: torch.Tensor = (row.error_of(velocity) + _SMOOTHING) ** options.error_power
    return options.error_scale * row.sigma**options.sigma_power * powered


@term("policy")
def loss(row: NoisedSample) -> torch.Tensor:
    ratio = (_weighted_error(row, row.old_velocity) - _weighted_error(row, row.velocity)).exp()
    limit = row.options.advantage_limit
    return clipped_loss(ratio, row.advantage.clamp(-limit, limit), row.options)
