"""Cases of the way from rollouts to micro-batches."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval, Len

from trainconform.contract.cases.fields import AnyStep, Count, Few, FewOrNone, plural, well_formed
from trainconform.contract.limits import MAX_RANKS, MAX_SAMPLES


@dataclass(frozen=True)
class FlattenCase:
    timesteps: Few
    selections: Annotated[tuple[tuple[AnyStep, ...] | None, ...], Len(0, 64)]
    stored_sigmas: bool = True
    differs: Literal["nothing", "timesteps", "sigmas", "both", "absent-sigmas"] = "nothing"
    """How the schedule of sample `odd_one` differs from the others'."""
    odd_one: FewOrNone = 0
    negative: bool = True

    def __post_init__(self) -> None:
        well_formed(all(len(set(s)) == len(s) for s in self.selections if s), "a step is selected twice")
        if self.differs != "nothing":
            well_formed(len(self.selections) > max(1, self.odd_one), "mixed schedules need two samples")
            well_formed(self.stored_sigmas or self.differs == "timesteps", "no sigmas are stored")

    def __str__(self) -> str:
        chosen = ", ".join("no selection" if s is None else str(list(s)) for s in self.selections)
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
    timesteps: FewOrNone
    """0 leaves the timesteps out of the payload."""
    stored: Literal["none", "linear", "shifted"]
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
    pairs: Annotated[int, Interval(ge=0, le=MAX_SAMPLES)]
    ranks: Annotated[int, Interval(ge=-8, le=MAX_RANKS)]
    pairs_per_sample: Count = 1
    stored_sigmas: bool = True

    def is_nonsense(self) -> bool:
        return min(self.ranks, self.pairs) <= 0

    def __str__(self) -> str:
        return f"{plural(self.pairs, 'pair')} ({self.pairs_per_sample} a sample) on {plural(self.ranks, 'rank')}" + (
            "" if self.stored_sigmas else ", no stored sigmas"
        )


@dataclass(frozen=True)
class ScheduleCase:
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
    split: SplitCase
    steps: Count
    micro_batch_size: Count

    def __post_init__(self) -> None:
        pairs, ranks = self.split.pairs, self.split.ranks
        well_formed(1 <= ranks <= pairs and pairs // ranks % self.steps == 0, "shards must fill the steps")

    def __str__(self) -> str:
        return f"{self.split}, {plural(self.steps, 'step')}, micro-batch size {self.micro_batch_size}"
