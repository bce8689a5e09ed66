"""Test cases for drawing prompts, turning rewards into advantages, and packing samples into micro-batches.

They serve the contracts `prompts`, `advantages` and `packing`, which need no model. Adapters are handed `PromptsCase`
and `PackingCase` as they are, so those two are public.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval, Len

from trainconform.contract.cases.fields import (
    Count,
    Few,
    FewOrNone,
    RankCount,
    Real,
    Seed,
    Tokens,
    plural,
    runs,
    well_formed,
)
from trainconform.contract.limits import MAX_SAMPLES


@dataclass(frozen=True)
class PackingCase:
    """Samples to pack. Exactly one of `token_cap` (dynamic) and `micro_batch_size` (static) is set."""

    lengths: Annotated[tuple[Tokens, ...], Len(1, MAX_SAMPLES)]
    """The number of tokens in each sample."""
    rollout_ids: tuple[Annotated[int, Interval(ge=0)], ...]
    """For each sample, the rollout that it belongs to. A rollout may have several samples."""
    rollouts_per_step: Count
    ranks: RankCount
    token_cap: Tokens | None = None
    """The most tokens that a micro-batch may have on each context-parallel rank."""
    micro_batch_size: Count | None = None
    context_parallel: Few = 1
    virtual_pipeline: Few = 1
    """The number of virtual pipeline stages."""
    group_size: Few = 1
    """The number of micro-batches that a virtual pipeline runs as one group."""

    def __post_init__(self) -> None:
        well_formed(len(self.lengths) == len(self.rollout_ids), "each sample needs a rollout id")
        well_formed((self.token_cap is None) != (self.micro_batch_size is None), "set a cap or a size")

    def __str__(self) -> str:
        parts = [f"{plural(len(self.lengths), 'sample')} of {runs(self.lengths)} tokens"]
        if self.rollout_ids != tuple(range(len(self.lengths))):
            parts.append(f"from rollouts {runs(self.rollout_ids)}")
        parts += [
            f"{plural(self.rollouts_per_step, 'rollout')} a step",
            f"cap {self.token_cap}" if self.token_cap else f"micro-batch size {self.micro_batch_size}",
            plural(self.ranks, "rank"),
        ]
        if self.context_parallel > 1:
            parts.append(f"context parallel {self.context_parallel}")
        if self.virtual_pipeline > 1 or self.group_size > 1:
            parts.append(f"virtual pipeline {self.virtual_pipeline} in groups of {self.group_size}")
        return ", ".join(parts)


@dataclass(frozen=True)
class PromptsCase:
    """The settings of a prompt sampler: N prompts, W ranks, B samples for each rank, and k repeats of a prompt."""

    prompts: Count
    ranks: RankCount
    batch_size: Count
    repeats: Annotated[int, Interval(ge=-8, le=MAX_SAMPLES)]
    epoch: FewOrNone = 0
    seed: Seed = 0

    def __post_init__(self) -> None:
        well_formed(self.ranks * self.batch_size <= MAX_SAMPLES, "too many samples")

    def is_nonsense(self) -> bool:
        """Returns whether the settings are invalid, so that the trainer must refuse them."""
        return self.repeats <= 0

    def __str__(self) -> str:
        return (
            f"N = {plural(self.prompts, 'prompt')}, W = {plural(self.ranks, 'rank')}, "
            f"B = {plural(self.batch_size, 'sample')} a rank, k = {plural(self.repeats, 'repeat')}, "
            f"epoch {self.epoch}, seed {self.seed}"
        )


@dataclass(frozen=True)
class AdvantagesCase:
    """Rewards that the trainer must turn into advantages."""

    groups: Annotated[tuple[Annotated[tuple[Real | Literal["nan", "missing"], ...], Len(1, 4096)], ...], Len(1, 4096)]
    """The rewards of each group. A group is the samples of one prompt."""
    integers: bool = False
    """Whether whole rewards are passed as `int`."""
    unusual_labels: bool = False
    """Whether the groups' labels are so large that fp32 rounds different ones to the same value."""

    def __str__(self) -> str:
        groups = " ".join(runs(group) for group in self.groups)
        groups += ", as integers" if self.integers else ""
        return f"rewards by group {groups}" + (", with labels from 2²⁴ on" if self.unusual_labels else "")
