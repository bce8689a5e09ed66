"""The gradient of a language model's step: that of its sequences' summed losses, each over its divisor."""

from __future__ import annotations

from functools import cached_property

from trainconform.conformance.judging import blame, tolerance
from trainconform.conformance.judging.expected import Expected, require_step_count
from trainconform.contract.data import Completion
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Observation
from trainconform.contract.policies import Declared, Tokens
from trainconform.contract.recipe import LossOptions
from trainconform.fixtures import oracle
from trainconform.fixtures.sweeps.trial import Violation, flag
from trainconform.reference.tokens import divisor
from trainconform.reports.figures import Figure


def require_steps(seen: Observation[Completion]) -> None:
    """The oracle follows the trainer's order, so what the trainer leaves out or repeats is judged first."""
    require_step_count(seen)
    recipe, members = seen.recipe, [sorted(step.members) for step in seen.steps]
    rollouts, owed = [own.rollout for own in seen.samples], [at for at, own in enumerate(seen.samples) if any(own.mask)]
    size = max(len(set(rollouts)), recipe.prompts * recipe.group_size) // recipe.steps
    for first in range(0, len(members), recipe.steps):
        one_pass = members[first : first + recipe.steps]
        widest = max(len({rollouts[number] for number in step}) for step in one_pass)
        if any(sum(number in step for step in one_pass) != 1 for number in owed) or widest > size:
            expected = f"each sequence in one step{' of each pass' if recipe.passes > 1 else ''}, {size} to a step"
            expected += ", where the rows of a rollout count as one" if len(set(rollouts)) < len(rollouts) else ""
            flag(Violation("the steps do not share out the sequences", kind="shares", expected=expected, got=members))


class ExpectedOfSequences(Expected):
    """The oracle follows the trainer in which sequences share a step and a micro-batch."""

    def __init__(self, seen: Observation[Completion], number: int, declared: Declared) -> None:
        super().__init__(seen, number)
        self._policy, self._formulas = declared.policy(Tokens), declared.objective_file.of_tokens

    def _shares(self, dtype: torch.dtype) -> dict[int, torch.Tensor]:
        """What each sequence adds to the step."""
        seen, counts = self.seen, [sum(completion.mask) for completion in self.seen.samples]
        model, objective = (
            oracle.model(seen.recipe, self.step.weights, dtype, seen.device),
            seen.recipe.part(LossOptions),
        )
        # A forward may be differentiated more than once.
        batches = dict.fromkeys(tuple(row for row in own.rows if row is not None) for own in self.step.forwards)
        return {
            number: oracle.sequence_gradient(model, seen.samples[number], objective, self._formulas)
            / divisor(number, list(batches), len(counts) // seen.recipe.steps, counts, self._policy)
            for number in sorted(self.step.members)
            if counts[number]
        }

    @cached_property
    def _exact_and_rounded(self) -> list[torch.Tensor]:
        nothing = torch.zeros_like(self.step.gradients[0])
        return [sum(self._shares(dtype).values(), nothing) for dtype in (torch.float64, torch.float32)]

    def compare(self, gradient: torch.Tensor, against: torch.Tensor | None = None) -> tolerance.Comparison:
        exact, rounded = self._exact_and_rounded
        return tolerance.compare(gradient, exact, rounded, against=against)

    def blame(self, gradient: torch.Tensor) -> tuple[str, list[Figure]]:
        shares = self._shares(torch.float64)
        fitted = blame.fit(gradient, shares, dict.fromkeys(shares, 1.0), unit="sequence")
        return (fitted.describe(), [fitted.weights]) if fitted else ("", [])
