"""Compares a trainer's numbers with the oracle's, to a tolerance that is calibrated on each case.

No fixed tolerance would suit every model and dtype: it would either fail correct trainers or miss small faults. The
oracle therefore runs twice: `exact` is its result in fp64, and `rounded` its result in the trainer's dtype. Their
distance is the noise that rounding alone makes, and the tolerance is a multiple of that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from trainconform.contract.lazy import torch
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.trial import Remark, Violation
from trainconform.reports.figures import Accuracy, Figure

FP32_EPS = 2.0**-23


class Margin(NamedTuple):
    """The tolerance is `multiple` times the oracle's own error at the trainer's dtype."""

    multiple: float
    floor: float
    """The least noise that is assumed, since a single measurement of it can be small by luck."""


FP32 = Margin(multiple=10, floor=1e-6)
MARGINS = {"fp32": FP32, "bf16": Margin(multiple=4, floor=1.5e-2), "fp16": Margin(multiple=4, floor=2e-3)}
# In a launch the real optimizer steps, so on another CPU later steps start from slightly other weights. The error
# that one fault makes there may differ by this share of itself.
DRIFTS = {"fp32": 0.02, "bf16": 0.25, "fp16": 0.25}


class Comparison(NamedTuple):
    """The outcome of `compare`. The error, the noise and the tolerance are relative to the size of the exact result."""

    error: float
    noise: float
    tolerance: float
    deviation: Deviation | None = None
    """None where the result has another shape, or is not finite."""

    def evidence(self, drift: float = 0.0) -> Deviation | None:
        """Returns what a pin records of the error. `drift` is the share by which it may differ on another machine."""
        if self.deviation is None:
            return None
        return self.deviation._replace(drift=max(drift, self.deviation.drift))

    @property
    def holds(self) -> bool:
        return self.error <= self.tolerance

    @property
    def figure(self) -> Accuracy:
        error = self.error if math.isfinite(self.error) else None
        return Accuracy(error=error, noise=self.noise, tolerance=self.tolerance)

    @property
    def share(self) -> float:
        """The share of the tolerance that the error uses up."""
        return self.error / self.tolerance

    def remark(self) -> Remark:
        return Remark(self.share, f"largest error {self.error:.2g}, tolerance {self.tolerance:.2g}", [self.figure])

    def violation(
        self, summary: str, blame: str = "", figures: Sequence[Figure] = (), *, kind: str = "values", drift: float = 0.0
    ) -> Violation:
        return Violation(
            summary,
            kind=kind,
            evidence=self.evidence(drift),
            expected=f"a relative error of at most {self.tolerance:.2g} (the oracle's own is {self.noise:.2g})",
            got=f"{self.error:.2g}" if math.isfinite(self.error) else "values that are not finite, or another shape",
            blame=blame,
            figures=[*figures, self.figure],
        )


def compare(
    got: torch.Tensor,
    exact: torch.Tensor,
    rounded: torch.Tensor,
    margin: Margin = FP32,
    *,
    against: torch.Tensor | None = None,
    least_scale: float = 0.0,
) -> Comparison:
    """Measures the relative L2 error of `got` from `exact`.

    With `against`, the error is measured from that instead, and the oracle only sets the tolerance. `least_scale`
    stands in for the norm of `exact` where that is smaller, as when the right answer is zero.
    """
    exact = exact.cpu()
    scale = max(exact.norm().item(), least_scale, 1e-30)
    noise = max((rounded.cpu().double() - exact).norm().item() / scale, margin.floor)
    target = exact if against is None else against.cpu().double()
    allowed = margin.multiple * noise
    if got.shape == target.shape:
        difference = (got.detach().cpu().double() - target.detach()) / scale
        if math.isfinite(error := difference.norm().item()):
            is_coarse = margin.floor >= MARGINS["fp16"].floor
            return Comparison(error, noise, allowed, Deviation(difference, allowed, is_coarse=is_coarse))
    return Comparison(math.inf, noise, allowed)


def worst(comparisons: Sequence[Comparison]) -> Comparison:
    return max(comparisons, key=lambda comparison: comparison.share)


def best_factor(got: torch.Tensor, direction: torch.Tensor) -> float:
    """Returns the multiple of `direction` that is nearest to `got`: 2 for [2, 5] along [1, 0]."""
    return float(got @ direction / direction.square().sum())


def identical(got: torch.Tensor | float | None, expected: torch.Tensor | None) -> bool:
    """Whether both have the same shape and values, whatever their dtypes and devices."""
    if got is None or expected is None:
        return got is None and expected is None
    return torch.equal(torch.as_tensor(got, dtype=torch.float64).cpu(), expected.cpu().double())


def is_same_setting(asked: object, got: object) -> bool:
    """Whether an option's value has arrived. A number may have been rounded to fp32 on its way."""
    if isinstance(asked, int | float) and isinstance(got, int | float):
        return math.isclose(asked, got, rel_tol=1e-6)
    return asked == got
