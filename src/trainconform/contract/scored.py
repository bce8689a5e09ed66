"""The sample that a loss term or a weight is given, whether it is the suite's or a user's."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from trainconform.contract import policies
from trainconform.contract.lazy import torch
from trainconform.contract.recipe import Objective
from trainconform.contract.token_recipe import TokenRecipe


class ScoredPair(NamedTuple):
    """One denoising step of one sample, under the weights of the moment. Each number but the counts is a tensor."""

    log_prob: torch.Tensor
    old_log_prob: torch.Tensor
    advantage: torch.Tensor
    """Before `options.advantage_limit` is applied."""
    timestep: torch.Tensor
    """On the scheduler's scale, which usually falls from 1000 to 0."""
    sigma: torch.Tensor
    next_sigma: torch.Tensor
    std: torch.Tensor
    """Of the Gaussian from which the next latent is drawn."""
    velocity_slope: torch.Tensor
    """How far the mean moves for a unit of velocity."""
    mean: torch.Tensor
    """Of that Gaussian, in the shape of a latent. Only this and `log_prob` carry a gradient."""
    base_mean: Callable[[], torch.Tensor]
    """The mean with LoRA switched off. It costs a forward, which only a term that asks for it pays."""
    step: int
    """Which denoising step this is, counted from 0."""
    steps: int
    options: Objective

    @property
    def log_ratio(self) -> torch.Tensor:
        return self.log_prob - self.old_log_prob

    @property
    def ratio(self) -> torch.Tensor:
        return self.log_ratio.exp()


class ScoredTokens(NamedTuple):
    """The trained tokens of one sequence, with one value for each. Nothing of a masked token can reach a loss."""

    log_prob: torch.Tensor
    old_log_prob: torch.Tensor
    reference_log_prob: torch.Tensor
    advantage: torch.Tensor
    correction: torch.Tensor
    """The importance weight for a sampler whose probabilities are not the trainer's."""
    options: TokenRecipe
    conventions: policies.Objective
    """The choices on which correct trainers differ, and which no option states."""
    vocabulary_log_probs: torch.Tensor | None = None
    """(tokens, vocabulary), where the oracle has them."""

    @property
    def log_ratio(self) -> torch.Tensor:
        return self.log_prob - self.old_log_prob

    @property
    def ratio(self) -> torch.Tensor:
        return self.log_ratio.exp()

    @property
    def distribution(self) -> torch.Tensor:
        """(tokens, vocabulary): the log-probabilities under the weights of the moment."""
        if self.vocabulary_log_probs is None:
            raise LookupError("here only the sampled tokens' log-probabilities are known, and not `distribution`")
        return self.vocabulary_log_probs
