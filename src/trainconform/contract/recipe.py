"""The recipe, which says what a job is asked to do: its model family, objective, sizes and optimizer.

Each trainer's options are translated into a recipe, so that the oracle can compute the expected result without knowing
the trainer. NFT, AWM and DPO, which some fields name, are objectives that train on finished samples under fresh noise,
where GRPO trains on the sampler's own denoising steps.
"""

import math
from dataclasses import dataclass, fields
from typing import Literal, TypeVar

Precision = Literal["fp32", "bf16", "fp16"]
Part = TypeVar("Part", "LossOptions", "Dynamics")
DEFAULT_FAMILY = "qwen-image"
ANOTHER_NETWORK = "another network"
"""The `algorithm` of a job that keeps the diffusion model frozen. The names of its trained weights start with this."""


@dataclass(frozen=True, kw_only=True)
class LossOptions:
    """The settings of the loss terms."""

    clip_range: float = math.inf
    clip_range_high: float | None = None
    """The upper clip range, if the ratio may rise further than it may fall."""
    dual_clip: float = math.inf
    """The greatest ratio that counts for a negative advantage."""
    advantage_limit: float = math.inf
    """The size to which advantages are clamped."""
    kl_beta: float = 0.0
    kl_variance: Literal["step", "rate", "none"] = "step"
    """What the KL term divides by: twice the variance of the step, twice that per unit of sigma, or nothing."""
    kl_of: Literal["mean", "velocity"] = "mean"
    """Whether the KL term compares the step's mean or the velocity with the base model's."""
    ema_kl_beta: float = 0.0
    """The coefficient of a term on the distance from the EMA model's velocity."""
    nft_beta: float = 1.0
    dpo_beta: float = 1.0
    error_power: float = 1.0
    sigma_power: float = 0.0
    error_scale: float = 1.0
    """AWM's negative log-probability is error_scale × sigma ** sigma_power × flow-matching error ** error_power."""

    @property
    def clip_bounds(self) -> tuple[float, float]:
        return 1 - self.clip_range, 1 + (self.clip_range if self.clip_range_high is None else self.clip_range_high)


@dataclass(frozen=True, kw_only=True)
class Dynamics:
    """The settings on which a denoising step's log-probability depends, besides the model, sample and policies."""

    noise_level: float = 0.7
    guidance_scale: float = 0.0
    true_cfg_scale: float | None = None
    second_guidance_scale: float | None = None
    """The guidance scale of the second network, in a family that has two."""
    num_train_timesteps: int = 1000


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The other settings that reach the sampler. None leaves a setting to the trainer."""

    denoising_steps: int = 10
    shift: float | None = None
    """The flow-matching time shift."""
    negative_prompt: str | None = None
    height: int | None = None
    width: int | None = None
    frames: int | None = None


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """How much a job samples, and how it divides that into steps and micro-batches."""

    ranks: int = 1
    rollouts: int = 1
    prompts: int = 1
    """The number of prompts in one rollout, over all ranks."""
    group_size: int = 1
    """The number of samples for each prompt."""
    spreads_groups: bool = False
    """Whether every rank makes an equal part of each group, whose size must then be a multiple of the ranks."""
    request_size: int | None = None
    """The most samples in one request to the engine."""
    sde_window: int | None = None
    """How many denoising steps of a sample draw noise. None means all."""
    sde_candidates: tuple[int, ...] | None = None
    """The denoising steps from which that window is chosen."""
    window_moves: bool = False
    """Whether the window is chosen anew for each rollout, or more often."""
    skipped_last: int = 0
    """How many of the last denoising steps are never trained on."""
    trained_steps: int | None = None
    """How many of a sample's remaining steps the trainer picks to train on. None means all."""
    trains_every_sample: bool = True
    """False if the objective picks among a group's samples, as DPO does."""
    steps: int = 1
    """The number of optimizer steps for one rollout."""
    passes: int = 1
    """How often each pair is trained on."""
    micro_batch_size: int = 1
    """The number of train pairs in a micro-batch. A pair is one denoising step of one sample."""
    leaves_remainder: bool = False
    """Whether gradient accumulation leaves some micro-batches over after a rollout's last step."""
    tile_samples: int | None = None
    """The number of samples in a micro-batch, if a micro-batch is a grid of samples by denoising steps."""


@dataclass(frozen=True, kw_only=True)
class Optimizing:
    """The settings of the optimizer, its schedule and the EMA. None leaves a setting to the trainer."""

    optimizer: Literal["adamw"] | None = None
    learning_rate: float | None = None
    learning_rate_is_constant: bool = True
    schedule: Literal["constant", "linear", "cosine"] | None = None
    """What a learning rate that is not constant does after its warm-up from 0. None means unknown."""
    warmup_steps: int = 0
    schedule_steps: int | None = None
    """The number of steps in which the rate falls to `final_rate_share` of its peak. None means the whole job."""
    final_rate_share: float = 0.0
    ema_steps: int | None = None
    """The number of optimizer steps before the EMA's first update, if the job evaluates an EMA of its weights."""
    samples_with_ema: bool = False
    beta1: float | None = None
    beta2: float | None = None
    adam_eps: float | None = None
    weight_decay: float | None = None
    max_grad_norm: float = math.inf


@dataclass(frozen=True, kw_only=True)
class Recipe(LossOptions, Dynamics, Sampling, Sizes, Optimizing):
    """All the settings of a job that the oracle and the laws need."""

    family: str = DEFAULT_FAMILY
    has_input_images: bool = False
    """Whether each prompt comes with an image, on which its samples are conditioned."""
    precision: Precision = "fp32"
    """The precision of the forward."""
    reduce_precision: Precision | None = None
    """The precision in which the ranks reduce their gradients."""
    master_precision: Precision | None = None
    """The precision in which the weights are stored and updated."""
    casts_frozen: bool = False
    """Whether weights that are not trained are kept in the forward's precision, whatever `master_precision` is."""
    lora_rank: int = 0
    """The rank of the LoRA, or 0 if the whole model is trained."""
    lora_alpha: float = 0.0
    lora_targets: tuple[str, ...] | None = None
    lora_as_built: bool = False
    """Whether the oracle reads LoRA's rank and alpha from the trainer's layers, since no option gives them."""
    algorithm: str = "grpo"
    """The oracle knows "grpo", "nft", "awm" and "dpo". Any other's gradient is judged only if the user declares it."""
    unknown: tuple[str, ...] = ()
    """The script or the options that the launcher does not know. The job may differ from this recipe through them."""
    baseline: Literal["group", "batch"] = "group"
    """Whose mean reward an advantage is measured from."""
    std_counts_pairs: bool = False
    """Whether the rewards' standard deviation counts each reward once for every trained step of its sample."""
    whitens: bool = False
    """Whether the advantages are then divided by their own standard deviation over the rollout."""
    recomputes_old_log_probs: bool = False
    """Whether the old log-probs come from the trainer's own forward before the first step, and not the sampler."""

    @property
    def is_grpo(self) -> bool:
        return self.algorithm == "grpo"

    @property
    def pairs_per_sample(self) -> int:
        return self.sde_window or self.denoising_steps

    @property
    def micro_batches(self) -> int:
        """The number of micro-batches that one rank trains on in a rollout, if they hold whole samples."""
        return math.ceil(self.prompts * self.group_size / self.ranks / self.micro_batch_size) * self.passes

    @property
    def accumulation(self) -> int:
        """The number of micro-batches in one optimizer step."""
        stepped = self.micro_batches - 1 if self.leaves_remainder else self.micro_batches
        return stepped // max(1, self.steps)

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_rank else 0.0

    def part(self, kind: type[Part]) -> Part:
        """Extracts one group of settings, so that jobs which differ only elsewhere share the oracle's cache."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(kind)})
