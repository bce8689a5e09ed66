"""What a language model's loss term is given."""

from __future__ import annotations

from typing import NamedTuple

from trainconform.contract.lazy import torch


class ScoredTokens(NamedTuple):
    """Only the trained tokens of one sequence, so that nothing of a masked one can reach a loss."""

    distribution: torch.Tensor
    """(tokens, vocabulary): the log-probabilities under the weights of the moment."""
    log_prob: torch.Tensor
    old_log_prob: torch.Tensor
    reference_log_prob: torch.Tensor
    advantage: torch.Tensor
    weight: torch.Tensor
    """The correction for the sampler."""

    @property
    def log_ratio(self) -> torch.Tensor:
        return self.log_prob - self.old_log_prob
