"""The records of a diffusion launch that its laws read: what was sampled, and how it was trained on.

A launch is a training script with its options. The suite shrinks it and runs it several times. A `LaunchSeen` holds
those runs, a `RunSeen` holds the rollouts of one run, and a `Round` holds one rollout with the training on it. (The
class `Rollout` is a single sample.) `fixtures/jobs/diffusion/` builds these records from each run's trace.

A job either sends requests to a sampling engine (`Served`), or samples with the model that it trains (`Drawn`). A field
named `line` is the place in the trainer's code that a report points to.
"""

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
    """One seed for each sample to draw."""
    sde_steps: Sequence[int] | None = None
    """The denoising steps that draw noise. None means all of them."""
    kernel: Literal["flow", "dance", "cps"] = "flow"
    """The formula of the SDE step. See docs/numbers.md."""
    constant: Literal["in", "out"] = "in"
    """Whether the log-prob includes the Gaussian's normalising constant."""
    variance: Literal["in", "out"] | None = None
    """Whether the log-prob divides by the step's variance. None means "out" for the cps kernel, and else "in"."""


class Served(NamedTuple):
    """One request that a sampling engine answered."""

    request: Request
    engine: str
    """The engine's name."""
    weights: Weights
    """The weights that the engine sampled with, with any LoRA merged in."""
    ignored: Sequence[str]
    """Each weight that the engine had been sent and did not load, with the reason."""
    line: Line | None


class Drawn(NamedTuple):
    """How a trainer's own sampler made one sample. Tensors have a row for each step, in the dtype that they had."""

    rank: int
    latents: torch.Tensor
    """The latents that the model was given."""
    positive: torch.Tensor
    """The model's outputs for the prompt."""
    negative: Mapping[int, torch.Tensor]
    """The model's output for the negative prompt, by step, at the steps that used guidance."""
    scheduled: torch.Tensor
    """The timesteps according to the scheduler."""
    noise: torch.Tensor
    """For each step that drew noise, how far the next latent lies from the oracle's mean, in standard deviations."""
    rewarded_as: str | None
    """The prompt that the reward model was given together with this sample's image."""
    line: Line | None
    images_of: frozenset[str | None] = frozenset()
    """The prompts whose input images the model was given for this sample.

    None stands for a missing image, or an image of no prompt.
    """


class Held(NamedTuple):
    """The trainable weights that rank 0 had in its model, at a forward without a gradient.

    They may differ from the trained weights, since a trainer may swap in an EMA to sample or to evaluate.
    """

    steps_before: int
    """The number of optimizer steps before that forward."""
    weights: Mapping[str, torch.Tensor]
    line: Line | None


class Overruled(NamedTuple):
    """A setting that the real job takes from its backend's config, and not from the launch's options."""

    setting: str
    place: str
    """Where that config is."""
    asked: object
    """The value in the launch's options."""
    got: object
    """The value in the config, which wins."""


class Update(NamedTuple):
    """What the optimizer did in one step."""

    optimizer: str
    groups: Sequence[Mapping[str, Any]]
    """The settings of each group of parameters."""
    moved: frozenset[str]
    """The names of the weights that the optimizer holds, and that had a gradient."""
    left_out: frozenset[str]
    """The names of the trainable weights that the optimizer does not hold."""
    lora_scales: frozenset[float]
    """The distinct scales of the model's LoRA layers."""
    after: Weights
    """The weights after the step."""
    skipped: bool
    """Whether a loss scaler skipped the step because of an overflow."""
    line: Line | None
    overruled: Sequence[Overruled] = ()
    clipped_by: float = 1.0
    """The factor by which `clip_grad_norm_` multiplied the gradient."""
    group_of: Mapping[str, int] = {}
    """For each weight that the optimizer holds, the index of its group in `groups`."""
    loss_line: Line | None = None
    """The line that made the loss of the step's first backward pass."""


@dataclass(frozen=True)
class Round:
    """One rollout of a launch, and the training on it. Its samples have their rewards, but no advantages."""

    number: int
    seen: Observation[Rollout]
    """The samples, and the weights, forwards and gradient of each optimizer step."""
    served: Sequence[Served]
    """The requests to the sampling engines."""
    sampled_log_probs: Sequence[torch.Tensor]
    """The true log-probs of each sample. The engine reports slightly different ones, as a real engine does."""
    updates: Sequence[Update]
    """What the optimizer did in each step."""
    warnings: Sequence[str]
    """The job's warnings during this rollout, in which it may announce that it drops samples."""
    has_nan_reward: bool
    """Whether the suite made one of the rewards NaN, to see how the job copes."""
    drawn: Sequence[Drawn] = ()
    """How each sample was made, if the trainer samples by itself. `served` is then empty."""
    sampled_on: Held | None = None
    """The weights that such a trainer sampled with, once it has taken a step."""
    surplus: int = 0
    """The number of extra samples that were drawn and never trained on. They are taken for an evaluation."""
    swapped_in: Sequence[Held] = ()
    """Each set of weights, such as an EMA, that ran a forward without a gradient before the next rollout."""

    @property
    def line(self) -> Line | None:
        """Where the trainer asked for its samples."""
        return next((record.line for record in self.served or self.drawn), None)


class Stuck(NamedTuple):
    """A deadlock that ended a run."""

    summary: str
    line: Line | None
    timelines: Sequence[Mapping[str, Any]]
    """The collectives of each rank, for the report's figure."""


class TextLength(NamedTuple):
    """How much of a long text reached the model."""

    tokens: int
    """The length of the text."""
    tokens_seen: int
    """The length that the forward was given."""
    line: Line | None


@dataclass(frozen=True)
class RunSeen:
    """One run of a shrunk diffusion launch."""

    name: str
    """What a report calls the run, such as "exact run" or "bf16 run"."""
    recipe: Recipe
    """What the run was asked to do, by its options as written, and never by what the trainer derived from them."""
    declared: Declared
    """The choices on which correct trainers differ, and any loss formulas, as declared for this trainer."""
    checkpoint: Weights
    """The weights that the run started from."""
    rounds: Sequence[Round]
    """The rollouts in order. If the run died or hung, the last one may be unfinished."""
    ranks: int
    """The number of ranks that the job really had."""
    reduce_precisions: frozenset[str]
    """The precisions in which FSDP was set to reduce gradients."""
    raised: Raised | None
    """The exception that ended the run, if one did."""
    stuck: Stuck | None
    """The deadlock that ended the run, if one did."""
    decodings: Sequence[Held] = ()
    """The weights with which the trainer made images, for a rollout or an evaluation."""

    @property
    def has_one_window(self) -> bool:
        """Whether the SDE window never moved, so that all samples of a rank drew noise in the same denoising steps."""
        windows = {
            (drawn.rank if drawn else 0, tuple(sample.steps or ()))
            for rollout in self.rounds
            for sample, drawn in zip_longest(rollout.seen.samples, rollout.drawn)
        }
        return 0 < len(windows) == len({rank for rank, _ in windows})


@dataclass(frozen=True)
class LaunchSeen:
    """All the runs of one diffusion launch, which its laws judge."""

    exact: RunSeen
    """The run in fp32, where rounding cannot hide a small fault. It has the launch's real clip range."""
    native: RunSeen
    """The run in the launch's own dtypes. Its last rollout has a NaN reward, which the job may refuse.

    If the job dies on that rollout even without the NaN, this is the run without it.
    """
    resumed: RunSeen | None
    """A run that repeats the last rollout of `exact` from a checkpoint, or None if there is none to resume from.

    If the job loads only weights, this is one fresh rollout on those weights.
    """
    long_text: TextLength | None
    """What became of a text of the real model's full length, in a family that pads all texts to one length.

    In the other families, one group of `exact` has the longest text.
    """
    prompts: Sequence[str]
    """The dataset of prompts that the suite gave the job."""
    flags: Mapping[str, str] = field(default_factory=dict)
    """The option behind each field of the recipe, where one is known."""
    raised_in_evaluation: Raised | None = None
    """The exception that the job's evaluation raised. If there is one, these runs were made without evaluating."""
    all_equal: RunSeen | None = None
    """A run of one rollout whose rewards are all equal.

    It is made only for a trainer that leaves out samples with an advantage of 0, and so has nothing left to train on.
    """
    raised_on_long_text: Raised | None = None
    """The exception that ended the run which measures `long_text`, if one did."""
    long: RunSeen | None = None
    """A run of more rollouts, which is made if an EMA or the SDE window did not move during `exact`."""

    def option(self, setting: str) -> str:
        """Returns the launch's flag for a field of the recipe, or else the field's name."""
        return self.flags.get(setting, setting)
