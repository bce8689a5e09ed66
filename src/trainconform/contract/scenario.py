"""Scenarios, in which users list the sizes of their real jobs so that the laws are also tried at those sizes.

The suite's own cases are small, so they cannot tell users whether their job on 64 ranks would be refused, or would drop
samples. `Section`, the base of every table in the settings, is defined here too.
"""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, model_validator

from trainconform.contract.limits import MAX_RANKS, MAX_SAMPLES

_Count = Annotated[int, Field(ge=1, le=MAX_SAMPLES)]
_Few = Annotated[int, Field(ge=1, le=64)]
_Tokens = Annotated[int, Field(ge=1, le=2**31)]


class Section(BaseModel):
    """A table in the settings file. Its keys have hyphens where the fields have underscores."""

    model_config = ConfigDict(
        extra="forbid",
        strict=True,
        defer_build=True,
        populate_by_name=True,
        alias_generator=lambda name: name.replace("_", "-"),
    )


class Scenario(Section):
    """The sizes of one real job."""

    name: str = Field(min_length=1, max_length=200)
    ranks: int = Field(ge=1, le=MAX_RANKS)
    prompts: _Count
    """The number of prompts in one rollout batch."""
    repeats: _Count = 1
    """The number of rollouts for each prompt."""
    dataset_size: _Count | None = None
    """The number of prompts to draw from. It defaults to `prompts`."""
    steps: _Count = 1
    """The number of optimizer steps for one rollout batch."""
    sde_steps: _Count = 1
    """The number of denoising steps that are trained on in each rollout."""
    micro_batch_size: _Count | None = None
    token_cap: _Tokens | None = None
    """The most tokens in a micro-batch, for dynamic packing."""
    lengths: list[_Tokens] = Field(default_factory=list, max_length=MAX_SAMPLES)
    """The lengths of the samples, repeated as often as needed."""
    rollout_sizes: list[_Count] = Field(default_factory=lambda: [1], min_length=1, max_length=MAX_SAMPLES)
    """The number of samples in each rollout. The last value stands for all further rollouts."""
    context_parallel: _Few = 1
    virtual_pipeline: _Few = 1
    group_size: _Few = 1
    """The number of micro-batches that a virtual pipeline runs as one group."""

    @property
    def rollouts(self) -> int:
        return self.prompts * self.repeats

    @model_validator(mode="after")
    def _is_coherent(self) -> "Scenario":
        listed = self.rollout_sizes[: self.rollouts]
        samples = sum(listed) + (self.rollouts - len(listed)) * listed[-1]
        if (most := max(samples, self.rollouts * self.sde_steps)) > MAX_SAMPLES:
            raise ValueError(f"it has {most:,} samples or pairs, and the limit is {MAX_SAMPLES:,}")
        if self.token_cap and not self.lengths:
            raise ValueError("token-cap needs lengths")
        if self.steps > self.rollouts * self.sde_steps:
            raise ValueError("it has more steps than samples")
        return self
