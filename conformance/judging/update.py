"""The gradients of a language model's actor and critic, from the rewards up."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence, Sized
from functools import cached_property

from trainconform.conformance.judging import blame, edges, tolerance
from trainconform.conformance.judging.batch import Batch, Token
from trainconform.conformance.judging.expected import Expected, closest
from trainconform.conformance.judging.sequences import require_steps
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
from trainconform.reference.token_weights import aggregation_of
from trainconform.reference.tokens import divisor
from trainconform.reports.figures import Figure

# Trainers may clamp k3 at 10, before or after they multiply it by the ratio. This is a rounding below that.
_K3_CLAMP = 9.999
# Above this, the oracle's own fp32 run may have fallen on the other side of an edge, which is no measure of rounding.
_USUAL_NOISE = 1e-5

# No term that a user declares can have this name.
_VALUE = ""
_IN_BLAME = {ENTROPY: "the entropy bonus"}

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
    def _scores(self, model: Model, sequence: int) -> tuple[torch.Tensor, edges.Losses]:
        """What the model gives each trained token, and the function from such scores to each term's token losses."""

    def _other_slopes(self, model: Model, sequence: int) -> dict[str, list[torch.Tensor]]:
        """By term: slopes that its tokens' losses may lawfully have instead, and NaN where they may not."""
        return {}

    def _columns(self, sequence: int, like: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(zip(Token._fields, like.new_tensor(self._batch.trained[sequence]).T, strict=True))

    def _divisor(self, term: str, sequence: int) -> float:
        recipe, own = self._recipe, self._batch.policy
        policy = aggregation_of(term, recipe, own)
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

    def _losses(self, dtype: torch.dtype) -> tuple[Model, _Losses]:
        model = self._batch.model(self.step.weights, dtype, self.family)
        return model, {
            (term, sequence): losses.sum() / self._divisor(term, sequence)
            for sequence in self._members
            for scores, losses_of in [self._scores(model, sequence)]
            for term, losses in losses_of(scores).items()
        }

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
        if (plain.holds and plain.noise <= _USUAL_NOISE) or not self._undecided:
            return plain
        # Every gradient is moved to the oracle's side of the edges, and what is then left of its error is judged.
        got, rounded = self._decided(gradient), self._decided(self._rounded)
        other = None if against is None else self._decided(against)
        return tolerance.compare(got, self.exact, rounded, against=other, least_scale=self._least_scale)

    @cached_property
    def _undecided(self) -> list[edges.Undecided]:
        model, undecided = self._batch.model(self.step.weights, torch.float64, self.family), []
        for sequence in self._members:
            scores, losses_of = self._scores(model, sequence)
            lowest, highest = torch.zeros(2, len(scores), dtype=scores.dtype, device=scores.device)
            for term, (low, high) in edges.leeway(scores, losses_of, self._other_slopes(model, sequence)).items():
                share = 1 / self._divisor(term, sequence)
                lowest, highest = lowest + share * low, highest + share * high
            undecided += [
                edges.Undecided(model.gradient(scores[token]), lowest[token].item(), highest[token].item())
                for token in (lowest < highest).nonzero().flatten().tolist()
            ]
        return undecided

    @property
    def _least_scale(self) -> float:
        """Where only undecided tokens have a gradient, the oracle's may be zero and give no scale."""
        return max(float(token.direction.norm()) * (token.highest - token.lowest) for token in self._undecided) / 4

    def _decided(self, gradient: torch.Tensor) -> torch.Tensor:
        """Without the part of its error that the undecided tokens may lawfully make."""
        if gradient.shape != self.exact.shape or not gradient.isfinite().all():
            return gradient
        return gradient - edges.explained(gradient - self.exact, self._undecided)

    def blame(self, gradient: torch.Tensor) -> tuple[str, list[Figure]]:
        gradient = self._decided(gradient)
        model, losses = self._losses(torch.float64)
        shares = {
            sequence: model.gradient(loss) for (term, sequence), loss in losses.items() if term in (POLICY, _VALUE)
        }
        others = [
            blame.Term(
                _IN_BLAME.get(name, name),
                model.gradient(torch.stack([losses[name, own] for own in self._members]).sum()),
                1.0,
            )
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

    def _scored(self, model: Model, sequence: int) -> ScoredTokens:
        sample, places = self.seen.samples[sequence], [token.place for token in self._batch.trained[sequence]]
        distribution = causal.distribution(model, sample.prompt, sample.tokens, self._recipe.temperature)
        log_prob = causal.chosen(distribution, sample.tokens)[places]
        fixed = self._columns(sequence, log_prob)
        return ScoredTokens(
            log_prob,
            fixed["old_log_prob"],
            fixed["reference_log_prob"],
            fixed["advantage"],
            fixed["correction"],
            self._recipe,
            self._batch.policy,
            distribution[places],
        )

    def _scores(self, model: Model, sequence: int) -> tuple[torch.Tensor, edges.Losses]:
        scored = self._scored(model, sequence)

        def losses_of(log_prob: torch.Tensor) -> dict[str, torch.Tensor]:
            return tokens.losses(scored._replace(log_prob=log_prob), self._batch.formulas)

        return scored.log_prob, losses_of

    def _other_slopes(self, model: Model, sequence: int) -> dict[str, list[torch.Tensor]]:
        """A k3 that is clamped has no slope, but for that of the ratio by which it may then be multiplied."""
        recipe, formulas = self._recipe, self._batch.formulas
        if not (recipe.kl_beta and recipe.kl_estimator == "k3") or KL in formulas.terms:
            return {}
        with torch.no_grad():
            scored = self._scored(model, sequence)
        gap, ratio = scored.reference_log_prob - scored.log_prob, scored.ratio
        k3 = gap.expm1() - gap
        if not recipe.kl_by_ratio:
            return {KL: [torch.where(k3 > _K3_CLAMP, 0.0, math.nan)]}
        clamped_last = torch.where(k3 * ratio > _K3_CLAMP, 0.0, math.nan)
        of_the_ratio = combining.weighted(10 * recipe.kl_beta * ratio, KL, scored, formulas)
        return {KL: [clamped_last, torch.where(k3 > _K3_CLAMP, of_the_ratio, math.nan)]}


class ExpectedOfCritic(_ExpectedOfBatch):
    family, kind = "critic", "critic-gradient"

    def _scores(self, model: Model, sequence: int) -> tuple[torch.Tensor, edges.Losses]:
        sample, places = self.seen.samples[sequence], [token.place for token in self._batch.trained[sequence]]
        scores = causal.logits(model, sample.prompt, sample.tokens)[places, 0]
        fixed = self._columns(sequence, scores)

        def losses_of(values: torch.Tensor) -> dict[str, torch.Tensor]:
            squared = value.loss(values, fixed["old_value"], fixed["value_target"], self._recipe)
            return {_VALUE: squared / 2 if self._batch.policy.value_loss == "halved" else squared}

        return scores, losses_of


def _require(kind: type[_ExpectedOfBatch], batch: Batch, seen: Observation[Completion], summary: str) -> Remark:
    require_steps(seen)
    remarks = []
    for number in range(len(seen.steps)):
        with part(amend=lambda violation: setattr(violation, "about", "step")):
            remarks.append(kind(batch, seen, number).require(summary))
    return closest(remarks)


def require_actor(batch: Batch, summary: str) -> Remark:
    return _require(ExpectedOfActor, batch, batch.update.actor, summary)


def require_critic(batch: Batch, summary: str) -> Remark:
    return _require(ExpectedOfCritic, batch, batch.update.critic, summary)
