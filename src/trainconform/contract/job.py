"""Defines what the suite knows about a job before judging it: the user's settings, and the job's own options.

A law can only say that a job sampled at the wrong temperature if it knows which one was asked for. `JobOptions` holds
such values for a language job, in one form for all trainers. `JobSettings` holds what users tell the suite because it
cannot find that out itself, such as the reward functions of a hand-written loop.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from trainconform.contract.errors import unknown
from trainconform.contract.observation import Line
from trainconform.contract.scenario import Section
from trainconform.contract.token_recipe import TokenRecipe

ANY_NAME = "*"
"""A key of `job.data` and `job.checkpoint` that matches every data set or checkpoint that is unavailable."""

OBJECTIVE_OPTION_KEYS = (
    *("aggregation", "divisor", "estimator", "surrogate", "clip_range", "clip_range_high", "dual_clip"),
    *("kl_estimator", "kl_by_ratio", "reward_kl_beta", "entropy_bonus"),
)
"""The keys of `job.options` that are fields of a `TokenRecipe`."""

JOB_OPTION_KEYS = (
    *("group_size", "passes", "longest_prompt", "max_new_tokens", "temperature", "top_p", "top_k", "kl_beta"),
    *("learning_rate", "schedule", "warmup_steps", "steps", "weight_decay", "max_grad_norm"),
)
"""The keys of `job.options` that are fields of `JobOptions`."""

LAYOUT_OPTION_KEYS = ("micro_batch_size", "accumulation", "batch_per_rank")
"""The keys of `job.options` that name the flags by which `launch.layout` changes how a step is split."""

_Text = Annotated[str, Field(min_length=1)]


class JobSettings(Section):
    """The table `[job]` of the user's settings."""

    rewards: list[Annotated[str, Field(pattern=r"^[^:]+:[\w.]+$")]] = Field(default_factory=list)
    """The reward functions of a trainer that the suite does not know, as FILE.py:FUNCTION or MODULE:FUNCTION."""
    reward_weights: dict[str, float] = Field(default_factory=dict)
    """The weight of each reward function in the total reward, by the function's name."""
    skip_rewards: list[_Text] = Field(default_factory=list)
    """The names of reward functions that cannot run here, and so are not called."""
    data: dict[str, _Text] = Field(default_factory=dict)
    """For a data set's name, a local file whose rows are used in its place."""
    checkpoint: dict[str, _Text] = Field(default_factory=dict)
    """For a checkpoint's name, another checkpoint whose config and tokenizer are used in its place."""
    options: dict[str, bool | int | float | str] = Field(default_factory=dict)
    """What the job's options are. Each key has a value, or the flag from which the value is read."""
    save: str = ""
    """The arguments that make the job save a checkpoint into {folder} after every step."""
    resume: str = ""
    """The arguments that make the job resume from the checkpoint in {folder}."""
    keep: list[_Text] = Field(default_factory=list)
    """The options that the suite must not override when it shrinks the job."""
    entry_points: list[_Text] = Field(default_factory=list)
    """The Python files that do the training, for a shell script that starts several."""
    family: Annotated[str, Field(pattern=r"\.py$")] | None = None
    """The file that describes a diffusion model which the suite does not have."""

    @field_validator("data", "checkpoint", mode="before")
    @classmethod
    def _lone_value_is_for_any_name(cls, value: Any) -> Any:
        return {ANY_NAME: value} if isinstance(value, str) else value

    @field_validator("options")
    @classmethod
    def _with_known_keys(cls, options: dict[str, Any]) -> dict[str, Any]:
        known = [name.replace("_", "-") for name in (*JOB_OPTION_KEYS, *OBJECTIVE_OPTION_KEYS, *LAYOUT_OPTION_KEYS)]
        if unknown_keys := [key for key in options if key.replace("_", "-") not in known]:
            raise ValueError(unknown("option", unknown_keys[0], known))
        options = {key.replace("-", "_"): value for key, value in options.items()}
        for name in options.keys() & LAYOUT_OPTION_KEYS:
            if not str(options[name]).startswith("--"):
                raise ValueError(f"{name.replace('_', '-')} must be a flag, such as --batch, since the suite sets it")
        if "accumulation" in options and "micro_batch_size" not in options:
            raise ValueError("accumulation counts micro-batches, so name the flag of micro-batch-size too")
        return options


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """What one run of a language job is asked to do.

    A field is None if no option of the job states it. The laws then do not judge that setting.
    """

    flags: Mapping[str, str] = field(default_factory=dict)
    """The name that the job's own options have for each field of this class and of `objective`."""
    group_size: int | None = None
    """The number of samples that are drawn for each prompt."""
    samples_per_rollout: int | None = None
    samples_per_step: int | None = None
    passes: int | None = None
    """How often each sample is trained on."""
    steps: int | None = None
    """The number of optimizer steps in the whole job, over which the learning rate follows its schedule."""
    ends_by_itself: bool = False
    """Whether the shrunk job ends after `steps` steps. Otherwise the suite stops it."""
    rollouts_per_epoch: int | None = None
    """The number of rollouts in one pass over the data. It is set only if no two rows share a prompt."""
    has_own_rollouts: bool = False
    """Whether the user's code draws the samples.

    That code may draw several samples in place of one, and may limit the length of each turn.
    """
    draws_spare_groups: bool = False
    """Whether the job may draw more groups than a rollout needs, and leave some out."""
    drops_equal_groups: bool = False
    """Whether the job is to discard groups whose rewards are all equal."""
    keeps_spare_groups: bool = False
    """Whether the groups that one rollout leaves out are used in a later one."""
    resumes_at: int = 1
    """The rollout with which the resumed run is to begin."""
    real_ranks: int | None = None
    """The number of ranks in the real job, if the job starts its ranks itself, as on ray."""

    max_new_tokens: int | None = None
    longest_prompt: int | None = None
    """The most tokens in a prompt. A longer prompt may lose its beginning."""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    masks_truncated: bool | None = None
    """Whether completions that reach the token limit are left out of the loss."""
    drops_tokens: bool = False
    """Whether an option leaves some tokens of a sample out of the loss."""
    disables_dropout: bool = False

    reward_weights: Mapping[str, float] = field(default_factory=dict)
    objective: TokenRecipe | None = None
    """The job's loss, if the oracle can compute it."""
    no_objective_because: str = ""
    """Why `objective` is None, in words for the report."""
    correction: Mapping[str, Any] = field(default_factory=dict)
    """The fields of a `TokenRecipe` that give the importance weights, which may be known without the objective."""
    follows_rewards: bool = True
    """Whether a sample's advantage rises with its reward. It need not under a critic or a teacher."""
    whitens_by_token: bool = False
    """Whether whitening counts a sample's advantage once for each of its tokens."""
    policies: Mapping[str, Any] = field(default_factory=dict)
    """The policies that follow from the job's options, as in {"advantages.std": "none"}."""
    further_terms: str = ""
    """The name of a loss term that is not a weight on the tokens' log-probs, such as a router's loss."""
    kl_beta: float | None = None
    names_kl_estimator: bool = False
    """Whether the options say which KL estimator the job uses."""
    reference_mixing: tuple[float, int] | None = None
    """The share by which the reference model moves towards the policy, and every how many steps it does so."""

    learning_rate: float | None = None
    schedule: Literal["constant", "linear", "cosine"] | None = None
    steps_per_rate: int = 1
    """The number of optimizer steps in one tick of the schedule. The warm-up is counted in ticks."""
    warmup_steps: int = 0
    real_schedule: tuple[int, int] | None = None
    """The real job's steps and warm-up steps.

    A schedule may use these, if it reads them from constants that the suite cannot shrink.
    """
    final_rate_share: float = 0.0
    """The share of the learning rate that is left at the end of its decay."""
    betas: tuple[float, float] | None = None
    adam_eps: float | None = None
    weight_decay: float | None = None
    max_grad_norm: float | None = None

    overriding: Mapping[str, Line] = field(default_factory=dict)
    """The methods of a known trainer that the user's subclass overrides, each with its line."""

    def flag(self, name: str) -> str:
        """Returns the name that the job's own options have for a field."""
        return self.flags.get(name, name.replace("_", "-"))

    @property
    def weighting(self) -> TokenRecipe:
        """A recipe with the job's importance weights. Its other terms may not be the job's."""
        return self.objective or TokenRecipe(**self.correction)

    @property
    def norm_limit(self) -> float:
        return self.max_grad_norm or math.inf
