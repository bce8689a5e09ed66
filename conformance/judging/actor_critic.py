"""Gives the expected gradients of a language model's actor and critic, from the rewards up.

The `objective` laws compare a trainer's gradients with these. `batch.py` supplies what is fixed before the first step,
such as the advantages, and this file differentiates each step's losses on the weights that the trainer had then.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence, Sized
from functools import cached_property

from trainconform.conformance.judging import blame, token_edges, tolerance
from trainconform.conformance.judging.batch import GenerationBatch, TrainedToken
from trainconform.conformance.judging.expected import Expected, closest
from trainconform.conformance.judging.sequences import require_steps, step_divisors
from trainconform.contract.data import Completion
from trainconform.contract.formulas import ENTROPY, KL, POLICY
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Observation
from trainconform.fixtures.sweeps.trial import Remark, part
from trainconform.objective import ScoredTokens
from trainconform.reference.families import causal
from trainconform.reference.model import Model
from trainconform.reference.objectives import combining, tokens
from trainconform.reference.objectives.tokens import value
from trainconform.reference.token_weights import LossesByTerm, aggregation_of
from trainconform.reports.figures import Figure

# Trainers may clamp k3 at 10, before or after they multiply it by the ratio. The margin allows for rounding.
_K3_CLAMP = 9.999
# Noise above this may mean that the oracle's own fp32 run has crossed an edge, which would inflate the tolerance.
_USUAL_NOISE = 1e-5

# The name of the critic's loss term. No term that a user declares can have this name.
_VALUE = ""
_NAME_IN_BLAME = {ENTROPY: "the entropy bonus"}

_StepLosses = dict[tuple[str, int], "torch.Tensor"]
"""The summed and divided losses of a step, by term and sequence."""


class _ExpectedOfBatch(Expected):
    """What the expected gradients of actor and critic have in common.

    A trainer is free to choose which sequences share a step and a micro-batch, so that is taken from the recording.
    """

    family: str
    """The tiny model that is trained."""

    def __init__(self, batch: GenerationBatch, seen: Observation[Completion], number: int) -> None:
        super().__init__(seen, number)
        self._batch = batch
        self._recipe = batch.recipe
        self._members = [member for member in sorted(self.step.members) if batch.trained[member]]
        self._divisors_by_term: dict[str, dict[int, float]] = {}

    @abstractmethod
    def _scores(self, model: Model, sequence: int) -> tuple[torch.Tensor, LossesByTerm]:
        """Returns what the model gives each trained token, and the function from such scores to the token losses."""

    def _other_slopes(self, model: Model, sequence: int) -> dict[str, list[torch.Tensor]]:
        """Returns, for each term, other slopes that its tokens' losses may lawfully have, with NaN where none may."""
        return {}

    def _positions(self, sequence: int) -> list[int]:
        return [token.position for token in self._batch.trained[sequence]]

    def _fixed_values(self, sequence: int, like: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns each field of the sequence's trained tokens as a tensor, with the dtype and device of `like`."""
        return dict(zip(TrainedToken._fields, like.new_tensor(self._batch.trained[sequence]).T, strict=True))

    def _divisors(self, term: str) -> dict[int, float]:
        """Returns what this term's summed losses are divided by, for each sequence of the step."""
        recipe = self._recipe
        aggregation = aggregation_of(term, recipe, self._batch.policy)
        counts_rejected = self._batch.policy.rejected == "counted" and aggregation.aggregation == "token-mean"
        counted: Sequence[Sized] = self._batch.unmasked if counts_rejected else self._batch.trained
        # The rows of one rollout are one sequence to the divisor.
        rollouts = [sample.rollout for sample in self.seen.samples]
        token_counts = [0] * (recipe.prompts * recipe.group_size)
        for rollout, row in zip(rollouts, counted, strict=True):
            token_counts[rollout] += len(row)
        return step_divisors(self.step, recipe.steps, rollouts, token_counts, aggregation, self._members)

    def _divisor(self, term: str, sequence: int) -> float:
        if term not in self._divisors_by_term:
            self._divisors_by_term[term] = self._divisors(term)
        return self._divisors_by_term[term][sequence]

    def _losses(self, dtype: torch.dtype) -> tuple[Model, _StepLosses]:
        model = self._batch.model(self.step.weights, dtype, self.family)
        step_losses = {}
        for sequence in self._members:
            scores, losses_of = self._scores(model, sequence)
            for term, losses in losses_of(scores).items():
                step_losses[term, sequence] = losses.sum() / self._divisor(term, sequence)
        return model, step_losses

    def _gradient(self, dtype: torch.dtype) -> torch.Tensor:
        model, losses = self._losses(dtype)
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
        plain = tolerance.compare(gradient, self.exact, self._rounded, against=against)
        if (plain.holds and plain.noise <= _USUAL_NOISE) or not self._edge_tokens:
            return plain
        # Every gradient is moved to the oracle's side of the edges, and what is then left of its error is judged.
        got = self._without_edge_error(gradient)
        rounded = self._without_edge_error(self._rounded)
        if against is not None:
            against = self._without_edge_error(against)
        return tolerance.compare(got, self.exact, rounded, against=against, least_scale=self._least_scale)

    @cached_property
    def _edge_tokens(self) -> list[token_edges.EdgeToken]:
        model = self._batch.model(self.step.weights, torch.float64, self.family)
        edge_tokens = []
        for sequence in self._members:
            scores, losses_of = self._scores(model, sequence)
            lowest, highest = torch.zeros(2, len(scores), dtype=scores.dtype, device=scores.device)
            for term, (low, high) in token_edges.leeway(scores, losses_of, self._other_slopes(model, sequence)).items():
                share = 1 / self._divisor(term, sequence)
                lowest, highest = lowest + share * low, highest + share * high
            edge_tokens += [
                token_edges.EdgeToken(model.gradient(scores[token]), lowest[token].item(), highest[token].item())
                for token in (lowest < highest).nonzero().flatten().tolist()
            ]
        return edge_tokens

    @property
    def _least_scale(self) -> float:
        """A floor for the scale of errors. Where only edge tokens have a gradient, the oracle's may be zero."""
        return max(float(token.direction.norm()) * (token.highest - token.lowest) for token in self._edge_tokens) / 4

    def _without_edge_error(self, gradient: torch.Tensor) -> torch.Tensor:
        """Returns the gradient less the part of its error that the edge tokens may lawfully make."""
        if gradient.shape != self.exact.shape or not gradient.isfinite().all():
            return gradient
        return gradient - token_edges.explained_error(gradient - self.exact, self._edge_tokens)

    def blame(self, gradient: torch.Tensor) -> tuple[str, list[Figure]]:
        gradient = self._without_edge_error(gradient)
        model, losses = self._losses(torch.float64)
        shares = {
            sequence: model.gradient(loss) for (term, sequence), loss in losses.items() if term in (POLICY, _VALUE)
        }
        other_terms = [
            blame.Term(
                _NAME_IN_BLAME.get(name, name),
                model.gradient(torch.stack([losses[name, member] for member in self._members]).sum()),
                1.0,
            )
            for name in dict.fromkeys(term for term, _ in losses if term not in (POLICY, _VALUE))
        ]
        # On policy, the KL estimator k1 has a gradient that looks like wrong weights on the sequences. The loss terms
        # are therefore fitted alone first, and are blamed if they explain the whole error.
        fit_of_terms = blame.fit(gradient - sum(shares.values()), {}, {}, "sequence", other_terms)
        if fit_of_terms and fit_of_terms.explains and fit_of_terms.odd_terms:
            return fit_of_terms.describe(), []
        fitted = blame.fit(gradient, shares, dict.fromkeys(shares, 1.0), "sequence", other_terms)
        if not fitted:
            return "", []
        return fitted.describe("single tokens have another loss"), [fitted.weights]


class ExpectedOfActor(_ExpectedOfBatch):
    family = "causal"

    def _scored(self, model: Model, sequence: int) -> ScoredTokens:
        sample = self.seen.samples[sequence]
        positions = self._positions(sequence)
        distribution = causal.distribution(model, sample.prompt, sample.tokens, self._recipe.temperature)
        log_prob = causal.chosen(distribution, sample.tokens)[positions]
        fixed = self._fixed_values(sequence, log_prob)
        return ScoredTokens(
            log_prob,
            fixed["old_log_prob"],
            fixed["reference_log_prob"],
            fixed["advantage"],
            fixed["correction"],
            self._recipe,
            self._batch.policy,
            distribution[positions],
        )

    def _scores(self, model: Model, sequence: int) -> tuple[torch.Tensor, LossesByTerm]:
        scored = self._scored(model, sequence)

        def losses_of(log_prob: torch.Tensor) -> dict[str, torch.Tensor]:
            return tokens.losses(scored._replace(log_prob=log_prob), self._batch.formulas)

        return scored.log_prob, losses_of

    def _other_slopes(self, model: Model, sequence: int) -> dict[str, list[torch.Tensor]]:
        """Allows for a trainer that clamps k3. The clamped k3 has no slope, but a ratio that multiplies it has."""
        recipe = self._recipe
        formulas = self._batch.formulas
        if not (recipe.kl_beta and recipe.kl_estimator == "k3") or KL in formulas.terms:
            return {}
        with torch.no_grad():
            scored = self._scored(model, sequence)
        gap = scored.reference_log_prob - scored.log_prob
        ratio = scored.ratio
        k3 = gap.expm1() - gap
        if not recipe.kl_by_ratio:
            return {KL: [torch.where(k3 > _K3_CLAMP, 0.0, math.nan)]}
        clamped_last = torch.where(k3 * ratio > _K3_CLAMP, 0.0, math.nan)
        ratio_slope = combining.weighted(10 * recipe.kl_beta * ratio, KL, scored, formulas)
        clamped_first = torch.where(k3 > _K3_CLAMP, ratio_slope, math.nan)
        return {KL: [clamped_last, clamped_first]}


class ExpectedOfCritic(_ExpectedOfBatch):
    family = "critic"
    kind = "critic-gradient"

    def _scores(self, model: Model, sequence: int) -> tuple[torch.Tensor, LossesByTerm]:
        sample = self.seen.samples[sequence]
        scores = causal.logits(model, sample.prompt, sample.tokens)[self._positions(sequence), 0]
        fixed = self._fixed_values(sequence, scores)

        def losses_of(values: torch.Tensor) -> dict[str, torch.Tensor]:
            old, target = fixed["old_value"], fixed["value_target"]
            return {_VALUE: value.loss(values, old, target, self._recipe, self._batch.policy)}

        return scores, losses_of


def _require(
    expected_type: type[_ExpectedOfBatch], batch: GenerationBatch, seen: Observation[Completion], summary: str
) -> Remark:
    """Judges every step. `about` makes a failure point at the trainer's function that has "step" in its name."""
    require_steps(seen)
    remarks = []
    for number in range(len(seen.steps)):
        with part(amend=lambda violation: setattr(violation, "about", "step")):
            remarks.append(expected_type(batch, seen, number).require(summary))
    return closest(remarks)


def require_actor(batch: GenerationBatch, summary: str) -> Remark:
    return _require(ExpectedOfActor, batch, batch.update.actor, summary)


def require_critic(batch: GenerationBatch, summary: str) -> Remark:
    return _require(ExpectedOfCritic, batch, batch.update.critic, summary)
