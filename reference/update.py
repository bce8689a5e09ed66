"""Computes what happens between a gradient and the next weights: norm clipping, the rate's schedule and AdamW.

The launch laws follow a job's real optimizer with these. A job can have the right gradient and still train wrongly, as
when its schedule advances too fast or its optimizer loses its state.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from trainconform.contract.lazy import torch


def clipped_by_norm(gradient: torch.Tensor, max_norm: float, eps: float = 1e-6) -> torch.Tensor:
    """Clips as `clip_grad_norm_` does. The default `eps` is what torch adds to the norm."""
    return gradient * min(1.0, max_norm / (gradient.norm().item() + eps or 1.0))


def scheduled_rate(step: int, steps: int, warmup_steps: int, schedule: str, final: float = 0.0) -> float:
    """Returns the share of the full learning rate at a step, which counts from 0.

    The share rises from 0 during the warm-up, and then stays or falls to `final`.
    """
    if step < warmup_steps:
        return step / warmup_steps
    progress = min(1.0, (step - warmup_steps) / max(1, steps - warmup_steps))
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]
    return final + (1 - final) * left


@dataclass
class AdamW:
    """AdamW's state for one weight tensor."""

    steps: int = 0
    mean: torch.Tensor | float = 0.0
    mean_square: torch.Tensor | float = 0.0

    def change(
        self,
        weight: torch.Tensor,
        gradient: torch.Tensor,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
    ) -> torch.Tensor:
        """Advances the state by one step, and returns what that step adds to the weight."""
        self.steps += 1
        self.mean = mean = betas[0] * self.mean + (1 - betas[0]) * gradient
        self.mean_square = square = betas[1] * self.mean_square + (1 - betas[1]) * gradient.square()
        direction: torch.Tensor = mean / (1 - betas[0] ** self.steps)
        spread: torch.Tensor = (square / (1 - betas[1] ** self.steps)).sqrt() + eps
        return -lr * (direction / spread + weight_decay * weight)
