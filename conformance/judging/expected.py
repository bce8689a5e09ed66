"""What the oracle expects of one optimizer step, and how a gradient is held against it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from trainconform.conformance.judging import tolerance
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Observation, Step
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.trial import Remark, Violation, flag, relevant
from trainconform.reports.figures import Figure


class Expected(ABC):
    kind = "gradient"
    """Of its violations."""
    drift = 0.0
    """The share by which the error of one fault may differ on another machine, where that exceeds rounding."""

    def __init__(self, seen: Observation[Any], number: int) -> None:
        self.seen, self.number = seen, number
        self.step: Step = seen.steps[number]

    @abstractmethod
    def compare(self, gradient: torch.Tensor, against: torch.Tensor | None = None) -> tolerance.Comparison:
        """With the oracle's gradient. Or else with `against`, and the oracle only calibrates."""

    @abstractmethod
    def blame(self, gradient: torch.Tensor) -> tuple[str, list[Figure]]:
        """What explains a wrong gradient."""

    def require(self, summary: str, *, same_as: Observation[Any] | None = None) -> Remark:
        """Every rank's gradient is the oracle's, or else that of the same step in `same_as`. A wrong one is flagged."""
        other = None if same_as is None else same_as.steps[self.number].gradients[0]
        comparisons = [self.compare(gradient, other) for gradient in self.step.gradients]
        worst = tolerance.worst(comparisons)
        if worst.holds:
            return worst.remark()
        wrong, whose = self.step.gradients[comparisons.index(worst)], ""
        # Of two runs that differ, it is the one further from the oracle that needs explaining.
        if other is not None and self.compare(other).error > self.compare(wrong).error:
            wrong, whose = other, "in the run that it is compared with, "
        explanation, figures = self.blame(wrong)
        where = f", in step {self.number}" if len(self.seen.steps) > 1 else ""
        violation = worst.violation(summary + where, explanation and whose + explanation, figures, kind=self.kind)
        violation.evidence, violation.place = self._evidence(comparisons), (self.number,)
        flag(violation)
        return worst.remark()

    def _evidence(self, comparisons: list[tolerance.Comparison]) -> Deviation | None:
        """Of every rank's gradient, so that a pinned fault on one rank hides none on another."""
        deviations = [deviation for comparison in comparisons if (deviation := comparison.evidence(self.drift))]
        if len(deviations) < len(comparisons):
            return None
        values = torch.cat([torch.as_tensor(deviation.values) for deviation in deviations])
        return deviations[0]._replace(values=values / math.sqrt(len(deviations)))


def require_step_count(seen: Observation[Any]) -> bool:
    """Whether it is right, for a law that goes on after a violation."""
    if len(seen.steps) == (owed := seen.recipe.steps * seen.recipe.passes):
        return True
    summary = "the loop took a wrong number of optimizer steps"
    flag(Violation(summary, kind="step-count", expected=owed, got=len(seen.steps)))
    return False


def closest(remarks: Iterable[Remark]) -> Remark:
    """The one that came nearest to its tolerance."""
    remarks = list(remarks)
    relevant(remarks)
    return max(remarks, key=lambda remark: remark.weight)
