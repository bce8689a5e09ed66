"""The events that only a diffusion job gives. Its requests to the engine are `launches.Served`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from trainconform.contract.data import Rollout
from trainconform.contract.launches import Drawn
from trainconform.contract.lazy import torch


class WeightsSent(NamedTuple):
    engine: str
    names: Sequence[str]


class Sampled(NamedTuple):
    """A sample of the current rollout, with the reward that is planned for it."""

    sample: Rollout
    log_probs: torch.Tensor
    """The true ones. Those that an engine reports differ a little."""
    drawn: Drawn | None = None
    """Where the trainer sampled by itself."""


class Decoded(NamedTuple):
    """The VAE was called, which shows that these forwards were the sampler's."""

    rank: int
    forwards: Sequence[int]


class ImageRewarded(NamedTuple):
    sampled: int
    """The number of its `Sampled` event."""
    prompt: str


class NoiseDrawn(NamedTuple):
    rank: int
    noise: torch.Tensor


class WeightsHeld(NamedTuple):
    """The trainable weights of rank 0, at a forward without a gradient, if they have changed since the last such."""

    tensors: Mapping[str, torch.Tensor]


class Exponentiated(NamedTuple):
    """What the trainer gave to `exp` with a gradient, as it does to make ratios."""

    rank: int
    values: torch.Tensor
