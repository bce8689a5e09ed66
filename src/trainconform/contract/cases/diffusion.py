"""Cases of the parts of a forward: conditioning, guidance and the SDE step."""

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
    length: Annotated[int, Interval(ge=1, le=LONGEST_TEXT)]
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

    def with_texts(self, spec: TextSpec) -> "ConditioningCase":
        return replace(self, texts=(spec,) * len(self.texts))

    def __str__(self) -> str:
        lengths = ", ".join(map(str, self.texts))
        return f"text lengths {lengths}, {plural(self.copies, 'pair')} of each in one micro-batch"


def scales(guidance_scale: float, true_cfg_scale: float | None) -> str:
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
        text = f"{plural(self.rows, 'row')}, {scales(self.guidance_scale, self.true_cfg_scale)}"
        return text + (", sides that combine to zero" if self.cancels else "")


@dataclass(frozen=True)
class SdeCase:
    sigmas: Annotated[tuple[Annotated[float, Interval(ge=0, le=1)], ...], Len(3, 65)]
    steps: Annotated[tuple[FewOrNone, ...], Len(1, 64)]
    noise_level: NoiseLevel = 0.7
    filled: tuple[Real, Real, Real] | None = None
    """Constant x, v and y in place of random tensors."""
    seed: Seed = 0
    bf16: bool = False

    def __post_init__(self) -> None:
        well_formed(max(self.steps) < len(self.sigmas) - 1, "a step is past the table")
        well_formed(list(self.sigmas) == sorted(set(self.sigmas), reverse=True), "sigmas must fall")

    def __str__(self) -> str:
        table = ", ".join(f"{sigma:.4g}" for sigma in self.sigmas)
        text = f"sigmas [{table}], rows at steps {list(self.steps)}, noise level {self.noise_level:g}"
        text += ", latent and velocity in bf16" if self.bf16 else ""
        return text + (", x {:g}, v {:g}, y {:g}".format(*self.filled) if self.filled else "")
