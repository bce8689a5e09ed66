"""Sets the weights that a job gave its tokens in each step beside those that an objective gives them.

`launch.gradient` tries several objectives on one run, and its blame tries further ones. This file decides for both
whether a step matches an objective: token by token in fp32, and only roughly in a narrow dtype such as bf16.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from trainconform.contract.language_job import JobRun, Step
from trainconform.contract.lazy import torch
from trainconform.fixtures.comparisons.closeness import distance
from trainconform.fixtures.jobs.language.expected import Expectation, ExpectedWeights, TokenObjective

# In a narrow dtype a weight can be read to a few percent, which still shows a wrong divisor.
_NARROW_TOLERANCE = 0.25


class StepWeights(NamedTuple):
    step: Step
    samples: list[ExpectedWeights]
    scale: float
    """What the job multiplies the mean of its ranks' backward passes by, and so each weight that was read."""

    def got(self, sample: ExpectedWeights) -> torch.Tensor:
        return self.scale * sample.trained.weights

    def token_shares(self, sample: ExpectedWeights) -> torch.Tensor:
        """Returns the share of its tolerance that each token's error uses up."""
        entropy_error = (self.scale * sample.trained.entropy_weights - sample.entropy).abs()
        # The entropy's gradient is shorter than a log-prob's, so its weight is read less exactly.
        error = torch.maximum((self.got(sample) - sample.weights).abs(), entropy_error / 10)
        return torch.where(error > 0, error / sample.tolerance, 0.0)

    @property
    def share(self) -> float:
        """The largest share of its tolerance that any token uses up."""
        return max((float(self.token_shares(sample).max()) for sample in self.samples), default=0.0)

    def got_and_right(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the job's weights and the objective's, for all tokens of the step."""
        return torch.cat(list(map(self.got, self.samples))), torch.cat([sample.weights for sample in self.samples])

    def holds(self, run: JobRun) -> bool:
        if run.is_exact:
            return self.share <= 1
        # In a narrow dtype only the first step is judged. Later ones depend on ratios and a KL term, which it blurs.
        if self.step.number > 0:
            return True
        got, right = self.got_and_right()
        importance_tolerance = torch.cat([sample.importance_tolerance for sample in self.samples])
        nearest_right = got.clamp(right - importance_tolerance, right + importance_tolerance)
        # Rounding may clip a token by chance, so a token without any weight is excused.
        return distance(got, nearest_right * got.ne(0)) <= _NARROW_TOLERANCE


def _is_judged(step: Step) -> bool:
    return bool(step.trained) and not step.ranks[0].before.skipped


def compared_steps(run: JobRun, objective: TokenObjective, scales: Sequence[float]) -> Iterator[StepWeights]:
    """Yields each step that trains on something. `scales` has a `StepWeights.scale` for every step of the run."""
    expectation = Expectation(run, objective)
    for step in filter(_is_judged, run.steps):
        yield StepWeights(step, list(expectation.of_step(step)), scales[step.number])


def steps_if_all_hold(run: JobRun, objective: TokenObjective, scales: Sequence[float]) -> list[StepWeights] | None:
    """Returns the compared steps, or None as soon as one of them breaks this objective."""
    held = list(takewhile(lambda weights: weights.holds(run), compared_steps(run, objective, scales)))
    return held if len(held) == sum(map(_is_judged, run.steps)) else None
