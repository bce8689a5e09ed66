"""Cases of the way from a micro-batch to a gradient."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Interval, Len

from trainconform.contract.cases.fields import (
    Count,
    Few,
    FewOrNone,
    NoiseLevel,
    RankCount,
    Real,
    Seed,
    plural,
    runs,
    well_formed,
)


@dataclass(frozen=True)
class TextSpec:
    length: Few
    padding: FewOrNone = 0
    wide_image: bool = False
    """1×4 image tokens in place of 2×2."""

    def __str__(self) -> str:
        padded = f" (padded to {self.length + self.padding})" if self.padding else ""
        return f"{self.length}{padded}" + (" on a 1×4 image" if self.wide_image else "")


@dataclass(frozen=True)
class ConditioningCase:
    texts: Annotated[tuple[TextSpec, ...], Len(1, 64)]
    copies: Few = 1
    """How many pairs each text has in the micro-batch."""
    seed: Seed = 0

    def __str__(self) -> str:
        lengths = ", ".join(map(str, self.texts))
        return f"text lengths {lengths}, {plural(self.copies, 'pair')} of each in one micro-batch"


def _scales(guidance_scale: float, true_cfg_scale: float | None) -> str:
    true_cfg = "unset" if true_cfg_scale is None else f"{true_cfg_scale:g}"
    return f"guidance scale {guidance_scale:g}, true-CFG scale {true_cfg}"


@dataclass(frozen=True)
class CombineCase:
    guidance_scale: Real
    true_cfg_scale: Real | None
    rows: Few = 1
    cancels: bool = False
    """Whether the two sides combine to a vector of zeros."""
    seed: Seed = 0

    def __str__(self) -> str:
        text = f"{plural(self.rows, 'row')}, {_scales(self.guidance_scale, self.true_cfg_scale)}"
        return text + (", sides that combine to zero" if self.cancels else "")


@dataclass(frozen=True)
class SdeCase:
    sigmas: Annotated[tuple[Annotated[float, Interval(ge=0, le=1)], ...], Len(3, 65)]
    steps: Annotated[tuple[FewOrNone, ...], Len(1, 64)]
    noise_level: NoiseLevel = 0.7
    filled: tuple[Real, Real, Real] | None = None
    """Constant x, v and y in place of random tensors."""
    seed: Seed = 0

    def __post_init__(self) -> None:
        well_formed(max(self.steps) < len(self.sigmas) - 1, "a step is past the table")
        well_formed(list(self.sigmas) == sorted(set(self.sigmas), reverse=True), "sigmas must fall")

    def __str__(self) -> str:
        table = ", ".join(f"{sigma:.4g}" for sigma in self.sigmas)
        text = f"sigmas [{table}], rows at steps {list(self.steps)}, noise level {self.noise_level:g}"
        return text + (", x {:g}, v {:g}, y {:g}".format(*self.filled) if self.filled else "")


TRAIN_TIMESTEPS = 4


@dataclass(frozen=True)
class SampleSpec:
    text: TextSpec
    steps: Annotated[tuple[Annotated[int, Interval(ge=0, lt=TRAIN_TIMESTEPS)], ...], Len(1)]
    advantage: Real = 1.0
    ratio: Annotated[float, Interval(ge=0.01, le=100)] = 1.0
    """The probability ratio that a right forward gives each of its pairs."""

    def __post_init__(self) -> None:
        well_formed(len(set(self.steps)) == len(self.steps), "a step is selected twice")

    def __str__(self) -> str:
        return f"(text {self.text}, steps {list(self.steps)}, A {self.advantage:g}, ratio {self.ratio:g})"


@dataclass(frozen=True)
class TrainCase:
    samples: Annotated[tuple[SampleSpec, ...], Len(1, 64)]
    micro_batch_size: Few = 1
    steps: Few = 1
    guidance_scale: Real = 0.0
    true_cfg_scale: Real | None = None
    joint: bool = False
    negative: bool = True
    indices: Literal["distinct", "same", "none"] = "distinct"
    stored_sigmas: Literal["linear", "shifted", "none"] = "linear"
    clip_range: Annotated[float, Interval(gt=0, lt=1)] = 0.2
    advantage_limit: Annotated[float, Interval(gt=0, le=1e6)] = 5.0
    noise_level: NoiseLevel = 0.7
    bf16: bool = False
    seed: Seed = 0

    @property
    def pairs(self) -> int:
        return sum(len(sample.steps) for sample in self.samples)

    @property
    def scale(self) -> float:
        return self.guidance_scale if self.true_cfg_scale is None else self.true_cfg_scale

    def __post_init__(self) -> None:
        well_formed(self.pairs >= self.steps, "fewer pairs than steps")

    def __str__(self) -> str:
        parts = [
            f"{plural(self.pairs, 'pair')} in {plural(self.steps, 'step')}",
            f"micro-batch size {self.micro_batch_size}",
        ]
        if self.scale:
            parts.append(_scales(self.guidance_scale, self.true_cfg_scale) + ", joint" * self.joint)
        unusual = {
            "no negative prompt": not self.negative,
            "one sample index for all": self.indices == "same",
            "no sample indices": self.indices == "none",
            "sigmas that are not t/1000": self.stored_sigmas == "shifted",
            "no stored sigmas": self.stored_sigmas == "none",
            f"clip {self.clip_range:g}": self.clip_range != 0.2,
            f"advantage limit {self.advantage_limit:g}": self.advantage_limit != 5,
            f"noise level {self.noise_level:g}": self.noise_level != 0.7,
            "bf16": self.bf16,
        }
        parts += [text for text, applies in unusual.items() if applies]
        return ", ".join(parts) + "; samples " + " ".join(map(str, self.samples))


@dataclass(frozen=True)
class RanksCase:
    ranks: RankCount
    pairs: Count
    """Split by the trainer, unless `shards` is given."""
    steps: Few = 1
    micro_batch_size: Count = 1
    pairs_per_sample: Annotated[int, Interval(ge=1, le=TRAIN_TIMESTEPS)] = 1
    shards: tuple[Count, ...] | None = None
    """Each rank's number of pairs, handed to it directly."""
    seed: Seed = 0

    def __post_init__(self) -> None:
        if self.shards is None:
            per_rank = self.pairs // self.ranks
            well_formed(per_rank > 0 and per_rank % self.steps == 0, "shards must fill the steps")
        else:
            well_formed((len(self.shards), sum(self.shards)) == (self.ranks, self.pairs), "wrong shards")

    def __str__(self) -> str:
        held = f" that hold {runs(self.shards)}" if self.shards else ""
        return (
            f"{plural(self.pairs, 'pair')} on {plural(self.ranks, 'rank')}{held}, "
            f"{plural(self.steps, 'step')}, micro-batch size {self.micro_batch_size}"
        )
