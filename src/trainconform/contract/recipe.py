"""What a job is asked to do: its model family, objective and options. The oracle follows it."""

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
    """Where the ratio may rise further than it may fall."""
    dual_clip: float = math.inf
    """The greatest ratio that counts for a negative advantage."""
    advantage_limit: float = math.inf
    kl_beta: float = 0.0
    kl_variance: Literal["step", "rate", "none"] = "step"
    """What the KL term divides by: twice the variance of the step, twice that per unit of sigma, or nothing."""
    kl_of: Literal["mean", "velocity"] = "mean"
    """Whose distance from the base model's it measures."""
    ema_kl_beta: float = 0.0
    """Of the distance from the velocity of the EMA."""
    nft_beta: float = 1.0
    dpo_beta: float = 1.0
    error_power: float = 1.0
    sigma_power: float = 0.0
    error_scale: float = 1.0
    """AWM's negative log-probability is this, times sigma and the flow-matching error to those two powers."""

    @property
    def clip_bounds(self) -> tuple[float, float]:
        return 1 - self.clip_range, 1 + (self.clip_range if self.clip_range_high is None else self.clip_range_high)


@dataclass(frozen=True, kw_only=True)
class Dynamics:
    """All that a pair's log-probability depends on, besides the model, the rollout and the policies."""

    noise_level: float = 0.7
    guidance_scale: float = 0.0
    true_cfg_scale: float | None = None
    second_guidance_scale: float | None = None
    """Of the second network, in a family that has two."""
    num_train_timesteps: int = 1000


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """What else reaches the sampler. None is whatever the trainer chooses."""

    denoising_steps: int = 10
    shift: float | None = None
    negative_prompt: str | None = None
    height: int | None = None
    width: int | None = None
    frames: int | None = None


@dataclass(frozen=True, kw_only=True)
class Sizes:
    ranks: int = 1
    rollouts: int = 1
    prompts: int = 1
    """In one rollout, over all ranks."""
    group_size: int = 1
    spreads_groups: bool = False
    """Whether every rank makes an equal part of each group, whose size must then be a multiple of the ranks."""
    request_size: int | None = None
    """The most samples in one request to the engine."""
    sde_window: int | None = None
    """How many steps of a sample draw noise. None is all."""
    sde_candidates: tuple[int, ...] | None = None
    """The steps from which the window is drawn."""
    window_moves: bool = False
    """Whether it is drawn anew for each rollout, or more often."""
    skipped_last: int = 0
    """So many of the last denoising steps are not trained on."""
    trained_steps: int | None = None
    """So many of a sample's other steps are trained on, by the trainer's choice. None is all."""
    trains_every_sample: bool = True
    """If not, the objective chooses among a group's samples, as DPO does."""
    steps: int = 1
    """Optimizer steps for one rollout."""
    passes: int = 1
    """How often each pair is trained on."""
    micro_batch_size: int = 1
    """In pairs."""
    leaves_remainder: bool = False
    """Where an option gives the micro-batches of a step: whether some are left over after a rollout's last step."""
    tile_samples: int | None = None
    """Where a micro-batch is a tile of samples by steps: its samples."""


@dataclass(frozen=True, kw_only=True)
class Optimizing:
    """None is whatever the trainer chooses."""

    optimizer: Literal["adamw"] | None = None
    learning_rate: float | None = None
    learning_rate_is_constant: bool = True
    schedule: Literal["constant", "linear", "cosine"] | None = None
    """If the rate is not constant: what it does after a warm-up from 0. None is unknown."""
    warmup_steps: int = 0
    schedule_steps: int | None = None
    """After which the rate has fallen to `final_rate_share` of itself. None is all of the job's."""
    final_rate_share: float = 0.0
    ema_steps: int | None = None
    """If the job evaluates an EMA of its weights: after how many optimizer steps that has first been updated."""
    samples_with_ema: bool = False
    beta1: float | None = None
    beta2: float | None = None
    adam_eps: float | None = None
    weight_decay: float | None = None
    max_grad_norm: float = math.inf


@dataclass(frozen=True, kw_only=True)
class Recipe(LossOptions, Dynamics, Sampling, Sizes, Optimizing):
    family: str = DEFAULT_FAMILY
    has_input_images: bool = False
    """Whether each prompt comes with an image, on which its samples are conditioned."""
    precision: Precision = "fp32"
    """Of the forward."""
    reduce_precision: Precision | None = None
    master_precision: Precision | None = None
    casts_frozen: bool = False
    """Whether weights that are not trained are kept in the forward's precision, whatever `master_precision` is."""
    lora_rank: int = 0
    """0 trains the whole model."""
    lora_alpha: float = 0.0
    lora_targets: tuple[str, ...] | None = None
    lora_as_built: bool = False
    """For LoRA whose rank and alpha are no options: the oracle takes them from the trainer's layers."""
    algorithm: str = "grpo"
    """The oracle also has "nft", "awm" and "dpo". Any other gets every law but launch.gradient."""
    unknown: tuple[str, ...] = ()
    """The script or the options that the launcher does not know, and that may make it another job than this."""
    baseline: Literal["group", "batch"] = "group"
    """Whose mean reward an advantage is measured from."""
    std_counts_pairs: bool = False
    """Whether a reward counts once for each of its trained steps in a sample standard deviation, and not just once."""
    whitens: bool = False
    """Whether the advantages are then divided by their own standard deviation over the rollout."""
    recomputes_old_log_probs: bool = False
    """Whether ratios count from the trainer's own forward before the first step, and not from the sampler's."""

    @property
    def is_grpo(self) -> bool:
        return self.algorithm == "grpo"

    @property
    def pairs_per_sample(self) -> int:
        return self.sde_window or self.denoising_steps

    @property
    def micro_batches(self) -> int:
        """How many one rank trains on in a rollout, where a micro-batch holds whole samples."""
        return math.ceil(self.prompts * self.group_size / self.ranks / self.micro_batch_size) * self.passes

    @property
    def accumulation(self) -> int:
        """How many of them make one step."""
        return (self.micro_batches - self.leaves_remainder) // max(1, self.steps)

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_rank else 0.0

    def part(self, kind: type[Part]) -> Part:
        """Jobs that differ only elsewhere have equal parts, and so share the oracle's work."""
        return kind(**{field.name: getattr(self, field.name) for field in fields(kind)})
