"""Test cases for the parts of a diffusion model's forward: text conditioning, guidance and the SDE step.

They serve the contracts `conditioning`, `guidance` and `sde`. If training does one of these parts differently from
sampling, the first probability ratio is not 1.
"""

from dataclasses import dataclass, replace
from typing import Annotated

from annotated_types import Interval, Len

from trainconform.contract.cases.fields import (
    Few,
    FewOrNone,
    NoiseLevel,
    Real,
    Seed,
    plural,
    well_formed,
)

LONGEST_TEXT = 512


@dataclass(frozen=True)
class TextSpec:
    """The shape of one prompt's conditioning."""

    length: Annotated[int, Interval(ge=1, le=LONGEST_TEXT)]
    """The number of real tokens."""
    padding: FewOrNone = 0
    """The number of padding tokens that follow the real ones."""
    wide_image: bool = False
    """Whether the image has 1×4 tokens in place of 2×2."""

    def __str__(self) -> str:
        padded = f" (padded to {self.length + self.padding})" if self.padding else ""
        return f"{self.length}{padded}" + (" on a 1×4 image" if self.wide_image else "")


@dataclass(frozen=True)
class ConditioningCase:
    """Texts that the trainer must collate into one micro-batch."""

    texts: Annotated[tuple[TextSpec, ...], Len(1, 64)]
    copies: Few = 1
    """How many train pairs each text has in the micro-batch."""
    seed: Seed = 0

    def with_texts(self, spec: TextSpec) -> "ConditioningCase":
        """Returns the case with every text replaced by `spec`."""
        return replace(self, texts=(spec,) * len(self.texts))

    def __str__(self) -> str:
        lengths = ", ".join(map(str, self.texts))
        return f"text lengths {lengths}, {plural(self.copies, 'pair')} of each in one micro-batch"


def scales(guidance_scale: float, true_cfg_scale: float | None) -> str:
    """Describes the two guidance scales for a report.

    "True CFG" is diffusers' name for guidance with a negative prompt. If its scale is set, it replaces the other.
    """
    true_cfg = "unset" if true_cfg_scale is None else f"{true_cfg_scale:g}"
    return f"guidance scale {guidance_scale:g}, true-CFG scale {true_cfg}"


@dataclass(frozen=True)
class CombineCase:
    """A positive and a negative prediction that the trainer must combine by classifier-free guidance."""

    guidance_scale: Real
    true_cfg_scale: Real | None
    rows: Few = 1
    cancels: bool = False
    """Whether the two predictions combine to a vector of zeros, whose norm cannot be divided by."""
    seed: Seed = 0

    def __str__(self) -> str:
        text = f"{plural(self.rows, 'row')}, {scales(self.guidance_scale, self.true_cfg_scale)}"
        return text + (", sides that combine to zero" if self.cancels else "")


@dataclass(frozen=True)
class SdeCase:
    """A batch of latents, each of which is to take one SDE step."""

    sigmas: Annotated[tuple[Annotated[float, Interval(ge=0, le=1)], ...], Len(3, 65)]
    """The noise schedule, from high to low."""
    steps: Annotated[tuple[FewOrNone, ...], Len(1, 64)]
    """For each row of the batch, its index into `sigmas`."""
    noise_level: NoiseLevel = 0.7
    filled: tuple[Real, Real, Real] | None = None
    """Constant values for the latent x, the velocity v and the next latent y, in place of random tensors."""
    seed: Seed = 0
    bf16: bool = False
    """Whether the latent and the velocity are given in bf16."""

    def __post_init__(self) -> None:
        well_formed(max(self.steps) < len(self.sigmas) - 1, "a step is past the table")
        well_formed(list(self.sigmas) == sorted(set(self.sigmas), reverse=True), "sigmas must fall")

    def __str__(self) -> str:
        table = ", ".join(f"{sigma:.4g}" for sigma in self.sigmas)
        text = f"sigmas [{table}], rows at steps {list(self.steps)}, noise level {self.noise_level:g}"
        text += ", latent and velocity in bf16" if self.bf16 else ""
        return text + (", x {:g}, v {:g}, y {:g}".format(*self.filled) if self.filled else "")
