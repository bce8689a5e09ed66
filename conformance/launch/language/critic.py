"""Judges the critic (the value model) of a job that uses GAE, as a part of `launch.gradient`.

A critic that learns the wrong targets biases every later advantage, and the actor's gradient does not show that. The
gradient that was recorded at the critic's values is therefore compared with that of the oracle's value loss.
"""

from __future__ import annotations

from itertools import groupby
from operator import attrgetter

from trainconform.contract import policies
from trainconform.contract.language_job import CriticPass, JobRun
from trainconform.contract.lazy import torch
from trainconform.fixtures.jobs.language.expected import TokenObjective, episode_of
from trainconform.fixtures.sweeps.trial import Violation
from trainconform.reference import estimators, token_weights
from trainconform.reference.objectives.tokens import value

_TOLERANCE = 2e-3


def _expected_gradient(entry: CriticPass, objective: TokenObjective, divisor: float) -> torch.Tensor:
    """Returns the gradient of the value loss by the critic's values for one sample."""
    episode = episode_of(entry.sample, objective, 0)
    values = entry.values.clone().requires_grad_()
    old_values = values.new_tensor(episode.values)
    targets = values.new_tensor(estimators.value_targets(episode, objective.recipe, objective.terms))
    loss = value.loss(values, old_values, targets, objective.recipe, objective.terms).sum() / divisor
    return torch.autograd.grad(loss, values)[0]


def require_the_critics_gradient(run: JobRun, objective: TokenObjective) -> None:
    if not run.critic_passes:
        raise Violation("the critic is never trained", kind="critic", expected="a value loss", got="no gradient")
    aggregation = policies.Tokens(aggregation=objective.recipe.aggregation, divisor=objective.recipe.divisor)
    for step, group in groupby(sorted(run.critic_passes, key=attrgetter("step")), key=attrgetter("step")):
        critic_passes = list(group)
        members = [token_weights.StepMember(entry.micro_batch, len(entry.values), ()) for entry in critic_passes]
        for entry, divisor in zip(critic_passes, token_weights.divisors(members, aggregation), strict=True):
            right = _expected_gradient(entry, objective, divisor)
            got = entry.gradient / run.ended.ranks
            if entry.has_strays or (got - right).norm() > _TOLERANCE * right.norm():
                sample = entry.sample
                raise Violation(
                    f"the critic's step {step} trains another loss than the options say",
                    kind="critic",
                    expected=f"{float(right[-1]):.4g} at the last value of {sample}, and none outside samples",
                    got="one at a place that has no sampled token" if entry.has_strays else f"{float(got[-1]):.4g}",
                    line=entry.loss_line,
                )
