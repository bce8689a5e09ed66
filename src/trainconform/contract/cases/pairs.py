"""Test cases for the path from diffusion rollouts to micro-batches: flattening, splitting and scheduling.

They serve the contracts `flatten`, `sigmas`, `split` and `schedule`. These steps need no model, so many sizes can be
tried. That finds the ones at which a pair is lost, repeated or given another sample's data.
"""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval, Len

from trainconform.contract.cases.fields import AnyStep, Count, Few, FewOrNone, plural, well_formed
from trainconform.contract.limits import MAX_RANKS, MAX_SAMPLES


@dataclass(frozen=True)
class FlattenCase:
    """Samples that the trainer must flatten into one pair for each selected denoising step."""

    timesteps: Few
    """The number of denoising steps in each sample."""
    selections: Annotated[tuple[tuple[AnyStep, ...] | None, ...], Len(0, 64)]
    """For each sample, the steps that are selected for training, or None if it has no selection."""
    stored_sigmas: bool = True
    """Whether the samples carry their sigmas, besides their timesteps."""
    differs: Literal["nothing", "timesteps", "sigmas", "both", "absent-sigmas"] = "nothing"
    """How the schedule of the sample at the index `odd_one` differs from that of the other samples."""
    odd_one: FewOrNone = 0
    negative: bool = True
    """Whether the samples have a negative prompt."""

    def __post_init__(self) -> None:
        well_formed(
            all(len(set(steps)) == len(steps) for steps in self.selections if steps), "a step is selected twice"
        )
        if self.differs != "nothing":
            well_formed(len(self.selections) > max(1, self.odd_one), "mixed schedules need two samples")
            well_formed(self.stored_sigmas or self.differs == "timesteps", "no sigmas are stored")

    def __str__(self) -> str:
        chosen = ", ".join("no selection" if steps is None else str(list(steps)) for steps in self.selections)
        text = f"{plural(len(self.selections), 'sample')} of {plural(self.timesteps, 'step')}"
        text += f", selecting {chosen}" if chosen else ""
        text += "" if self.stored_sigmas else ", no stored sigmas"
        text += "" if self.negative else ", no negative prompt"
        odd = {"both": "other timesteps and sigmas", "absent-sigmas": "no sigmas"}.get(
            self.differs, f"other {self.differs}"
        )
        return text + ("" if self.differs == "nothing" else f"; sample {self.odd_one} has {odd}")


@dataclass(frozen=True)
class SigmasCase:
    """A scheduler's table, from which the trainer must get each step's sigma."""

    timesteps: FewOrNone
    """The number of timesteps. With 0 the payload has none."""
    stored: Literal["none", "linear", "shifted"]
    """Which sigmas the payload has: none, those that follow from the timesteps, or others."""
    num_train_timesteps: Count = 1000
    ends_in_zero: bool = False
    """Whether one more timestep, 0, stands beside the last latent, as some engines send it."""

    def __str__(self) -> str:
        table = plural(self.timesteps, "timestep") if self.timesteps else "no timesteps"
        table += " and then a 0" if self.ends_in_zero else ""
        sigmas = "no" if self.stored == "none" else self.stored
        return f"{table}, {sigmas} sigmas stored, num_train_timesteps {self.num_train_timesteps}"


@dataclass(frozen=True)
class SplitCase:
    """Pairs that the trainer must split into one shard for each rank."""

    pairs: Annotated[int, Interval(ge=0, le=MAX_SAMPLES)]
    ranks: Annotated[int, Interval(ge=-8, le=MAX_RANKS)]
    pairs_per_sample: Count = 1
    stored_sigmas: bool = True

    def is_nonsense(self) -> bool:
        """Returns whether the sizes are invalid, so that the trainer must refuse them."""
        return min(self.ranks, self.pairs) <= 0

    def __str__(self) -> str:
        return f"{plural(self.pairs, 'pair')} ({self.pairs_per_sample} a sample) on {plural(self.ranks, 'rank')}" + (
            "" if self.stored_sigmas else ", no stored sigmas"
        )


@dataclass(frozen=True)
class ScheduleCase:
    """One rank's pairs, which the trainer must divide into optimizer steps and micro-batches."""

    pairs_per_step: Count
    steps: Count
    micro_batch_size: Count

    def __post_init__(self) -> None:
        well_formed(self.pairs_per_step * self.steps <= MAX_SAMPLES, "too many pairs")

    def __str__(self) -> str:
        return (
            f"{plural(self.pairs_per_step, 'pair')} a step, {plural(self.steps, 'step')}, "
            f"micro-batch size {self.micro_batch_size}"
        )


@dataclass(frozen=True)
class ShardedScheduleCase:
    """Pairs that are first split among the ranks, and then scheduled on each rank."""

    split: SplitCase
    steps: Count
    micro_batch_size: Count

    def __post_init__(self) -> None:
        pairs, ranks = self.split.pairs, self.split.ranks
        well_formed(1 <= ranks <= pairs and pairs // ranks % self.steps == 0, "shards must fill the steps")

    def __str__(self) -> str:
        return f"{self.split}, {plural(self.steps, 'step')}, micro-batch size {self.micro_batch_size}"
