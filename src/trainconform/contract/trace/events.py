"""The trace events that both diffusion and language jobs have, and helpers that keep large tensors in them small.

They record the training itself: forwards, backward passes, optimizer steps and collectives. Every trainer does those
through torch, so the laws can follow a job without knowing its code.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trainconform.contract.launches import Stuck
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Line
from trainconform.contract.raised import Raised

_MOST_ROWS = 4096
_FOLDED_ROWS = 512


class Parsed(NamedTuple):
    """The trainer's own parser read the command line. Each option is named by its first long flag."""

    values: Mapping[str, Any]
    changed: Sequence[str]
    """The options that the command line sets to another value than their default."""


class RolloutBegan(NamedTuple):
    """The job began to draw the samples of a new rollout."""

    number: int
    kind: str = "usual"
    """Which rewards and texts the suite has planned for the rollout."""


class Forwarded(NamedTuple):
    """A model was called. For a language model, `output` is the last hidden state."""

    rank: int
    network: str
    inputs: Mapping[str, Any]
    output: torch.Tensor
    tracks_gradient: bool
    line: Line | None


class Differentiated(NamedTuple):
    """A backward pass reached the output of a forward."""

    rank: int
    forward: int
    """The number of the `Forwarded` event."""
    gradient: torch.Tensor
    backward_pass: int = 0
    """The number of the pass on this rank. The forwards of one pass are one micro-batch."""
    loss_line: Line | None = None


class Piece(NamedTuple):
    """One rank's shard of a tensor. The observer joins the shards itself, so that watching adds no collective."""

    values: torch.Tensor
    place: int = 0
    """The shard's index along `axis`."""
    axis: int = 0


class Stepping(NamedTuple):
    """A rank is about to take an optimizer step. Large tensors are `folded`."""

    rank: int
    weights: Mapping[str, Piece]
    gradients: Mapping[str, Piece]
    trainable: Sequence[str]
    held: frozenset[str]
    """The names of the weights that the optimizer holds."""
    optimizer: str
    groups: Sequence[Mapping[str, Any]]
    """The settings of each of the optimizer's parameter groups."""
    lora_scales: frozenset[float]
    """The distinct scales of the model's LoRA layers."""
    skipped: bool
    """Whether a loss scaler skips the step because of an overflow."""
    line: Line | None
    clipped_by: float = 1.0
    """The factor by which `clip_grad_norm_` has multiplied the gradient since the step before."""
    group_of: Mapping[str, int] = {}
    """For each weight that the optimizer holds, the index of its group in `groups`."""


class Stepped(NamedTuple):
    """A rank has taken an optimizer step."""

    rank: int
    weights: Mapping[str, Piece]
    """The trainable weights after the step."""


class Sharded(NamedTuple):
    """A model was sharded with FSDP."""

    reduce_dtype: torch.dtype | None
    """The dtype in which gradients are reduced. None means the dtype of the weights."""


class Collective(NamedTuple):
    """A rank issued a collective, such as an all-reduce."""

    rank: int
    operation: str
    line: Line | None


class CheckpointKept(NamedTuple):
    """The job's checkpoints were copied as they stood, for a later run to resume from."""

    rollout: int
    steps: int


class Warned(NamedTuple):
    """A warning for the report was noted in one of the job's processes."""

    text: str


class Ended(NamedTuple):
    """The run ended. With neither `raised` nor `stuck`, the job finished or the suite had seen enough."""

    ranks: int
    raised: Raised | None = None
    stuck: Stuck | None = None


def is_folded(shape: Sequence[int]) -> bool:
    """Returns whether `folded` shrinks a tensor of this shape."""
    return len(shape) == 2 and shape[0] > _MOST_ROWS


def folded(tensor: torch.Tensor) -> torch.Tensor:
    """Shrinks a matrix with a row for each token of a vocabulary to 512 rows, by adding row i to row i % 512.

    A trace would otherwise take gigabytes. Folding is linear, so sums and multiples can still be compared. Other
    tensors are returned as they are.
    """
    if not is_folded(tensor.shape):
        return tensor
    whole, rest = tensor.split([len(tensor) - len(tensor) % _FOLDED_ROWS, len(tensor) % _FOLDED_ROWS])
    sums: torch.Tensor = whole.reshape(-1, _FOLDED_ROWS, tensor.shape[1]).sum(0, dtype=torch.float32)
    sums[: len(rest)] += rest
    return sums


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """Returns three pseudo-random projections of a weight, which are equal for two copies and differ after any step.

    They show whether an engine has the trainer's current weights, without putting the weights into the trace.
    """
    values = folded(tensor.detach().cpu()).double().flatten()
    positions = values.new_ones(len(values)).cumsum(0)
    directions = (positions.square() * values.new_tensor([[0.37], [1.11], [2.03]])).sin()
    return directions @ values
