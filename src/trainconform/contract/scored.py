"""Defines the argument of a loss term or a weight: one sample with the model's scores for it.

The oracle runs the model and fills in one of these types, so that a term is only a short formula on its fields. The
suite's own terms and a user's formulas get the same types, which lets a user replace any term.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from trainconform.contract import policies
from trainconform.contract.lazy import torch
from trainconform.contract.recipe import LossOptions
from trainconform.contract.token_recipe import TokenRecipe


class ScoredPair(NamedTuple):
    """One denoising step of one sample, under the current weights. Each number but the counts is a tensor."""

    log_prob: torch.Tensor
    old_log_prob: torch.Tensor
    advantage: torch.Tensor
    """The advantage, before `options.advantage_limit` is applied."""
    timestep: torch.Tensor
    """The timestep on the scheduler's scale, which usually falls from 1000 to 0."""
    sigma: torch.Tensor
    next_sigma: torch.Tensor
    std: torch.Tensor
    """The standard deviation of the Gaussian from which the next latent is drawn."""
    velocity_slope: torch.Tensor
    """How far the mean moves for a unit of velocity."""
    mean: torch.Tensor
    """The mean of that Gaussian, in the shape of a latent. Only this and `log_prob` carry a gradient."""
    base_mean: Callable[[], torch.Tensor]
    """Returns the mean with LoRA switched off. It is a function because it costs a forward."""
    step: int
    """Which denoising step this is, counted from 0."""
    steps: int
    """The number of denoising steps in the sample."""
    options: LossOptions

    @property
    def log_ratio(self) -> torch.Tensor:
        return self.log_prob - self.old_log_prob

    @property
    def ratio(self) -> torch.Tensor:
        return self.log_ratio.exp()


class NoisedSample(NamedTuple):
    """A finished sample under fresh noise, as NFT, AWM and DPO train on. Each number is a tensor."""

    velocity: torch.Tensor
    """The model's prediction, with guidance. Only this carries a gradient."""
    old_velocity: torch.Tensor
    """The prediction of the policy that drew the sample."""
    base_velocity: torch.Tensor
    """The prediction of the model that the job began with."""
    ema_velocity: torch.Tensor
    """The prediction of the EMA model, if `options.ema_kl_beta` is set."""
    latent: torch.Tensor
    """What the model was given: (1 − sigma) · clean + sigma · noise."""
    clean: torch.Tensor
    """The finished sample's latent."""
    noise: torch.Tensor
    timestep: torch.Tensor
    sigma: torch.Tensor
    advantage: torch.Tensor
    """The advantage, before `options.advantage_limit` is applied."""
    options: LossOptions
    partner: NoisedSample | None = None
    """Another sample of the prompt that this step trains on at the same time and under the same noise."""

    def error_of(self, velocity: torch.Tensor) -> torch.Tensor:
        """Returns the flow-matching loss of a prediction."""
        return (velocity - (self.noise - self.clean)).square().mean()

    @property
    def log_prob(self) -> torch.Tensor:
        """The negative flow-matching loss, which these objectives use in place of a log-probability."""
        return -self.error_of(self.velocity)

    @property
    def ratio(self) -> torch.Tensor:
        return (self.log_prob + self.error_of(self.old_velocity)).exp()


class ScoredTokens(NamedTuple):
    """The trained tokens of one sequence. Each tensor has one value for each, and masked tokens are left out."""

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
    """The log-probs of the whole vocabulary, of shape (tokens, vocabulary), if the oracle has them."""

    @property
    def log_ratio(self) -> torch.Tensor:
        return self.log_prob - self.old_log_prob

    @property
    def ratio(self) -> torch.Tensor:
        return self.log_ratio.exp()

    @property
    def distribution(self) -> torch.Tensor:
        """The log-probs of the whole vocabulary under the current weights, of shape (tokens, vocabulary)."""
        if self.vocabulary_log_probs is None:
            raise LookupError("here only the sampled tokens' log-probabilities are known, and not `distribution`")
        return self.vocabulary_log_probs
