"""What was seen of a trainer, as plain data. A law gets this and the policies, and never a live trainer."""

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
MAIN_NETWORK = "transformer"


def digest(tensors: Iterable[torch.Tensor | None]) -> bytes:
    """Equal for equal values and shapes."""
    summed = hashlib.blake2b()
    for tensor in tensors:
        summed.update(b"none" if tensor is None else str(tensor.shape).encode() + tensor.double().numpy().tobytes())
    return summed.digest()


@dataclass(frozen=True, eq=False)
class Weights:
    """A model's parameters at one moment, whole and on the CPU.

    A name starts with its network's, as in `transformer.proj_out.weight`. A LoRA layer adds
    `lora_A.weight` and `lora_B.weight` beside its `weight`.
    """

    tensors: Mapping[str, torch.Tensor]
    trainable: tuple[str, ...]
    """In the order in which a gradient lists them."""

    @cached_property
    def _identity(self) -> object:
        return tuple(self.tensors), self.trainable, digest(self.tensors.values())

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weights) and self._identity == other._identity


class Source(NamedTuple):
    """What a row of a diffusion model's input was made from."""

    sample: int
    step: int | None = None
    """The denoising step whose latent it is. None if it is the finished sample under fresh noise."""
    noise: torch.Tensor | None = None
    noise_share: float = 0.0
    """By what the noise was multiplied."""
    is_certain: bool = True
    """If not, other samples would have given the same row."""


@dataclass(frozen=True)
class Forward:
    """One call of the model."""

    rows: Sequence[int | None]
    """The number of each row's pair or sequence. None where it is none of the rollout's."""
    inputs: Mapping[str, Any]
    output: torch.Tensor
    rank: int = 0
    path: str = "the training loop"
    """Which of the trainer's code built the inputs."""
    network: str = MAIN_NETWORK
    negative_rows: frozenset[int] = frozenset()
    """In a launch: the places of the rows that have the negative text."""
    line: Line | None = None
    reached_rows: frozenset[int] = frozenset()
    """In a launch: the places of the rows that got a gradient."""
    log_ratios: torch.Tensor | None = None
    """In a launch: what the trainer next gave to `exp`, to make the ratios of these rows."""
    gradient: torch.Tensor | None = None
    """In a launch: that of the loss, at `output`."""
    sources: Sequence[Source | None] = ()
    """Of each row, in a launch whose objective is not GRPO's."""

    @property
    def positive_rows(self) -> list[int | None]:
        return [row for place, row in enumerate(self.rows) if place not in self.negative_rows]


@dataclass(frozen=True)
class Step:
    """One optimizer step."""

    forwards: Sequence[Forward]
    """Of all ranks, those that a gradient can flow through."""
    weights: Weights
    gradients: Sequence[torch.Tensor]
    """Each whole copy of the gradient that the ranks hold, as one fp64 vector."""
    other_forwards: Sequence[Forward] = ()
    """In a launch: those that no gradient flowed back through."""

    @property
    def members(self) -> set[int]:
        return {row for forward in self.forwards for row in forward.positive_rows if row is not None}


@dataclass(frozen=True)
class Observation(Generic[Sample]):
    """One rollout, and the training on it."""

    recipe: Recipe
    samples: Sequence[Sample]
    weights: Weights
    """Before the first step."""
    steps: Sequence[Step]
    unstepped: Sequence[Forward] = ()
    """Forwards that no optimizer step followed."""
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

    @property
    def trained(self) -> list[Observation[Completion]]:
        return [self.actor, self.critic] if self.recipe.estimator == "gae" else [self.actor]


def pairs_of(rollouts: Sequence[Rollout]) -> list[tuple[Rollout, int]]:
    """A pair's number is its place in this list."""
    return [(rollout, step) for rollout in rollouts for step in rollout.steps or ()]
