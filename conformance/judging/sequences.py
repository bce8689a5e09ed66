"""Gives the expected gradient of a language model's step for the `tokens` contract, and checks the steps themselves.

That gradient is the sum of each sequence's own over its divisor. The cases supply the advantages and share their
sequences, so each sequence's gradient is cached. `actor_critic` cannot do so: it starts from the rewards, gives each
loss term a divisor of its own, and must allow for tokens on a clip's edge.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from trainconform.conformance.judging import blame, tolerance
from trainconform.conformance.judging.expected import Expected, require_step_count
from trainconform.contract.data import Completion
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Observation, Step
from trainconform.contract.policies import Declared, Tokens
from trainconform.contract.recipe import LossOptions
from trainconform.fixtures import oracle
from trainconform.fixtures.sweeps.trial import Violation, flag
from trainconform.reference.token_weights import divisor
from trainconform.reports.figures import Figure


def require_steps(seen: Observation[Completion]) -> None:
    """Requires that each pass trains every sequence in exactly one step, and that no step is too large.

    The expected gradient follows the trainer in which sequences share a step, so it would not show such a fault.
    """
    require_step_count(seen)
    recipe = seen.recipe
    members = [sorted(step.members) for step in seen.steps]
    rollouts = [sample.rollout for sample in seen.samples]
    owed = [number for number, sample in enumerate(seen.samples) if any(sample.mask)]
    size = max(len(set(rollouts)), recipe.prompts * recipe.group_size) // recipe.steps
    for first in range(0, len(members), recipe.steps):
        one_pass = members[first : first + recipe.steps]
        widest = max(len({rollouts[number] for number in step}) for step in one_pass)
        if any(sum(number in step for step in one_pass) != 1 for number in owed) or widest > size:
            expected = f"each sequence in one step{' of each pass' if recipe.passes > 1 else ''}, {size} to a step"
            if len(set(rollouts)) < len(rollouts):
                expected += ", where the rows of a rollout count as one"
            flag(Violation("the steps do not share out the sequences", kind="shares", expected=expected, got=members))


def step_divisors(
    step: Step, steps: int, rollouts: Sequence[int], token_counts: Sequence[int], policy: Tokens, numbers: Sequence[int]
) -> dict[int, float]:
    """Returns the divisors of the sequences with these `numbers`, under the micro-batches that the trainer made.

    The batch has so many `steps`. Sequences with one entry in `rollouts` count as one, whose trained tokens are at that
    index of `token_counts`.
    """
    rows = (tuple(rollouts[row] for row in forward.rows if row is not None) for forward in step.forwards)
    # A forward that is differentiated more than once is still one micro-batch.
    micro_batches = list(dict.fromkeys(rows))
    step_size = len(token_counts) // steps
    return {number: divisor(rollouts[number], micro_batches, step_size, token_counts, policy) for number in numbers}


class ExpectedOfSequences(Expected):
    def __init__(self, seen: Observation[Completion], number: int, declared: Declared) -> None:
        super().__init__(seen, number)
        self._formulas = declared.objective_file.of_tokens
        counts = [sum(completion.mask) for completion in seen.samples]
        trained = [member for member in sorted(self.step.members) if counts[member]]
        policy = declared.policy(Tokens)
        self._divisors = step_divisors(self.step, seen.recipe.steps, range(len(counts)), counts, policy, trained)

    def _shares(self, dtype: torch.dtype) -> dict[int, torch.Tensor]:
        """Returns what each sequence adds to the step's gradient."""
        seen = self.seen
        model = oracle.model(seen.recipe, self.step.weights, dtype, seen.device)
        options = seen.recipe.part(LossOptions)
        return {
            number: oracle.sequence_gradient(model, seen.samples[number], options, self._formulas) / divided_by
            for number, divided_by in self._divisors.items()
        }

    @cached_property
    def _exact_and_rounded(self) -> list[torch.Tensor]:
        zero = torch.zeros_like(self.step.gradients[0])
        return [sum(self._shares(dtype).values(), zero) for dtype in (torch.float64, torch.float32)]

    def compare(self, gradient: torch.Tensor, against: torch.Tensor | None = None) -> tolerance.Comparison:
        exact, rounded = self._exact_and_rounded
        return tolerance.compare(gradient, exact, rounded, against=against)

    def blame(self, gradient: torch.Tensor) -> tuple[str, list[Figure]]:
        shares = self._shares(torch.float64)
        fitted = blame.fit(gradient, shares, dict.fromkeys(shares, 1.0), unit="sequence")
        return (fitted.describe(), [fitted.weights]) if fitted else ("", [])
