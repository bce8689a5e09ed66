"""The gradients of a language model's actor and critic, from the rewards up."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence, Sized
from functools import cached_property

from trainconform.conformance.judging import blame, tolerance
from trainconform.conformance.judging.batch import Batch, Token
from trainconform.conformance.judging.expected import Expected, closest
from trainconform.conformance.judging.sequences import require_steps
from trainconform.contract import policies
from trainconform.contract.data import Completion
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Observation
from trainconform.fixtures.engine.trial import Remark, Violation, relevant
from trainconform.reference.families import causal
from trainconform.reference.model import Model
from trainconform.reference.objectives import POLICY, tokens
from trainconform.reference.objectives.tokens import value
from trainconform.reference.objectives.tokens.scored import ScoredTokens
from trainconform.reference.tokens import divisor
from trainconform.reports.figures import Figure

# More than fp32 can be off by in a log-probability.
_NUDGE = 2e-5
# Beyond this gap k3 exceeds 10, where trainers may clamp it.
_WIDEST_KL_GAP = 2.6

_VALUE = "value"

_Losses = dict[tuple[str, int], "torch.Tensor"]
"""By term and sequence."""


class _ExpectedOfBatch(Expected):
    """The oracle follows the trainer in which sequences share a step and a micro-batch."""

    family: str

    def __init__(self, batch: Batch, seen: Observation[Completion], number: int) -> None:
        super().__init__(seen, number)
        self._batch, self._recipe = batch, batch.recipe
        self._members = [member for member in sorted(self.step.members) if batch.trained[member]]

    @abstractmethod
    def _of_sequence(self, model: Model, sequence: int, nudge: float) -> dict[str, torch.Tensor]:
        """Each term's loss for each trained token. `nudge` is added to the model's scores."""

    def _columns(self, sequence: int, like: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(zip(Token._fields, like.new_tensor(self._batch.trained[sequence]).T, strict=True))

    def _divisor(self, term: str, sequence: int) -> float:
        recipe, own = self._recipe, self._batch.policy
        policy = policies.Tokens(
            aggregation=recipe.aggregation,
            divisor=recipe.divisor,
            denominator=own.denominator,
            empty_sequences=own.empty_sequences,
        )
        if term == POLICY and recipe.surrogate == "gspo" and own.gspo_aggregation == "sequence-mean":
            policy = policy.model_copy(update={"aggregation": "sequence-mean"})
        if term == tokens.ENTROPY and own.entropy == "micro-batch-mean":
            policy = policies.Tokens(denominator="micro-batch")
        counts_rejected = own.rejected == "counted" and policy.aggregation == "token-mean"
        # The rows of one rollout are one sequence to the divisor.
        rollouts, counts = [own.rollout for own in self.seen.samples], [0] * (recipe.prompts * recipe.group_size)
        counted: Sequence[Sized] = self._batch.unmasked if counts_rejected else self._batch.trained
        for rollout, row in zip(rollouts, counted, strict=True):
            counts[rollout] += len(row)
        batches = dict.fromkeys(
            tuple(rollouts[row] for row in one.rows if row is not None) for one in self.step.forwards
        )
        return divisor(rollouts[sequence], list(batches), len(counts) // recipe.steps, counts, policy)

    def _losses(self, dtype: torch.dtype, nudge: float = 0.0) -> tuple[Model, _Losses]:
        model = self._batch.model(self.step.weights, dtype, self.family)
        return model, {
            (term, sequence): losses.sum() / self._divisor(term, sequence)
            for sequence in self._members
            for term, losses in self._of_sequence(model, sequence, nudge).items()
        }

    def _gradient(self, dtype: torch.dtype, nudge: float = 0.0) -> torch.Tensor:
        model, losses = self._losses(dtype, nudge)
        if not losses:
            return torch.zeros_like(self.step.gradients[0])
        return model.gradient(torch.stack(list(losses.values())).sum())

    @cached_property
    def exact(self) -> torch.Tensor:
        return self._gradient(torch.float64)

    @cached_property
    def _rounded(self) -> torch.Tensor:
        return self._gradient(torch.float32)

    def compare(self, gradient: torch.Tensor, against: torch.Tensor | None = None) -> tolerance.Comparison:
        return tolerance.compare(gradient, self.exact, self._rounded, against=against)

    def is_undecided(self) -> bool:
        """Whether a token lies within rounding of a clip's edge, where the gradient jumps and either side is right."""
        between = (self._gradient(torch.float64, _NUDGE) + self._gradient(torch.float64, -_NUDGE)) / 2
        return self.compare(between).share > 0.1

    def blame(self, gradient: torch.Tensor) -> tuple[str, list[Figure]]:
        model, losses = self._losses(torch.float64)
        shares = {
            sequence: model.gradient(loss) for (term, sequence), loss in losses.items() if term in (POLICY, _VALUE)
        }
        others = [
            blame.Term(name, model.gradient(torch.stack([losses[name, own] for own in self._members]).sum()), 1.0)
            for name in dict.fromkeys(term for term, _ in losses if term not in (POLICY, _VALUE))
        ]
        # On policy, k1 is itself a weighting of the sequences, so a term that explains all is named first.
        of_terms = blame.fit(gradient - sum(shares.values()), {}, {}, "sequence", others)
        if of_terms and of_terms.explains and of_terms.odd_terms:
            return of_terms.describe(), []
        fitted = blame.fit(gradient, shares, dict.fromkeys(shares, 1.0), "sequence", others)
        if not fitted:
            return "", []
        return fitted.describe("single tokens have another loss"), [fitted.weights]


class ExpectedOfActor(_ExpectedOfBatch):
    family = "causal"

    def _scored(self, model: Model, sequence: int, nudge: float) -> ScoredTokens:
        sample, places = self.seen.samples[sequence], [token.place for token in self._batch.trained[sequence]]
        distribution = causal.distribution(model, sample.prompt, sample.tokens, self._recipe.temperature)
        log_prob = causal.chosen(distribution, sample.tokens)[places] + nudge
        fixed = self._columns(sequence, log_prob)
        return ScoredTokens(
            distribution[places],
            log_prob,
            fixed["old_log_prob"],
            fixed["reference_log_prob"],
            fixed["advantage"],
            fixed["weight"],
        )

    def _of_sequence(self, model: Model, sequence: int, nudge: float) -> dict[str, torch.Tensor]:
        scored = self._scored(model, sequence, nudge)
        return {
            name: term(scored, self._recipe, self._batch.policy) for name, term in tokens.terms(self._recipe).items()
        }

    def is_undecided(self) -> bool:
        model = self._batch.model(self.step.weights, torch.float64)
        scored = (self._scored(model, sequence, 0.0) for sequence in self._members)
        gaps = ((own.reference_log_prob - own.log_prob).max().item() for own in scored)
        may_be_clamped = (
            self._recipe.kl_beta and self._recipe.kl_estimator == "k3" and max(gaps, default=0) > _WIDEST_KL_GAP
        )
        return bool(may_be_clamped) or super().is_undecided()


class ExpectedOfCritic(_ExpectedOfBatch):
    family = "critic"

    def _of_sequence(self, model: Model, sequence: int, nudge: float) -> dict[str, torch.Tensor]:
        sample, places = self.seen.samples[sequence], [token.place for token in self._batch.trained[sequence]]
        values = causal.logits(model, sample.prompt, sample.tokens)[places, 0] + nudge
        fixed = self._columns(sequence, values)
        squared = value.loss(values, fixed["old_value"], fixed["value_target"], self._recipe)
        return {_VALUE: squared / 2 if self._batch.policy.value_loss == "halved" else squared}


def _require(kind: type[_ExpectedOfBatch], batch: Batch, seen: Observation[Completion], summary: str) -> Remark:
    require_steps(seen)
    remarks = []
    for expected in (kind(batch, seen, number) for number in range(len(seen.steps))):
        try:
            remarks.append(expected.require(summary))
        except Violation as violation:
            violation.about = "step"
            if not expected.is_undecided():
                raise
    relevant(remarks)
    return closest(remarks)


def require_actor(batch: Batch, summary: str) -> Remark:
    return _require(ExpectedOfActor, batch, batch.update.actor, summary)


def require_critic(batch: Batch, summary: str) -> Remark:
    return _require(ExpectedOfCritic, batch, batch.update.critic, summary)
