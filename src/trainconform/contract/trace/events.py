"""The events that any job gives, whatever its model."""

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
    """The command line, as the trainer's own parser read it. An option goes by its first long flag."""

    values: Mapping[str, Any]
    changed: Sequence[str]
    """The options that were written, and not as their default."""


class RolloutBegan(NamedTuple):
    number: int
    kind: str = "usual"
    """Which rewards and texts are planned for it."""


class Forwarded(NamedTuple):
    """One call of a model. The output of a language model is its last hidden state."""

    rank: int
    network: str
    inputs: Mapping[str, Any]
    output: torch.Tensor
    tracks_gradient: bool
    line: Line | None


class Differentiated(NamedTuple):
    """The gradient at the output of a forward."""

    rank: int
    forward: int
    gradient: torch.Tensor
    backward_pass: int = 0
    """Counted on each rank. The forwards of one pass are one micro-batch."""
    loss_line: Line | None = None


class Piece(NamedTuple):
    """One rank's part of a tensor. The observer joins them, so that watching adds no collective."""

    values: torch.Tensor
    place: int = 0
    axis: int = 0


class Stepping(NamedTuple):
    """What a rank holds just before an optimizer step. Large tensors are `folded`."""

    rank: int
    weights: Mapping[str, Piece]
    gradients: Mapping[str, Piece]
    trainable: Sequence[str]
    held: frozenset[str]
    """The weights that the optimizer has."""
    optimizer: str
    groups: Sequence[Mapping[str, Any]]
    lora_scales: frozenset[float]
    skipped: bool
    """By a loss scaler, which had found an overflow."""
    line: Line | None
    clipped_by: float = 1.0
    """The factor that `clip_grad_norm_` has put on the gradient since the step before."""
    group_of: Mapping[str, int] = {}
    """For each weight that the optimizer has, its place in `groups`."""


class Stepped(NamedTuple):
    rank: int
    weights: Mapping[str, Piece]
    """The trainable ones."""


class Sharded(NamedTuple):
    reduce_dtype: torch.dtype | None
    """None is the dtype of the weights."""


class Collective(NamedTuple):
    rank: int
    operation: str
    line: Line | None


class CheckpointKept(NamedTuple):
    """The job's checkpoints were copied as they stood, for a later run to resume from."""

    rollout: int
    steps: int


class Warned(NamedTuple):
    text: str


class Ended(NamedTuple):
    """The last event. With neither `raised` nor `stuck`, the job came to its end or the suite had seen enough."""

    ranks: int
    raised: Raised | None = None
    stuck: Stuck | None = None


def is_folded(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and shape[0] > _MOST_ROWS


def folded(tensor: torch.Tensor) -> torch.Tensor:
    """A matrix with a row for each token of a vocabulary, with every 512th row added up. Others stay as they are.

    A trace would otherwise take gigabytes. Folding is linear, so sums and multiples can still be compared.
    """
    if not is_folded(tensor.shape):
        return tensor
    whole, rest = tensor.split([len(tensor) - len(tensor) % _FOLDED_ROWS, len(tensor) % _FOLDED_ROWS])
    sums: torch.Tensor = whole.reshape(-1, _FOLDED_ROWS, tensor.shape[1]).sum(0, dtype=torch.float32)
    sums[: len(rest)] += rest
    return sums


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """A few sums over a weight, each with other factors. They are equal for two copies, and differ after any step."""
    values = folded(tensor.detach().cpu()).double().flatten()
    return (
        values.new_ones(len(values)).cumsum(0).square() * values.new_tensor([[0.37], [1.11], [2.03]])
    ).sin() @ values
