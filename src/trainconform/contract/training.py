"""What one run of a job sampled and trained, in one form for diffusion and language jobs.

`launch.layout` and `launch.unchanged` compare two runs in this form, so they need no oracle and work for any loss. The
user's own laws read it too, and the fields that docs/own-objective.md shows are public.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainconform.contract.lazy import torch
from trainconform.contract.observation import Line


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    """One sampled completion or image."""

    name: str
    """How reports refer to the sample."""
    rollout: int
    prompt: str
    request: Mapping[str, Any]
    """What the sampler was asked for, such as the temperature or the noise level."""
    drawn: torch.Tensor
    """The ids of the sampled tokens, or the latent before and after each denoising step."""
    reward: float | None
    """The reward that the suite planned, which the job got in place of its reward functions' results."""
    words: Sequence[str] = ()
    """The text of each sampled token."""
    is_truncated: bool = False
    real_rewards: Mapping[str, float | None] = field(default_factory=dict)
    """The real result of each of the job's reward functions."""
    sampler_state: torch.Tensor | None = None
    """Identifies the weights that drew the sample: an engine's change since the checkpoint, or the hidden states."""
    line: Line | None = None
    """Where the job asked for the sample."""

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, kw_only=True)
class Row:
    """One row of a forward through which a gradient flowed."""

    name: str
    sample: Sample | None
    """The sample in the row, or None if it is not as it was drawn, such as a latent that the job has noised anew."""
    rank: int
    label: tuple[object, ...]
    """The part of the row's identity that must match exactly between two runs, such as its network and prompt."""
    inputs: torch.Tensor
    """The numeric part of the row's identity, which may differ between two runs by rounding."""
    output: torch.Tensor
    gradient: torch.Tensor
    """The gradient at the model's output, divided by the number of ranks.

    It has one row for each sampled token, or a single row for a latent.
    """
    weights: torch.Tensor | None = None
    """In a language job, how strongly the step raises each token's log-probability."""
    timestep: float | None = None
    """In a diffusion job, the timestep as the model was given it."""

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """One optimizer step, over all ranks."""

    number: int
    """The step's index in the whole run."""
    rollout: int
    """The number of the last rollout that was drawn before the step."""
    rows: Sequence[Row]
    largest_forward: int
    """The most rows in one forward, which shows the size of a micro-batch."""
    gradient: Mapping[str, torch.Tensor]
    """The gradient of each parameter, as the optimizer got it."""
    clipped_by: float
    """The factor by which torch's `clip_grad_norm_` multiplied the gradient."""
    rates: Sequence[float]
    """The learning rate of each group of parameters."""
    optimizer: str
    """The name of the optimizer's class."""
    settings: Mapping[str, Mapping[str, Any]]
    """For each parameter, the settings of its group in the optimizer. `lr` is the job's own rate."""
    before: Mapping[str, torch.Tensor]
    """The trainable parameters before the step."""
    after: Mapping[str, torch.Tensor]
    """The trainable parameters after the step."""
    line: Line | None
    """Where the job takes the step."""
    loss_line: Line | None = None
    """Where the job computes its loss, if that is known."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Training:
    """One run of a job."""

    samples: Sequence[Sample]
    steps: Sequence[Step]
    ranks: int
    precision: str
    trouble: str = ""
    """Why the run ended early, if it did."""
