"""Defines the types that the suite passes to an adapter's methods, and that those methods return.

They belong to no trainer, so an adapter converts them to its trainer's own types and back. `trainconform` exports them.
Every call gets fresh tensors, so a trainer that changes one in place cannot affect another case.
"""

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
    """The token embeddings, of shape (tokens, width). Rows past `length` are padding, with arbitrary values."""
    length: int
    image_shape: tuple[int, int, int]
    """The (frames, height, width) of the image to generate, in image tokens."""
    pooled: torch.Tensor | None = None
    """One embedding for the whole text, of shape (pooled width,), in a model family that has one."""
    image: torch.Tensor | None = None
    """The input image's tokens or channels, which the model gets after the latent's."""
    of_its_row: Mapping[str, Any] = field(default_factory=dict)
    """The model's other per-sample arguments, as a trainer's own sampler passed them. Each is a batch of one."""
    of_its_batch: Mapping[str, Any] = field(default_factory=dict)
    """The model's other arguments that are the same for all samples of a batch."""


@dataclass
class Rollout:
    """One sampled trajectory of T denoising steps."""

    index: int | None
    """The number that the trainer's data source gave the sample, if any."""
    prompt: str
    timesteps: torch.Tensor
    """The scheduler's timesteps, of shape (T,)."""
    sigmas: torch.Tensor | None
    """The scheduler's sigmas, of shape (T + 1,), or None if the sampler does not store them."""
    latents: torch.Tensor
    """The initial noise and the latent after each step, of shape (T + 1, image tokens, channels)."""
    log_probs: torch.Tensor
    """The log-probability of each step under the sampler, of shape (T,)."""
    steps: list[int] | None
    """The SDE steps selected for training."""
    advantage: float
    reward: float
    positive: Text
    """The conditioning of the prompt."""
    negative: Text | None
    """The conditioning of the negative prompt, for guidance."""
    exact_times: bool = False
    """Whether the timesteps were read from the model's input, so that they are already rounded to its dtype."""


@dataclass
class Pair:
    """One train pair, which is one denoising step of one sample, converted back from the trainer's own type."""

    latent: torch.Tensor
    next_latent: torch.Tensor
    timestep: float
    log_prob: float
    advantage: float
    reward: float
    positive: torch.Tensor
    """The prompt's embeddings, as in `Text.embeds`."""
    negative: torch.Tensor | None
    sigmas: tuple[float, float] | None = None
    """This step's sigma and the next, in a trainer that keeps them on the pair."""


class PairId(NamedTuple):
    """A placeholder for a train pair, in checks that only ask which rank or micro-batch the pair goes to."""

    number: int
    """The pair's index among all pairs."""
    sample: int
    """The index of the sample that the pair belongs to."""

    @property
    def length(self) -> int:
        """An irregular length of 1 to 17 tokens, for a trainer that balances its shards by length."""
        return 1 + (5 * self.number**2 + 3 * self.number) % 17


@dataclass
class Payload(Generic[Item]):
    """Train pairs, together with the scheduler's timesteps and sigmas."""

    pairs: Sequence[Item]
    timesteps: torch.Tensor | None
    sigmas: torch.Tensor | None


@dataclass
class SdeStep:
    """The input of one SDE step: a batch whose rows may be at different steps of one schedule."""

    timesteps: torch.Tensor
    """The whole schedule's timesteps, of shape (T,)."""
    sigmas: torch.Tensor
    """The whole schedule's sigmas, of shape (T + 1,)."""
    steps: list[int]
    """Each row's index into the schedule."""
    latent: torch.Tensor
    """The current latents, of shape (rows, image tokens, channels)."""
    velocity: torch.Tensor
    """The model's prediction. Both the velocity and the latent may be in bf16."""
    noise_level: float


@dataclass
class Job:
    """All that one rank of a diffusion trainer needs to run its training loop, besides its shard of the pairs."""

    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    """Records the gradient at each `step()` and changes no weight. Turn gradient clipping off."""
    device: torch.device
    forward_dtype: torch.dtype
    steps: int
    """The number of optimizer steps to take on this shard."""
    micro_batch_size: int
    clip_range: float
    advantage_limit: float
    """The size to which advantages are clamped."""
    noise_level: float
    guidance_scale: float
    true_cfg_scale: float | None
    joint_guidance: bool
    """Whether both sides of guidance go through the model as one batch."""
    num_train_timesteps: int
    rollout: int = 0
    """The number of earlier calls that got this same model and optimizer."""
    kept: dict[str, Any] = field(default_factory=dict)
    """A dict that all calls with this model share. Keep the trainer's actor here, so that its state lives on."""


class PlannedStep(NamedTuple):
    """One optimizer step of a packing plan."""

    ranks: Sequence[Sequence[Sequence[int]]]
    """The indices of the case's samples, by rank and then by micro-batch."""
    size: int | None = None
    """The step size that the trainer reports for loss scaling."""


@dataclass
class Completion:
    """One sequence that a language model sampled. Token 0 is padding, and token 1 ends a sequence."""

    prompt: list[int]
    tokens: list[int]
    """The sampled tokens, at most 16. The last is token 1, unless the completion was truncated."""
    mask: list[bool]
    """Whether each of `tokens` is trained on. No token of a truncated completion is."""
    log_probs: list[float]
    """The log-probs of `tokens` under the current model, so that every ratio is 1.

    In the contract `objective` they are the sampler's instead.
    """
    advantage: float
    """The advantage. It is NaN in the contract `objective`, where the trainer computes it."""
    reward: float = 0.0
    rollout: int = 0
    """The rollout's number in the batch. Under the option `several-rows`, neighbouring completions may share one."""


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
    """The number of optimizer steps to take on these completions. Each takes an equal share."""
    micro_batch_size: int


@dataclass(kw_only=True)
class ObjectiveJob(TokenJob):
    """A `TokenJob` that starts from rewards.

    Here each optimizer `step()` moves its model to other weights, which are the same on all ranks.
    """

    recipe: TokenRecipe
    """The options to give the trainer. Its sizes count all ranks."""
    reference_model: torch.nn.Module
    critic: torch.nn.Module
    """A value model. It is called like `model`, and its one logit for each token is that token's value."""
    critic_optimizer: torch.optim.Optimizer
    earlier: Sequence[list[Completion]] = ()
    """Under the option `second-batch`, this rank's share of a batch that the same trainer is to train on first."""
