"""From a gradient to the next weights."""

from __future__ import annotations

import math
from dataclasses import dataclass

from trainconform.contract.lazy import torch


def clipped_by_norm(gradient: torch.Tensor, most: float, eps: float = 1e-6) -> torch.Tensor:
    """`eps` is what torch adds to the norm."""
    return gradient * min(1.0, most / (gradient.norm().item() + eps or 1.0))


def scheduled_rate(step: int, steps: int, warmup_steps: int, schedule: str, final: float = 0.0) -> float:
    """As a share of the full rate, for a step that counts from 0. It rises from 0, then stays or falls to `final`."""
    if step < warmup_steps:
        return step / warmup_steps
    progress = min(1.0, (step - warmup_steps) / max(1, steps - warmup_steps))
    left = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}[schedule]
    return final + (1 - final) * left


@dataclass
class AdamW:
    """The state of one weight."""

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
        self.steps += 1
        self.mean = mean = betas[0] * self.mean + (1 - betas[0]) * gradient
        self.mean_square = square = betas[1] * self.mean_square + (1 - betas[1]) * gradient.square()
        direction: torch.Tensor = mean / (1 - betas[0] ** self.steps)
        spread: torch.Tensor = (square / (1 - betas[1] ** self.steps)).sqrt() + eps
        return -lr * (direction / spread + weight_decay * weight)
