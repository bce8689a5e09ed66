"""What a loss term is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from trainconform.contract.lazy import torch


class Gaussian(NamedTuple):
    """The law of a pair's next latent."""

    mean: torch.Tensor
    std: float
    duration: float
    """How far sigma falls in the step."""
    base_mean: Callable[[], torch.Tensor]
    """The mean with LoRA switched off. It costs a forward, which only a term that asks for it pays."""
    slope: float = 1.0
    """How far the mean moves for a unit of velocity."""


class Scored(NamedTuple):
    """A pair, or the tokens of a sequence, under the weights of the moment."""

    log_prob: torch.Tensor
    old_log_prob: torch.Tensor | float
    advantage: float
    gaussian: Gaussian | None = None

    @property
    def ratio(self) -> torch.Tensor:
        return (self.log_prob - self.old_log_prob).exp()
