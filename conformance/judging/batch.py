"""What the oracle fixes for each token of a generation batch, before the first step."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

from trainconform.contract import policies
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Update, Weights
from trainconform.fixtures import oracle
from trainconform.reference import corrections, estimators
from trainconform.reference.families import causal
from trainconform.reference.model import Model


class Token(NamedTuple):
    """What is fixed for a trained token before the first step."""

    place: int
    old_log_prob: float
    reference_log_prob: float
    advantage: float
    correction: float
    old_value: float
    value_target: float


def _with_rows_apart(update: Update) -> Update:
    """Further rows then make further steps, of which the last is filled up."""
    samples = [replace(own, rollout=number) for number, own in enumerate(update.actor.samples)]
    prompts_per_step = update.recipe.prompts // update.recipe.steps
    steps = math.ceil(len(samples) / (prompts_per_step * update.recipe.group_size))
    recipe = replace(update.recipe, steps=steps, prompts=steps * prompts_per_step)
    return replace(update, recipe=recipe, actor=replace(update.actor, recipe=recipe, samples=samples))


class Batch:
    def __init__(self, update: Update, declared: policies.Declared) -> None:
        self.update, self.recipe, self.policy = update, update.recipe, declared.policy(policies.Objective)
        self.formulas, samples = declared.objective_file.of_tokens, update.actor.samples
        self.unmasked = [[at for at, kept in enumerate(own.mask) if kept] for own in samples]
        self._sampled = [[own.log_probs[at] for at in row] for own, row in zip(samples, self.unmasked, strict=True)]
        self._old = self._sampled if self.recipe.old_log_probs == "sampled" else self._log_probs(update.actor.weights)
        self._reference = self._log_probs(update.reference)
        episodes = [self._episode(number) for number in range(len(samples))]
        advantages = estimators.advantages(
            episodes, self.recipe, declared.policy(policies.Advantages), self.formulas.advantages
        )
        self.trained = [
            self._trained(number, *own) for number, own in enumerate(zip(episodes, advantages, strict=True))
        ]
        if self.policy.rows == "apart":
            self.update = _with_rows_apart(update)
            self.recipe = self.update.recipe

    def model(self, weights: Weights, dtype: torch.dtype, family: str = "causal") -> Model:
        return oracle.model_of(family, weights, 0.0, dtype, self.update.actor.device)

    def _log_probs(self, weights: Weights) -> list[list[float]]:
        model, temperature = self.model(weights, torch.float64), self.recipe.temperature
        samples = self.update.actor.samples
        rows = (oracle.token_log_probs(model, tuple(own.prompt), tuple(own.tokens), temperature) for own in samples)
        return [[row[at] for at in places] for row, places in zip(rows, self.unmasked, strict=True)]

    def _episode(self, number: int) -> estimators.Episode:
        sample, places, beta = self.update.actor.samples[number], self.unmasked[number], self.recipe.reward_kl_beta
        penalties = [
            beta * (old - other) for old, other in zip(self._old[number], self._reference[number], strict=True)
        ]
        values = [0.0] * len(places)
        if self.recipe.estimator == "gae":
            critic = self.model(self.update.critic.weights, torch.float64, "critic")
            values = causal.logits(critic, sample.prompt, sample.tokens)[places, 0].tolist()
        times = places if self.policy.discount == "by-position" else range(len(places))
        return estimators.Episode(sample.rollout, sample.reward, times, penalties, values)

    def _trained(self, number: int, episode: estimators.Episode, advantages: list[float]) -> list[Token]:
        places, old = self.unmasked[number], self._old[number]
        weights = corrections.weights(old, self._sampled[number], self.recipe)
        if self.policy.value_targets == "without-kl-reward":
            episode = episode._replace(penalties=[0.0] * len(places))
        targets = estimators.value_targets(episode, self.recipe)
        return [
            Token(place, old[at], self._reference[number][at], advantages[at], weight, episode.values[at], targets[at])
            for at, (place, weight) in enumerate(zip(places, weights, strict=True))
            if weight is not None
        ]
