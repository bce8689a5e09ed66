"""What one run of a job sampled and trained, in one form for diffusion and language jobs.

The comparisons read it, and so do the user's own laws. The fields that docs/own-objective.md shows are public.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trainconform.contract.lazy import torch
from trainconform.contract.observation import Line


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample:
    name: str
    rollout: int
    prompt: str
    request: Mapping[str, Any]
    """What the sampler was asked for, such as the temperature or the noise level."""
    drawn: torch.Tensor
    """The ids of the sampled tokens, or the latent before and after each denoising step."""
    reward: float | None
    """The planned one."""
    words: Sequence[str] = ()
    """The text of each sampled token."""
    is_truncated: bool = False
    own_rewards: Mapping[str, float | None] = field(default_factory=dict)
    """What each of the job's reward functions gave, before the planned value took its place."""
    sampler_state: torch.Tensor | None = None
    """It tells which weights drew the sample: an engine's change since the checkpoint, or the hidden states."""
    line: Line | None = None

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, kw_only=True)
class Row:
    """One row of a forward through which a gradient flowed."""

    name: str
    sample: Sample | None
    """None where the row is no sample as it was drawn, such as a latent that the job has noised anew."""
    rank: int
    label: tuple[object, ...]
    inputs: torch.Tensor
    """Two runs have the same row if its label is equal, and these numbers are equal but for rounding."""
    output: torch.Tensor
    gradient: torch.Tensor
    """At the model's output, over the number of ranks. It has a row for each sampled token, or one for a latent."""
    weights: torch.Tensor | None = None
    """In a language job: how strongly the step raises each token's log-probability."""
    timestep: float | None = None
    """In a diffusion job: as the model was given it."""

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    number: int
    """Counted through the whole run."""
    rollout: int
    """The last one that was drawn before it."""
    rows: Sequence[Row]
    largest_forward: int
    """In rows. It tells the size of a micro-batch."""
    gradient: Mapping[str, torch.Tensor]
    """By parameter, as the optimizer got it."""
    clipped_by: float
    """The factor that torch's `clip_grad_norm_` has put on the gradient."""
    rates: Sequence[float]
    """The learning rate of each group of parameters."""
    optimizer: str
    settings: Mapping[str, Mapping[str, Any]]
    """By parameter, those of its group in the optimizer. `lr` is the job's own rate."""
    before: Mapping[str, torch.Tensor]
    after: Mapping[str, torch.Tensor]
    """The trainable parameters."""
    line: Line | None
    loss_line: Line | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Training:
    samples: Sequence[Sample]
    steps: Sequence[Step]
    ranks: int
    precision: str
    trouble: str = ""
    """Why the run ended early, if it did."""
