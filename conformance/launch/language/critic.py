"""Holds the gradient at a value model's outputs against that of the oracle's value loss."""

from __future__ import annotations

from itertools import groupby

from trainconform.contract import policies
from trainconform.contract.language_job import JobRun
from trainconform.contract.lazy import torch
from trainconform.fixtures.jobs.language.expected import TokenObjective, episode_of
from trainconform.fixtures.sweeps.trial import Violation
from trainconform.reference import estimators, token_weights
from trainconform.reference.objectives.tokens import value

_TOLERANCE = 2e-3


def require_the_critics_gradient(run: JobRun, objective: TokenObjective) -> None:
    recipe, terms = objective.recipe, objective.terms
    if not run.appraisals:
        raise Violation("the critic is never trained", kind="critic", expected="a value loss", got="no gradient")
    aggregation = policies.Tokens(aggregation=recipe.aggregation, divisor=recipe.divisor)
    for step, group in groupby(sorted(run.appraisals, key=lambda one: one.step), key=lambda one: one.step):
        appraisals = list(group)
        members = [token_weights.Member(one.micro_batch, len(one.values), ()) for one in appraisals]
        for one, divisor in zip(appraisals, token_weights.divisors(members, aggregation), strict=True):
            episode = episode_of(one.sample, objective, 0)
            if terms.value_targets == "without-kl-reward":
                episode = episode._replace(penalties=[0.0] * len(episode.penalties))
            targets = one.values.new_tensor(estimators.value_targets(episode, recipe))
            free = one.values.clone().requires_grad_()
            loss = value.loss(free, one.values.new_tensor(episode.values), targets, recipe).sum() / divisor
            (right,) = torch.autograd.grad(loss / 2 if terms.value_loss == "halved" else loss, free)
            got = one.gradient / run.ended.ranks
            if one.has_strays or (got - right).norm() > _TOLERANCE * right.norm():
                raise Violation(
                    f"the critic's step {step} trains another loss than the options say",
                    kind="critic",
                    expected=f"{float(right[-1]):.4g} at the last value of {one.sample}, and none outside samples",
                    got="one at a place that has no sampled token" if one.has_strays else f"{float(got[-1]):.4g}",
                    line=one.loss_line,
                )
