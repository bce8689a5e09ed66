"""What was seen of a launch, as plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from trainconform.contract.data import Rollout
from trainconform.contract.observation import Line, Observation, Weights
from trainconform.contract.policies import Declared
from trainconform.contract.raised import Raised
from trainconform.contract.recipe import Dynamics, Recipe, Sampling

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Request(Dynamics, Sampling):
    """What a trainer asks of the sampling engine."""

    prompt: str
    seeds: Sequence[int]
    """One for each sample."""
    sde_steps: Sequence[int] | None = None
    """The steps that draw noise. None is all."""
    kernel: Literal["flow", "dance", "cps"] = "flow"
    constant: Literal["in", "out"] = "in"
    variance: Literal["in", "out"] | None = None
    """Whether the log-prob divides by the step's variance. None is as the kernel has it: out for cps, and else in."""


class Served(NamedTuple):
    request: Request
    engine: str
    weights: Weights
    """What the engine held, LoRA merged."""
    ignored: Sequence[str]
    """Each weight that it had been sent and did not take, with the reason."""
    line: Line | None


class Drawn(NamedTuple):
    """How a trainer's own sampler made one sample. Tensors have a row for each step, in the dtype that they had."""

    rank: int
    latents: torch.Tensor
    """What the model was given."""
    positive: torch.Tensor
    """What it gave for the prompt."""
    negative: Mapping[int, torch.Tensor]
    """By step, where it was given another text too."""
    scheduled: torch.Tensor
    """The timesteps, by the scheduler."""
    noise: torch.Tensor
    """Of each step that drew some: how far the next latent lies from the oracle's mean, in standard deviations."""
    rewarded_as: str | None
    """The prompt that the reward model was given with its image."""
    line: Line | None
    images_of: frozenset[str | None] = frozenset()
    """The prompts whose input images the model was given for it. None stands for no image, or one that is nobody's."""


class Held(NamedTuple):
    """The trainable weights that rank 0 had in its model, at a forward without a gradient."""

    steps_before: int
    weights: Mapping[str, torch.Tensor]
    line: Line | None


class Overruled(NamedTuple):
    """A setting that the real job takes from a config of its backend, and not from the launch's options."""

    setting: str
    place: str
    asked: object
    got: object


class Update(NamedTuple):
    """What the optimizer made of one step."""

    optimizer: str
    groups: Sequence[Mapping[str, Any]]
    """The settings of each group of parameters."""
    moved: frozenset[str]
    """The weights that the optimizer holds, and that had a gradient."""
    left_out: frozenset[str]
    """Trainable weights that it does not hold."""
    lora_scales: frozenset[float]
    after: Weights
    skipped: bool
    """By a loss scaler, which had found an overflow."""
    line: Line | None
    overruled: Sequence[Overruled] = ()
    clipped_by: float = 1.0
    """The factor that `clip_grad_norm_` has put on the gradient."""
    group_of: Mapping[str, int] = {}
    """For each weight that the optimizer has, its place in `groups`."""


@dataclass(frozen=True)
class Round:
    """One rollout of a launch. Its samples have their rewards, and no advantages."""

    number: int
    seen: Observation[Rollout]
    served: Sequence[Served]
    sampled_log_probs: Sequence[torch.Tensor]
    """Of each sample. Those that the engine reported differ a little, as a real engine's do."""
    updates: Sequence[Update]
    warnings: Sequence[str]
    has_nan_reward: bool
    drawn: Sequence[Drawn] = ()
    """In place of `served`, where the trainer samples by itself."""
    sampled_on: Held | None = None
    """Likewise, once a step has been taken."""
    surplus: int = 0
    """So many further samples were drawn like the rollout's and never trained on, and are taken for an evaluation."""
    swapped_in: Sequence[Held] = ()
    """Each set of weights on which it made such a forward, from this rollout's samples until the next one's."""

    @property
    def line(self) -> Line | None:
        """Where the trainer asked for its samples."""
        return next((own.line for own in self.served or self.drawn), None)


class Stuck(NamedTuple):
    summary: str
    line: Line | None
    timelines: Sequence[Mapping[str, Any]]


class TextLength(NamedTuple):
    """A text's own, and what a forward was given of it."""

    tokens: int
    tokens_seen: int
    line: Line | None


@dataclass(frozen=True)
class RunSeen:
    name: str
    recipe: Recipe
    """By the options as they were written, never by what the trainer derived from them."""
    declared: Declared
    checkpoint: Weights
    rounds: Sequence[Round]
    ranks: int
    reduce_precisions: frozenset[str]
    raised: Raised | None
    stuck: Stuck | None
    decodings: Sequence[Held] = ()
    """The weights on which it made images, for a rollout or an evaluation."""

    @property
    def has_one_window(self) -> bool:
        """Whether all samples of each rank drew their noise in the same steps."""
        windows = {
            (drawn.rank if drawn else 0, tuple(sample.steps or ()))
            for rollout in self.rounds
            for sample, drawn in zip_longest(rollout.seen.samples, rollout.drawn)
        }
        return 0 < len(windows) == len({rank for rank, _ in windows})


@dataclass(frozen=True)
class LaunchSeen:
    exact: RunSeen
    """In fp32, with the real clip range."""
    native: RunSeen
    """In the launch's own dtypes, and last on a NaN reward."""
    resumed: RunSeen | None
    """The last rollout of `exact` again, from its checkpoint."""
    long_text: TextLength | None
    """At the real model's length, where all texts have one. Elsewhere one group of `exact` has the longest."""
    prompts: Sequence[str]
    flags: Mapping[str, str] = field(default_factory=dict)
    """The option behind each field of the recipe, where one is known."""
    raised_in_evaluation: Raised | None = None
    """If so, these runs were made again without it."""
    all_equal: RunSeen | None = None
    """One rollout whose rewards are all equal, for a trainer that then has nothing left to train on."""
    raised_on_long_text: Raised | None = None
    long: RunSeen | None = None
    """Of more rollouts, where an EMA or the SDE window has not moved in those of `exact`."""

    def option(self, setting: str) -> str:
        return self.flags.get(setting, setting)
