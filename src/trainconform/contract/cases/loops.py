"""Cases of a diffusion trainer's whole loop, on one rank and on several."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal, TypeVar

from annotated_types import Interval, Len

from trainconform.contract.cases.diffusion import ConditioningCase, TextSpec, scales
from trainconform.contract.cases.fields import Count, Few, NoiseLevel, RankCount, Real, Seed, plural, runs, well_formed

StoredSigmas = Literal["linear", "shifted", "none", "close"]
TRAIN_TIMESTEPS = 4
TIGHT_CLIP = 1e-4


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


_TEXT_LENGTHS = (2, 1, 4, 3, 1, 5)
_STEPS = ((1, 3, 0, 2), (0, 1, 2, 3), (3, 2, 1, 0))
_ADVANTAGES = (1.0, -0.5, 2.0, 0.75, -1.5, 1.25)
_RATIOS = (1.05, 0.9, 1.0, 1.1, 0.95)


def usual_samples(pairs: int, per_sample: int = 2) -> tuple[SampleSpec, ...]:
    """Mixed text lengths, steps and signs, and no clipping. Cases share them, and so the oracle's work."""
    return tuple(
        SampleSpec(
            TextSpec(_TEXT_LENGTHS[at % len(_TEXT_LENGTHS)]),
            tuple(sorted(_STEPS[at % len(_STEPS)][: min(per_sample, pairs - at * per_sample)])),
            _ADVANTAGES[at % len(_ADVANTAGES)],
            _RATIOS[at % len(_RATIOS)],
        )
        for at in range(math.ceil(pairs / per_sample))
    )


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
    stored_sigmas: StoredSigmas = "linear"
    clip_range: Annotated[float, Interval(gt=0, lt=1)] = 0.2
    advantage_limit: Annotated[float, Interval(gt=0, le=1e6)] = 5.0
    noise_level: NoiseLevel = 0.7
    bf16: bool = False
    seed: Seed = 0
    second_rollout: bool = False
    """Whether the same model and optimizer have trained on another rollout before."""
    tight_clip: bool = False
    """Whether the trainer clips as in a real job, with old log-probs that its own forward puts on policy."""

    @property
    def pairs(self) -> int:
        return sum(len(sample.steps) for sample in self.samples)

    @property
    def texts(self) -> tuple[TextSpec, ...]:
        return tuple(sample.text for sample in self.samples)

    @property
    def scale(self) -> float:
        return self.guidance_scale if self.true_cfg_scale is None else self.true_cfg_scale

    def count(self, unit: str) -> int:
        """Of what the steps and the micro-batches divide."""
        return self.pairs if unit == "pairs" else len(self.samples)

    def with_texts(self, spec: TextSpec) -> "TrainCase":
        return replace(self, samples=tuple(replace(sample, text=spec) for sample in self.samples))

    def __post_init__(self) -> None:
        well_formed(self.pairs >= self.steps, "fewer pairs than steps")

    def __str__(self) -> str:
        parts = [
            f"{plural(self.pairs, 'pair')} in {plural(self.steps, 'step')}",
            f"micro-batch size {self.micro_batch_size}",
        ]
        unusual = {
            scales(self.guidance_scale, self.true_cfg_scale): self.guidance_scale or self.true_cfg_scale is not None,
            "joint": self.joint,
            "no negative prompt": not self.negative,
            "one sample index for all": self.indices == "same",
            "no sample indices": self.indices == "none",
            "sigmas that are not t/1000": self.stored_sigmas == "shifted",
            "no stored sigmas": self.stored_sigmas == "none",
            "sigmas 1/256 apart": self.stored_sigmas == "close",
            f"clip {self.clip_range:g}": self.clip_range != 0.2,
            f"advantage limit {self.advantage_limit:g}": self.advantage_limit != 5,
            f"noise level {self.noise_level:g}": self.noise_level != 0.7,
            "bf16": self.bf16,
            "the second rollout": self.second_rollout,
            f"on policy, at a clip range of {TIGHT_CLIP:g}": self.tight_clip,
        }
        parts += [text for text, applies in unusual.items() if applies]
        return ", ".join(parts) + "; samples " + " ".join(map(str, self.samples))


WithTexts = TypeVar("WithTexts", ConditioningCase, TrainCase)


@dataclass(frozen=True)
class Twists:
    """The features that a loop's case can have at any size."""

    guidance: Literal["none", "split", "joint"] = "none"
    true_cfg: bool = False
    bf16: bool = False
    advantages: Literal["usual", "zero", "extreme"] = "usual"
    """Zero in the first two pairs, or past their limit in the first sample and clipped in the last."""
    stored_sigmas: StoredSigmas = "linear"
    second_rollout: bool = False

    def applied(self, case: TrainCase) -> TrainCase:
        samples = list(case.samples)
        if self.advantages == "zero":
            silent = min(math.ceil(2 / len(samples[0].steps)), len(samples) - 1)
            samples[:silent] = [replace(sample, advantage=0.0) for sample in samples[:silent]]
        elif self.advantages == "extreme":
            samples[-1] = replace(samples[-1], advantage=1.0, ratio=3.0)
            samples[0] = replace(samples[0], advantage=-7.0)
        # Guidance multiplies the noise of bf16, which must not carry a ratio over the edge of the clip range.
        scale = 0.0 if self.guidance == "none" else 1.5 if self.bf16 else 3.0
        return replace(
            case,
            samples=tuple(samples),
            guidance_scale=0.0 if self.true_cfg else scale,
            true_cfg_scale=scale if self.true_cfg else None,
            joint=self.guidance == "joint",
            bf16=self.bf16,
            clip_range=0.6 if self.bf16 else case.clip_range,
            stored_sigmas=self.stored_sigmas,
            second_rollout=self.second_rollout,
        )

    def __str__(self) -> str:
        unusual = {
            f"{self.guidance} guidance": self.guidance != "none",
            "a true-CFG scale": self.true_cfg,
            "bf16": self.bf16,
            "advantage 0 in the first two pairs": self.advantages == "zero",
            "an advantage past its limit and a clipped ratio": self.advantages == "extreme",
            "sigmas that are not t/1000": self.stored_sigmas == "shifted",
            "no stored sigmas": self.stored_sigmas == "none",
            "sigmas 1/256 apart": self.stored_sigmas == "close",
            "the second rollout": self.second_rollout,
        }
        return "".join(f", {text}" for text, applies in unusual.items() if applies)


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
    twists: Twists = Twists()

    def __post_init__(self) -> None:
        if self.shards is None:
            per_rank = self.pairs // self.ranks
            well_formed(per_rank > 0 and per_rank % self.steps == 0, "shards must fill the steps")
        else:
            well_formed((len(self.shards), sum(self.shards)) == (self.ranks, self.pairs), "wrong shards")

    def __str__(self) -> str:
        held = f" that hold {runs(self.shards)}" if self.shards else ""
        each = f" ({self.pairs_per_sample} a sample)" if self.pairs_per_sample > 1 else ""
        return (
            f"{plural(self.pairs, 'pair')}{each} on {plural(self.ranks, 'rank')}{held}, "
            f"{plural(self.steps, 'step')}, micro-batch size {self.micro_batch_size}{self.twists}"
        )
