"""What adapters are given and what they give back. Every call gets fresh tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

if TYPE_CHECKING:
    import torch

    from trainconform.contract.token_recipe import TokenRecipe

Item = TypeVar("Item")


@dataclass
class Text:
    """The conditioning of one prompt."""

    embeds: torch.Tensor
    """(rows, width). Rows past `length` are padding, with arbitrary values."""
    length: int
    image_shape: tuple[int, int, int]
    """(frames, height, width) in image tokens."""
    pooled: torch.Tensor | None = None
    """(pooled width,), in a family that has such an embedding."""
    image: torch.Tensor | None = None
    """The input image's tokens or channels, which the model gets after the latent's."""
    of_its_row: Mapping[str, Any] = field(default_factory=dict)
    """The other arguments with which a trainer's own sampler called the model, each as a batch of this row alone."""
    of_its_batch: Mapping[str, Any] = field(default_factory=dict)
    """Those that have no rows."""


@dataclass
class Rollout:
    """One sampled trajectory of T denoising steps."""

    index: int | None
    prompt: str
    timesteps: torch.Tensor
    """(T,)"""
    sigmas: torch.Tensor | None
    """(T + 1,)"""
    latents: torch.Tensor
    """(T + 1, image tokens, channels)"""
    log_probs: torch.Tensor
    """(T,)"""
    steps: list[int] | None
    """The SDE steps selected for training."""
    advantage: float
    reward: float
    positive: Text
    negative: Text | None
    exact_times: bool = False
    """Whether the timesteps are as the model had them, so that a forward in a narrow dtype rounds them no further."""


@dataclass
class Pair:
    """One train pair, read back from the trainer's own type."""

    latent: torch.Tensor
    next_latent: torch.Tensor
    timestep: float
    log_prob: float
    advantage: float
    reward: float
    positive: torch.Tensor
    """The embeddings, as in `Text.embeds`."""
    negative: torch.Tensor | None
    sigmas: tuple[float, float] | None = None
    """This sigma and the next, in a trainer that keeps them on the pair."""


class PairId(NamedTuple):
    """Stands for a train pair where only its place matters."""

    number: int
    sample: int

    @property
    def length(self) -> int:
        """In tokens, for a trainer that balances its shards by length."""
        return 1 + (5 * self.number**2 + 3 * self.number) % 17


@dataclass
class Payload(Generic[Item]):
    """Pairs, with the scheduler's table that travels beside them."""

    pairs: Sequence[Item]
    timesteps: torch.Tensor | None
    sigmas: torch.Tensor | None


@dataclass
class SdeStep:
    """A batch whose rows may be at different steps of one schedule."""

    timesteps: torch.Tensor
    """The whole table, (T,)."""
    sigmas: torch.Tensor
    """The whole table, (T + 1,)."""
    steps: list[int]
    """Each row's index into the tables."""
    latent: torch.Tensor
    """(rows, image tokens, channels)"""
    velocity: torch.Tensor
    """It and the latent may be in bf16."""
    noise_level: float


@dataclass
class Job:
    """All that one rank's training loop needs, besides its shard."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    """Records the gradient at each `step()` and changes no weight. Turn gradient clipping off."""
    device: torch.device
    forward_dtype: torch.dtype
    steps: int
    """Optimizer steps for this shard."""
    micro_batch_size: int
    clip_range: float
    advantage_limit: float
    noise_level: float
    guidance_scale: float
    true_cfg_scale: float | None
    joint_guidance: bool
    """Whether both sides of guidance go through the model as one batch."""
    num_train_timesteps: int
    rollout: int = 0
    """Counts the calls that get this same model and optimizer."""
    kept: dict[str, Any] = field(default_factory=dict)
    """The same dict in each of those calls. Keep the trainer's actor here, so that its state lives on."""


class PlannedStep(NamedTuple):
    """One optimizer step of a packing plan."""

    ranks: Sequence[Sequence[Sequence[int]]]
    """For each rank, for each micro-batch, its samples' indices in the case."""
    size: int | None = None
    """The step size that the trainer reports for loss scaling."""


@dataclass
class Completion:
    """One sequence that a language model sampled. Token 0 is padding, and token 1 ends a sequence."""

    prompt: list[int]
    tokens: list[int]
    """At most 16. The last is token 1, unless the completion was truncated."""
    mask: list[bool]
    """Which of `tokens` are trained on. None of a truncated completion's are."""
    log_probs: list[float]
    """Of `tokens` under the model as it is, so that every ratio is 1. In `objective`: the sampler's own."""
    advantage: float
    """NaN in `objective`, where the trainer works it out."""
    reward: float = 0.0
    rollout: int = 0
    """Its number in the batch. Under `several-rows`, neighbours with one number are the rows of one rollout."""


@dataclass
class TokenJob:
    """All that one rank of a language-model trainer needs, besides its completions."""

    model: torch.nn.Module
    """`model(input_ids, attention_mask, position_ids).logits`, which is `model.head(model.body(...))`.

    Rows may be padded on either side, or packed with positions that start again at 0.
    """
    optimizer: torch.optim.Optimizer
    """Records the gradient at each `step()` and changes no weight. Turn gradient clipping off."""
    device: torch.device
    steps: int
    """Optimizer steps for these completions. Each takes an equal share."""
    micro_batch_size: int


@dataclass(kw_only=True)
class ObjectiveJob(TokenJob):
    """Here each `step()` of an optimizer moves its model to other weights, which are the same on all ranks."""

    recipe: TokenRecipe
    """The options to give the trainer. Its sizes count all ranks."""
    reference_model: torch.nn.Module
    critic: torch.nn.Module
    """As `model`, with one logit for each token: its value."""
    critic_optimizer: torch.optim.Optimizer
    earlier: Sequence[list[Completion]] = ()
    """Under `second-batch`, this rank's share of a batch that the same trainer is to train on first."""
