"""What the suite is told about a language job: by the user's settings, and by the job's own options."""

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
"""In `data` and `checkpoint`, it stands for every name that cannot be had."""

OF_THE_OBJECTIVE = (
    *("aggregation", "divisor", "estimator", "surrogate", "clip_range", "clip_range_high", "dual_clip"),
    *("kl_estimator", "kl_by_ratio", "reward_kl_beta", "entropy_bonus"),
)
"""The keys of `job.options` that are fields of a `TokenRecipe`."""

OF_THE_JOB = (
    *("group_size", "passes", "longest_prompt", "max_new_tokens", "temperature", "top_p", "top_k", "kl_beta"),
    *("learning_rate", "schedule", "warmup_steps", "steps", "weight_decay", "max_grad_norm"),
)
"""Those that are fields of `JobOptions`."""

OF_THE_LAYOUT = ("micro_batch_size", "accumulation", "batch_per_rank")
"""Those that name a flag with which `launch.layout` splits a step otherwise."""

_Text = Annotated[str, Field(min_length=1)]


class JobSettings(Section):
    """The table `[job]`."""

    rewards: list[Annotated[str, Field(pattern=r"^[^:]+:[\w.]+$")]] = Field(default_factory=list)
    """FILE.py:FUNCTION or MODULE:FUNCTION, for a trainer that the suite does not know."""
    reward_weights: dict[str, float] = Field(default_factory=dict)
    """By the function's name, where their sum is a weighted one."""
    skip_rewards: list[_Text] = Field(default_factory=list)
    """The names of reward functions that cannot run here, and so are not called."""
    data: dict[str, _Text] = Field(default_factory=dict)
    """A file of rows for each data set's name."""
    checkpoint: dict[str, _Text] = Field(default_factory=dict)
    """For each checkpoint's name, another whose small files serve."""
    options: dict[str, bool | int | float | str] = Field(default_factory=dict)
    """For each option a value, or the flag that gives it."""
    save: str = ""
    resume: str = ""
    """The ARGs with which the job saves into {folder} after every step, and those with which it goes on from there."""
    keep: list[_Text] = Field(default_factory=list)
    """Options that must not be shrunk."""
    entry_points: list[_Text] = Field(default_factory=list)
    family: Annotated[str, Field(pattern=r"\.py$")] | None = None
    """The file that describes a diffusion model which the suite does not have."""

    @field_validator("data", "checkpoint", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        return {ANY_NAME: value} if isinstance(value, str) else value

    @field_validator("options")
    @classmethod
    def _with_known_keys(cls, options: dict[str, Any]) -> dict[str, Any]:
        known = [name.replace("_", "-") for name in (*OF_THE_JOB, *OF_THE_OBJECTIVE, *OF_THE_LAYOUT)]
        if strange := [key for key in options if key.replace("_", "-") not in known]:
            raise ValueError(unknown("option", strange[0], known))
        options = {key.replace("-", "_"): value for key, value in options.items()}
        for name in options.keys() & OF_THE_LAYOUT:
            if not str(options[name]).startswith("--"):
                raise ValueError(f"{name.replace('_', '-')} must be a flag, such as --batch, since the suite sets it")
        if "accumulation" in options and "micro_batch_size" not in options:
            raise ValueError("accumulation counts micro-batches, so name the flag of micro-batch-size too")
        return options


@dataclass(frozen=True, kw_only=True)
class JobOptions:
    """What one run of a language job is asked to do. None says that no option tells, so that it is not judged."""

    flags: Mapping[str, str] = field(default_factory=dict)
    """The user's name for each field here and in `objective`."""
    group_size: int | None = None
    samples_per_rollout: int | None = None
    samples_per_step: int | None = None
    passes: int | None = None
    """How often each sample is trained on."""
    steps: int | None = None
    """Of the whole job, over which the learning rate follows its schedule."""
    ends_by_itself: bool = False
    """Whether the job has been shrunk to its `steps`. Otherwise the suite stops it."""
    rollouts_per_epoch: int | None = None
    """Where each row of the data has a prompt of its own."""
    has_own_rollouts: bool = False
    """Whether its own code draws the samples. It may draw several in place of one, and limit each turn's length."""
    draws_spare_groups: bool = False
    """Whether it may draw more groups than a rollout has, and throw some away."""
    drops_equal_groups: bool = False
    """Whether it is to throw away those whose rewards are all equal."""
    keeps_spare_groups: bool = False
    """Whether it goes on with those in a later rollout."""
    resumes_at: int = 1
    """The rollout with which the resumed run is to begin."""
    real_ranks: int | None = None
    """Of a job that starts its ranks itself, as on ray."""

    max_new_tokens: int | None = None
    longest_prompt: int | None = None
    """A prompt may be cut to its last so many tokens."""
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    masks_truncated: bool | None = None
    drops_tokens: bool = False
    """Whether an option leaves some tokens of a sample out of the loss."""
    disables_dropout: bool = False

    reward_weights: Mapping[str, float] = field(default_factory=dict)
    objective: TokenRecipe | None = None
    no_objective_because: str = ""
    correction: Mapping[str, Any] = field(default_factory=dict)
    """The fields of a `TokenRecipe` that give the importance weights, which may be known without the objective."""
    follows_rewards: bool = True
    """Whether a sample's advantage rises with its reward. It need not under a critic or a teacher."""
    whitens_by_token: bool = False
    """Whether whitening counts a sample's advantage once for each of its tokens."""
    policies: Mapping[str, Any] = field(default_factory=dict)
    """As in {"advantages.std": "none"}."""
    further_terms: str = ""
    """A loss term that does not pass through the tokens' weights, such as a router's."""
    kl_beta: float | None = None
    names_kl_estimator: bool = False
    reference_mixing: tuple[float, int] | None = None
    """The share by which the reference model moves to the policy, and after how many steps it does so."""

    learning_rate: float | None = None
    schedule: Literal["constant", "linear", "cosine"] | None = None
    steps_per_rate: int = 1
    """The schedule moves on after so many steps, and counts its warm-up in those units."""
    warmup_steps: int = 0
    real_schedule: tuple[int, int] | None = None
    """The real job's steps and warm-up steps, where a schedule may have them from constants that nothing shrinks."""
    final_rate_share: float = 0.0
    """Of the learning rate, at which its decay ends."""
    betas: tuple[float, float] | None = None
    adam_eps: float | None = None
    weight_decay: float | None = None
    max_grad_norm: float | None = None

    overriding: Mapping[str, Line] = field(default_factory=dict)
    """The methods of a known trainer that the user's class overrides."""

    def flag(self, name: str) -> str:
        return self.flags.get(name, name.replace("_", "-"))

    @property
    def weighting(self) -> TokenRecipe:
        """A recipe with the job's importance weights. Its other terms may not be the job's."""
        return self.objective or TokenRecipe(**self.correction)

    @property
    def norm_limit(self) -> float:
        return self.max_grad_norm or math.inf
