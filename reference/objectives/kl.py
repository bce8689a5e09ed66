"""The KL divergence from the base model's step. Both are Gaussians of one variance, so only the means count."""

from __future__ import annotations

from trainconform.contract.lazy import torch
from trainconform.contract.recipe import Objective
from trainconform.reference.objectives.scored import Scored


def loss(sample: Scored, objective: Objective) -> torch.Tensor:
    """β·(μ − μ_base)² / 2d², averaged over the elements."""
    step = sample.gaussian
    assert step is not None
    divisor = {"step": 2 * step.std**2, "rate": 2 * step.std**2 / step.duration, "none": 1}[objective.kl_variance]
    gap = (step.mean - step.base_mean()) / (step.slope if objective.kl_of == "velocity" else 1)
    return objective.kl_beta * gap.square().mean() / divisor
