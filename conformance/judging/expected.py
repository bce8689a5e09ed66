"""Defines `Expected`, the gradient that the oracle expects of one optimizer step, and compares a trainer's with it.

The laws that compare gradient vectors share this, so that all of them check every rank, and word and pin a mismatch
alike. Subclasses assemble the gradient: `pairs.py` for diffusion, and `sequences.py` and `actor_critic.py` for language
models.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from trainconform.conformance.judging import tolerance
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Observation, Step
from trainconform.fixtures.sweeps.evidence import Deviation
from trainconform.fixtures.sweeps.trial import Remark, Violation, flag, is_blame_wanted, relevant
from trainconform.reports.figures import Figure


class Expected(ABC):
    kind = "gradient"
    """The `kind` of the violations that it flags."""
    drift = 0.0
    """The share by which the error of one fault may differ on another machine, where that exceeds rounding."""

    def __init__(self, seen: Observation[Any], number: int) -> None:
        """`number` is the step's index in `seen`."""
        self.seen = seen
        self.number = number
        self.step: Step = seen.steps[number]

    @abstractmethod
    def compare(self, gradient: torch.Tensor, against: torch.Tensor | None = None) -> tolerance.Comparison:
        """Compares a gradient with the oracle's, or else with `against` at the tolerance that the oracle sets."""

    @abstractmethod
    def blame(self, gradient: torch.Tensor) -> tuple[str, list[Figure]]:
        """Returns a sentence and figures that explain a wrong gradient. Both are empty if nothing does."""

    def require(self, summary: str, *, same_as: Observation[Any] | None = None) -> Remark:
        """Flags a violation unless each rank's gradient is the oracle's, or else that of this step in `same_as`."""
        other_runs_gradient = None if same_as is None else same_as.steps[self.number].gradients[0]
        comparisons = [self.compare(gradient, other_runs_gradient) for gradient in self.step.gradients]
        worst = tolerance.worst(comparisons)
        if worst.holds:
            return worst.remark()
        wrong = self.step.gradients[comparisons.index(worst)]
        prefix = ""
        # Of two runs that differ, it is the one further from the oracle that needs explaining.
        if other_runs_gradient is not None and self.compare(other_runs_gradient).error > self.compare(wrong).error:
            wrong = other_runs_gradient
            prefix = "in the run that it is compared with, "
        explanation, figures = self.blame(wrong) if is_blame_wanted() else ("", [])
        where = f", in step {self.number}" if len(self.seen.steps) > 1 else ""
        violation = worst.violation(summary + where, explanation and prefix + explanation, figures, kind=self.kind)
        violation.evidence = self._evidence(comparisons)
        violation.place = (self.number,)
        flag(violation)
        return worst.remark()

    def _evidence(self, comparisons: list[tolerance.Comparison]) -> Deviation | None:
        """Joins the errors of all ranks, so that a pinned fault on one rank hides none on another."""
        deviations = [deviation for comparison in comparisons if (deviation := comparison.evidence(self.drift))]
        if len(deviations) < len(comparisons):
            return None
        values = torch.cat([torch.as_tensor(deviation.values) for deviation in deviations])
        return deviations[0]._replace(values=values / math.sqrt(len(deviations)))


def require_step_count(seen: Observation[Any]) -> bool:
    """Flags a wrong number of optimizer steps. Returns whether it is right, for a law that goes on judging."""
    owed = seen.recipe.steps * seen.recipe.passes
    if len(seen.steps) == owed:
        return True
    summary = "the loop took a wrong number of optimizer steps"
    flag(Violation(summary, kind="step-count", expected=owed, got=len(seen.steps)))
    return False


def closest(remarks: Iterable[Remark]) -> Remark:
    """Returns the remark that came nearest to its tolerance. A case without any remark is irrelevant."""
    remarks = list(remarks)
    relevant(remarks)
    return max(remarks, key=lambda remark: remark.weight)
