"""Works out what is fixed for each token of a language model's generation batch before the first optimizer step.

A generation batch is all the completions that were sampled together, and may feed several steps. The fixed values are
each token's old and reference log-prob, advantage, importance weight and value target. The oracle derives them from the
rewards and the weights and takes none from the trainer, so that the `objective` laws see a mistake in any of them.
"""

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


class TrainedToken(NamedTuple):
    position: int
    """Its index in the completion."""
    old_log_prob: float
    reference_log_prob: float
    advantage: float
    correction: float
    """Its importance weight, which corrects for the sampler."""
    old_value: float
    value_target: float


def _with_rows_apart(update: Update) -> Update:
    """Counts each row of a rollout as a sequence of its own. The extra rows make extra steps, rounded up."""
    samples = [replace(sample, rollout=number) for number, sample in enumerate(update.actor.samples)]
    prompts_per_step = update.recipe.prompts // update.recipe.steps
    steps = math.ceil(len(samples) / (prompts_per_step * update.recipe.group_size))
    recipe = replace(update.recipe, steps=steps, prompts=steps * prompts_per_step)
    return replace(update, recipe=recipe, actor=replace(update.actor, recipe=recipe, samples=samples))


class GenerationBatch:
    def __init__(self, update: Update, declared: policies.Declared) -> None:
        self.update = update
        self.recipe = update.recipe
        self.policy = declared.policy(policies.Objective)
        self.formulas = declared.objective_file.of_tokens
        samples = update.actor.samples
        self.unmasked = [[position for position, kept in enumerate(sample.mask) if kept] for sample in samples]
        """For each sequence, the positions of the tokens that are not masked."""
        self._sampled = [
            [sample.log_probs[position] for position in positions]
            for sample, positions in zip(samples, self.unmasked, strict=True)
        ]
        self._old = self._sampled if self.recipe.old_log_probs == "sampled" else self._log_probs(update.actor.weights)
        self._reference = self._log_probs(update.reference)
        episodes = [self._episode(number) for number in range(len(samples))]
        advantages = estimators.token_advantages(
            episodes, self.recipe, declared.policy(policies.Advantages), self.formulas.advantages
        )
        self.trained = [self._trained(number, episodes[number], advantages[number]) for number in range(len(samples))]
        """For each sequence, the tokens that are neither masked nor rejected for their importance weight."""
        if self.policy.rows == "apart":
            self.update = _with_rows_apart(update)
            self.recipe = self.update.recipe

    def model(self, weights: Weights, dtype: torch.dtype, family: str = "causal") -> Model:
        return oracle.model_of(family, weights, 0.0, dtype, self.update.actor.device)

    def _log_probs(self, weights: Weights) -> list[list[float]]:
        """Returns the log-probs of each sequence's unmasked tokens, on these weights."""
        model = self.model(weights, torch.float64)
        rows = []
        for sample, positions in zip(self.update.actor.samples, self.unmasked, strict=True):
            row = oracle.token_log_probs(model, tuple(sample.prompt), tuple(sample.tokens), self.recipe.temperature)
            rows.append([row[position] for position in positions])
        return rows

    def _episode(self, number: int) -> estimators.Episode:
        sample = self.update.actor.samples[number]
        positions = self.unmasked[number]
        penalties = [
            self.recipe.reward_kl_beta * (old - reference)
            for old, reference in zip(self._old[number], self._reference[number], strict=True)
        ]
        values = [0.0] * len(positions)
        if self.recipe.estimator == "gae":
            critic = self.model(self.update.critic.weights, torch.float64, "critic")
            values = causal.logits(critic, sample.prompt, sample.tokens)[positions, 0].tolist()
        times = estimators.discount_times(positions, self.policy)
        return estimators.Episode(sample.rollout, sample.reward, times, penalties, values)

    def _trained(self, number: int, episode: estimators.Episode, advantages: list[float]) -> list[TrainedToken]:
        old, reference = self._old[number], self._reference[number]
        weights = corrections.weights(old, self._sampled[number], self.recipe)
        targets = estimators.value_targets(episode, self.recipe, self.policy)
        return [
            TrainedToken(
                position, old[index], reference[index], advantages[index], weight, episode.values[index], targets[index]
            )
            for index, (position, weight) in enumerate(zip(self.unmasked[number], weights, strict=True))
            if weight is not None
        ]
