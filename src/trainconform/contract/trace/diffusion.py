"""The trace events that only a diffusion job has. Its requests to the engine are recorded as `launches.Served`.

They let the suite connect each trained latent with the sample that it came from, and with the weights that drew that
sample. A trainer that samples with its own model sends no request, so its sampling is recognised by `Decoded`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trainconform.contract.data import Rollout
from trainconform.contract.launches import Drawn
from trainconform.contract.lazy import torch


class WeightsSent(NamedTuple):
    """The trainer sent the weights with these names to a sampling engine."""

    engine: str
    names: Sequence[str]


class Sampled(NamedTuple):
    """A sample of the current rollout was drawn. It holds the reward that the suite has planned for it."""

    sample: Rollout
    log_probs: torch.Tensor
    """The true log-probs. An engine reports slightly different ones."""
    drawn: Drawn | None = None
    """How the sample was made, if the trainer sampled by itself."""


class Decoded(NamedTuple):
    """A rank called the VAE's decoder, which shows that its preceding forwards were sampling."""

    rank: int
    forwards: Sequence[int]
    """The event numbers of those forwards."""


class ImageRewarded(NamedTuple):
    """The reward model was given a sample's image, together with this prompt."""

    sampled: int
    """The number of the sample's `Sampled` event."""
    prompt: str


class NoiseDrawn(NamedTuple):
    """The trainer drew Gaussian noise, which it may mix into a finished sample to train on."""

    rank: int
    noise: torch.Tensor


class WeightsHeld(NamedTuple):
    """Rank 0 ran a forward without a gradient on these trainable weights. Only changes are recorded.

    This shows which weights a trainer sampled with, since it may swap in others, such as an EMA, between its steps.
    """

    tensors: Mapping[str, torch.Tensor]


class Exponentiated(NamedTuple):
    """The trainer called `exp` on a tensor that tracks gradients, as it does to turn log-ratios into ratios.

    The suite cannot see the old log-probs that a trainer stores. These values let `launch.on-policy` check them.
    """

    rank: int
    values: torch.Tensor
