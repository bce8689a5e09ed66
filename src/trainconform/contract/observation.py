"""The record of how a trainer trained on one rollout: its forwards, weights and gradients.

A law gets this plain data and the declared policies, and never a live trainer. Calls of a trainer's loop and whole
diffusion launches are both recorded in this form, so that the same code can compare either with the oracle.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from trainconform.contract.data import Completion, Rollout
from trainconform.contract.recipe import Recipe
from trainconform.contract.token_recipe import TokenRecipe

if TYPE_CHECKING:
    import torch

Sample = TypeVar("Sample", Rollout, Completion)
Line = tuple[str, int]
"""A place in the trainer's code: a file and a line number."""
MAIN_NETWORK = "transformer"
"""The name of a model's first or only network. The names of that network's weights start with it."""


def digest(tensors: Iterable[torch.Tensor | None]) -> bytes:
    """Returns a hash of the tensors' shapes and values, whatever their dtypes."""
    hasher = hashlib.blake2b()
    for tensor in tensors:
        hasher.update(b"none" if tensor is None else str(tensor.shape).encode() + tensor.double().numpy().tobytes())
    return hasher.digest()


@dataclass(frozen=True, eq=False)
class Weights:
    """A model's parameters at one moment, whole and on the CPU.

    A name starts with its network's, as in `transformer.proj_out.weight`. A LoRA layer adds
    `lora_A.weight` and `lora_B.weight` beside its `weight`.
    """

    tensors: Mapping[str, torch.Tensor]
    trainable: tuple[str, ...]
    """The names of the trainable parameters, in the order in which a flattened gradient has them."""

    @cached_property
    def _identity(self) -> object:
        return tuple(self.tensors), self.trainable, digest(self.tensors.values())

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weights) and self._identity == other._identity


class Source(NamedTuple):
    """The sample from which one row of a diffusion model's input was made."""

    sample: int
    """The sample's index in the rollout."""
    step: int | None = None
    """The denoising step whose latent the row is. None means that it is the finished sample under fresh noise."""
    noise: torch.Tensor | None = None
    """That fresh noise."""
    noise_share: float = 0.0
    """The factor on that noise in the row, which is a mixture of the noise and the finished sample."""
    is_certain: bool = True
    """False if other samples would have given the same row."""


@dataclass(frozen=True)
class Forward:
    """One call of the model."""

    rows: Sequence[int | None]
    """The number of the pair or sequence in each row, or None for a row that belongs to no sample of the rollout."""
    inputs: Mapping[str, Any]
    output: torch.Tensor
    rank: int = 0
    path: str = "the training loop"
    """Names the part of the trainer that built the inputs, for a report."""
    network: str = MAIN_NETWORK
    negative_rows: frozenset[int] = frozenset()
    """In a launch, the indices of the rows that have the negative text."""
    line: Line | None = None
    reached_rows: frozenset[int] = frozenset()
    """In a launch, the indices of the rows that got a gradient."""
    log_ratios: torch.Tensor | None = None
    """In a launch, the next tensor that the trainer passed to `exp`, which holds the log-ratios of these rows."""
    gradient: torch.Tensor | None = None
    """In a launch, the gradient of the loss at `output`."""
    sources: Sequence[Source | None] = ()
    """In a launch whose objective is not GRPO's, the source of each row."""

    @property
    def positive_rows(self) -> list[int | None]:
        return [row for index, row in enumerate(self.rows) if index not in self.negative_rows]


@dataclass(frozen=True)
class Step:
    """One optimizer step."""

    forwards: Sequence[Forward]
    """The forwards through which a gradient can flow, from all ranks."""
    weights: Weights
    """The weights before the step."""
    gradients: Sequence[torch.Tensor]
    """The gradient as one fp64 vector. There are several if the ranks hold several whole copies of it."""
    other_forwards: Sequence[Forward] = ()
    """In a launch, the forwards that no gradient flowed back through."""

    @property
    def members(self) -> set[int]:
        """The numbers of the pairs or sequences that the step trains on."""
        return {row for forward in self.forwards for row in forward.positive_rows if row is not None}


@dataclass(frozen=True)
class Observation(Generic[Sample]):
    """One rollout, and the training on it."""

    recipe: Recipe
    samples: Sequence[Sample]
    weights: Weights
    """The weights before the first step."""
    steps: Sequence[Step]
    unstepped: Sequence[Forward] = ()
    """The forwards that no optimizer step followed."""
    device: str = "cpu"

    @property
    def forwards(self) -> list[Forward]:
        return [*(forward for step in self.steps for forward in step.forwards), *self.unstepped]


@dataclass(frozen=True)
class Update:
    """All the training of a language model on one generation batch."""

    recipe: TokenRecipe
    actor: Observation[Completion]
    critic: Observation[Completion]
    reference: Weights
    """The weights of the reference model."""

    @property
    def trained(self) -> list[Observation[Completion]]:
        """The observations of the models that the recipe trains."""
        return [self.actor, self.critic] if self.recipe.estimator == "gae" else [self.actor]


def pairs_of(rollouts: Sequence[Rollout]) -> list[tuple[Rollout, int]]:
    """Lists each sample with each of its trained denoising steps. A pair's number is its index in this list."""
    return [(rollout, step) for rollout in rollouts for step in rollout.steps or ()]
