"""Test cases for a diffusion trainer's whole training loop, on one rank and on several.

They serve the contracts `gradient` and `ranks`. Each step of a loop can be right by itself while the whole is wrong, as
when a short micro-batch weighs as much as a full one. So these cases combine uneven sizes with guidance, clipping and
bf16.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated, Literal, TypeVar

from annotated_types import Interval, Len

from trainconform.contract.cases.diffusion import ConditioningCase, TextSpec, scales
from trainconform.contract.cases.fields import Count, Few, NoiseLevel, RankCount, Real, Seed, plural, runs, well_formed

StoredSigmas = Literal["linear", "shifted", "none", "close"]
"""Which sigmas come with the samples: t/1000, values that are not t/1000, none, or values only 1/256 apart."""
TRAIN_TIMESTEPS = 4
"""The number of denoising steps in each sample of these cases."""
TIGHT_CLIP = 1e-4
"""The clip range under `TrainCase.tight_clip`. Real diffusion jobs use one this small."""


@dataclass(frozen=True)
class SampleSpec:
    """One sample of a rollout."""

    text: TextSpec
    steps: Annotated[tuple[Annotated[int, Interval(ge=0, lt=TRAIN_TIMESTEPS)], ...], Len(1)]
    """The denoising steps that are trained on. Each makes one pair."""
    advantage: Real = 1.0
    ratio: Annotated[float, Interval(ge=0.01, le=100)] = 1.0
    """The probability ratio that a correct forward gives each of the sample's pairs."""

    def __post_init__(self) -> None:
        well_formed(len(set(self.steps)) == len(self.steps), "a step is selected twice")

    def __str__(self) -> str:
        return f"(text {self.text}, steps {list(self.steps)}, A {self.advantage:g}, ratio {self.ratio:g})"


_TEXT_LENGTHS = (2, 1, 4, 3, 1, 5)
_STEPS = ((1, 3, 0, 2), (0, 1, 2, 3), (3, 2, 1, 0))
_ADVANTAGES = (1.0, -0.5, 2.0, 0.75, -1.5, 1.25)
_RATIOS = (1.05, 0.9, 1.0, 1.1, 0.95)


def usual_samples(pairs: int, per_sample: int = 2) -> tuple[SampleSpec, ...]:
    """Returns samples with `pairs` pairs in all, which mix text lengths, steps and signs, and are never clipped.

    Many cases use the same samples, so that the oracle's results for them can be cached.
    """
    samples = []
    for index in range(math.ceil(pairs / per_sample)):
        step_count = min(per_sample, pairs - index * per_sample)
        samples.append(
            SampleSpec(
                text=TextSpec(_TEXT_LENGTHS[index % len(_TEXT_LENGTHS)]),
                steps=tuple(sorted(_STEPS[index % len(_STEPS)][:step_count])),
                advantage=_ADVANTAGES[index % len(_ADVANTAGES)],
                ratio=_RATIOS[index % len(_RATIOS)],
            )
        )
    return tuple(samples)


@dataclass(frozen=True)
class TrainCase:
    """One rollout, and the options with which a single rank trains on it."""

    samples: Annotated[tuple[SampleSpec, ...], Len(1, 64)]
    micro_batch_size: Few = 1
    steps: Few = 1
    """The number of optimizer steps."""
    guidance_scale: Real = 0.0
    true_cfg_scale: Real | None = None
    joint: bool = False
    """Whether both sides of guidance go through the model as one batch."""
    negative: bool = True
    """Whether the samples have a negative prompt."""
    indices: Literal["distinct", "same", "none"] = "distinct"
    """Whether each sample has its own `Rollout.index`, all have the same, or none has any."""
    stored_sigmas: StoredSigmas = "linear"
    clip_range: Annotated[float, Interval(gt=0, lt=1)] = 0.2
    advantage_limit: Annotated[float, Interval(gt=0, le=1e6)] = 5.0
    """The size to which advantages are clamped."""
    noise_level: NoiseLevel = 0.7
    bf16: bool = False
    seed: Seed = 0
    second_rollout: bool = False
    """Whether the same model and optimizer have trained on another rollout before."""
    tight_clip: bool = False
    """Whether the clip range is `TIGHT_CLIP`.

    The old log-probs are then taken from a first run of the trainer, so that every ratio is 1 and none may be clipped.
    """

    @property
    def pairs(self) -> int:
        return sum(len(sample.steps) for sample in self.samples)

    @property
    def texts(self) -> tuple[TextSpec, ...]:
        return tuple(sample.text for sample in self.samples)

    @property
    def scale(self) -> float:
        """The guidance scale that is in effect."""
        return self.guidance_scale if self.true_cfg_scale is None else self.true_cfg_scale

    def count(self, unit: str) -> int:
        """Returns the number of "pairs" or of "samples", whichever the trainer divides into steps and micro-batches."""
        return self.pairs if unit == "pairs" else len(self.samples)

    def with_texts(self, spec: TextSpec) -> "TrainCase":
        """Returns the case with every text replaced by `spec`."""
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
class CaseFeatures:
    """Optional features that can be added to a training case of any size."""

    guidance: Literal["none", "split", "joint"] = "none"
    """Whether the two sides of guidance get one forward each ("split") or share a batch ("joint")."""
    true_cfg: bool = False
    """Whether the scale is given as `true_cfg_scale` in place of `guidance_scale`."""
    bf16: bool = False
    advantages: Literal["usual", "zero", "extreme"] = "usual"
    """Unusual advantages.

    "zero" gives the first two pairs an advantage of 0. "extreme" puts the first sample's advantage past its limit, and
    the last sample's ratio past the clip range.
    """
    stored_sigmas: StoredSigmas = "linear"
    second_rollout: bool = False

    def applied(self, case: TrainCase) -> TrainCase:
        """Returns the case with these features added."""
        samples = list(case.samples)
        if self.advantages == "zero":
            zeroed = min(math.ceil(2 / len(samples[0].steps)), len(samples) - 1)
            samples[:zeroed] = [replace(sample, advantage=0.0) for sample in samples[:zeroed]]
        elif self.advantages == "extreme":
            samples[-1] = replace(samples[-1], advantage=1.0, ratio=3.0)
            samples[0] = replace(samples[0], advantage=-7.0)
        # Guidance amplifies bf16's rounding error, which could push a ratio out of the clip range. So a bf16 case gets
        # a smaller scale and a wider range.
        guided_scale = 1.5 if self.bf16 else 3.0
        scale = 0.0 if self.guidance == "none" else guided_scale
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
    """One rollout that several ranks train on together."""

    ranks: RankCount
    pairs: Count
    """The number of pairs over all ranks. The trainer splits them, unless `shards` is given."""
    steps: Few = 1
    """The number of optimizer steps."""
    micro_batch_size: Count = 1
    pairs_per_sample: Annotated[int, Interval(ge=1, le=TRAIN_TIMESTEPS)] = 1
    shards: tuple[Count, ...] | None = None
    """The number of pairs that each rank is handed directly, which bypasses the trainer's split."""
    seed: Seed = 0
    twists: CaseFeatures = CaseFeatures()

    def __post_init__(self) -> None:
        if self.shards is None:
            per_rank = self.pairs // self.ranks
            well_formed(per_rank > 0 and per_rank % self.steps == 0, "shards must fill the steps")
        else:
            well_formed((len(self.shards), sum(self.shards)) == (self.ranks, self.pairs), "wrong shards")

    def __str__(self) -> str:
        shards = f" that hold {runs(self.shards)}" if self.shards else ""
        per_sample = f" ({self.pairs_per_sample} a sample)" if self.pairs_per_sample > 1 else ""
        return (
            f"{plural(self.pairs, 'pair')}{per_sample} on {plural(self.ranks, 'rank')}{shards}, "
            f"{plural(self.steps, 'step')}, micro-batch size {self.micro_batch_size}{self.twists}"
        )
