"""Judges `launch.rewards` for a diffusion job: a group's best sample is made more likely, and its worst less.

This finds a loss with the wrong sign, or rewards that reach the wrong samples, without a formula of the objective. The
gradient at the model's output says which way a step moves the predicted velocity. A sample is pushed up if that is
towards the velocity that would produce the sample, and pushed down if it is away from it.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from trainconform.conformance.launch.diffusion.advantages import groups_of
from trainconform.conformance.launch.diffusion.rounds import (
    finished_rollouts,
    locating_violations,
    skip_if_model_is_frozen,
)
from trainconform.conformance.launch.diffusion.rows import TrainedRow, trained_rows
from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.lazy import torch
from trainconform.contract.observation import Step, digest
from trainconform.fixtures import oracle
from trainconform.fixtures.checkpoints.diffusion.labels import prompt_in
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.sweeps.trial import NotCovered, Remark, Violation, flag
from trainconform.reference.gradient import Scorer

_SUBJECT = "the direction of a sample's gradient"
# A sample whose cosine is nearer to 0 than this counts as pushed neither up nor down.
_LEAST_COSINE = 0.3
# These objectives push the model away from a bad sample.
_CONTRASTIVE = ("nft", "awm", "dpo", "GRPO-Guard")
_UP, _DOWN = 1, -1


class _Push(NamedTuple):
    """The way in which training should move one sample."""

    sample_number: int
    direction: int
    """`_UP` or `_DOWN`."""


def _negative_outputs(run: RunSeen, step: Step) -> dict[bytes, torch.Tensor]:
    """Returns the model's outputs for the negative side of guidance, by the digest of their latent."""
    family = diffusion(run.recipe.family)
    outputs = {}
    # The negative side may be run without a gradient, so `other_forwards` are searched too. But those may also have run
    # on other weights, such as the base model's, so the trained forwards come last and overwrite them.
    for forward in (*step.other_forwards, *step.forwards):
        latents, texts = family.latents_in(forward.inputs), family.texts_in(forward.inputs)
        for latent, embeds, output in zip(latents, texts.embeds, forward.output, strict=True):
            if prompt_in(embeds) is None:
                outputs[digest([latent])] = output.double()
    return outputs


def _velocity_error(scorer: Scorer, row: TrainedRow, negative: torch.Tensor | None) -> torch.Tensor:
    """Returns the direction in which the velocity would have to move for the model to draw this sample less often."""
    velocity = scorer.guided(row.output, negative, row.forward.network)
    denoising_step = row.source.step
    if denoising_step is None:
        # The row is a finished sample under fresh noise, whose flow-matching target is the noise minus the sample.
        assert row.source.noise is not None
        return velocity - (row.source.noise - row.sample.latents[-1])
    mean, _, _ = scorer.transition(row.sample, denoising_step, velocity)
    # The step's mean is linear in the velocity, so a shift by 1 gives its slope, with the sign.
    shifted_mean, _, _ = scorer.transition(row.sample, denoising_step, velocity + 1)
    return (mean - row.sample.latents[denoising_step + 1]) * (shifted_mean - mean)


def _cosines_by_sample(run: RunSeen, rollout: Round) -> dict[int, float]:
    """Returns a cosine for each sample of the first step: near 1 if it is pushed up, and near -1 if down."""
    step = rollout.seen.steps[0]
    scorer = oracle.scorer(run.recipe, run.declared, step.weights, torch.float64, "cpu")
    negatives = _negative_outputs(run, step)
    cosines = defaultdict(list)
    for row in trained_rows(run, rollout, step.forwards):
        # A denoising step that drew no noise lands on its own mean, so it has no direction.
        has_noise = row.source.step is None or row.source.step in (row.sample.steps or ())
        if row.has_a_prompt and row.source.is_certain and has_noise and row.gradient.any():
            error = _velocity_error(scorer, row, negatives.get(digest([row.latent]))).flatten()
            gradient = row.gradient.flatten()
            cosines[row.source.sample].append(float(error @ gradient / error.norm() / gradient.norm()))
    return {number: statistics.fmean(row_cosines) for number, row_cosines in cosines.items()}


def _expected_pushes(run: RunSeen, rollout: Round) -> Iterator[_Push]:
    """Yields each group's best sample with `_UP`, and its worst with `_DOWN`.

    A sample is left out if it ties with the runner-up, or lies on the other side of the rollout's mean reward. The rest
    have an advantage of the same sign whether the baseline is the group's mean or the rollout's.
    """
    rewards = [sample.reward for sample in rollout.seen.samples]
    for group in groups_of(run, rollout.seen.samples):
        for direction in (_UP, _DOWN):
            # With the rewards negated for `_DOWN`, the worst sample is found in the same way as the best.
            extreme, *rest = sorted(group, key=lambda number: -direction * rewards[number])
            if not rest:
                continue
            to_beat = max(direction * statistics.fmean(rewards), direction * rewards[rest[0]])
            if direction * rewards[extreme] > to_beat:
                yield _Push(extreme, direction)


def _require_directions(run: RunSeen, rollout: Round) -> int:
    """Requires that the first step moves the best and the worst samples the right way. Returns how many were judged.

    Only the job's very first step is judged, since no KL term and no clip has a part in its gradient.
    """
    cosines = {
        number: cosine for number, cosine in _cosines_by_sample(run, rollout).items() if abs(cosine) > _LEAST_COSINE
    }
    judged = [push for push in _expected_pushes(run, rollout) if push.sample_number in cosines]
    pushes_away = run.recipe.algorithm in _CONTRASTIVE or any(cosine < 0 for cosine in cosines.values())
    # Reward-weighted imitation pulls towards every sample, and only less so towards the worst. That is no fault, so the
    # directions of such an objective show nothing.
    if not pushes_away and len({push.direction for push in judged}) > 1:
        return 0
    if wrong := [push for push in judged if push.direction * cosines[push.sample_number] < 0]:
        number, direction = wrong[0]
        violation = Violation(
            "the best sample of a group is pushed down"
            if direction == _UP
            else "the worst sample of a group is pushed up",
            kind="direction",
            expected="a step towards a group's best sample, and away from its worst",
            got=f"the opposite for sample {number}, whose reward is {rollout.seen.samples[number].reward:.3g}",
            evidence=sorted(map(tuple, wrong)),
            blame="the loss has the wrong sign" if len(wrong) == len(judged) else "it has another sample's reward",
            line=rollout.updates[0].loss_line,
        )
        flag(violation)
    return len(judged)


def require_rewards(launch: LaunchSeen) -> Remark:
    skip_if_model_is_frozen(launch, _SUBJECT)
    judged_count = 0
    for run, rollout in finished_rollouts(launch):
        if rollout.number == 0 and rollout.seen.steps:
            with locating_violations(launch, run, rollout, stage="steps"):
                judged_count += _require_directions(run, rollout)
    if not judged_count:
        why = "no gradient of the first step points towards a group's best or worst sample, or away from it"
        raise NotCovered({_SUBJECT: why})
    return Remark(0, f"{plural(judged_count, 'sample')} that are best or worst in their group move the right way")
