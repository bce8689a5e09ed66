"""Judges `launch.rewards` for a diffusion job: a group's best sample is pushed up, and its worst down.

The direction is read off the gradient at the model's outputs, so that no formula of the objective is needed.
"""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator

from trainconform.conformance.launch.diffusion.advantages import groups_of
from trainconform.conformance.launch.diffusion.rounds import rounds, skip_if_model_is_frozen, within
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
# A sample whose direction is nearer to 0 than this counts as pushed neither up nor down.
_LEAST_COSINE = 0.3
# These objectives push the model away from a bad sample.
_CONTRASTIVE = ("nft", "awm", "dpo", "GRPO-Guard")
_UP, _DOWN = 1, -1


def _negative_outputs(run: RunSeen, step: Step) -> dict[bytes, torch.Tensor]:
    """Returns the model's outputs for the negative side of guidance, by the digest of their latent."""
    family = diffusion(run.recipe.family)
    outputs = {}
    # That side may be run without a gradient. So may other weights, and therefore the trained forwards come last.
    for forward in (*step.other_forwards, *step.forwards):
        latents, texts = family.latents_in(forward.inputs), family.texts_in(forward.inputs)
        for latent, embeds, output in zip(latents, texts.embeds, forward.output, strict=True):
            if prompt_in(embeds) is None:
                outputs[digest([latent])] = output.double()
    return outputs


def _velocity_error(scorer: Scorer, row: TrainedRow, negative: torch.Tensor | None) -> torch.Tensor:
    """Returns the direction in which the velocity would have to move for the model to draw this sample less often."""
    velocity = scorer.guided(row.output, negative, row.forward.network)
    step = row.source.step
    if step is None:
        assert row.source.noise is not None
        return velocity - (row.source.noise - row.sample.latents[-1])
    mean, _, _ = scorer.transition(row.sample, step, velocity)
    shifted_mean, _, _ = scorer.transition(row.sample, step, velocity + 1)
    return (mean - row.sample.latents[step + 1]) * (shifted_mean - mean)


def _directions(run: RunSeen, rollout: Round) -> dict[int, float]:
    """Returns a cosine for each sample of the first step: near 1 if it is pushed up, and near -1 if down."""
    step = rollout.seen.steps[0]
    scorer = oracle.scorer(run.recipe, run.declared, step.weights, torch.float64, "cpu")
    negatives = _negative_outputs(run, step)
    cosines = defaultdict(list)
    for row in trained_rows(run, rollout, step.forwards):
        is_random = row.source.step is None or row.source.step in (row.sample.steps or ())
        if row.has_a_prompt and row.source.is_certain and is_random and row.gradient.any():
            error = _velocity_error(scorer, row, negatives.get(digest([row.latent]))).flatten()
            gradient = row.gradient.flatten()
            cosines[row.source.sample].append(float(error @ gradient / error.norm() / gradient.norm()))
    return {number: statistics.fmean(of_rows) for number, of_rows in cosines.items()}


def _extremes(run: RunSeen, rollout: Round) -> Iterator[tuple[int, int]]:
    """Yields each group's best sample with `_UP` and its worst with `_DOWN`, if on that side of the rollout's mean."""
    rewards = [sample.reward for sample in rollout.seen.samples]
    for group in groups_of(run, rollout.seen.samples):
        for side in (_UP, _DOWN):
            first, *rest = sorted(group, key=lambda number: -side * rewards[number])
            if rest and side * rewards[first] > max(side * statistics.fmean(rewards), side * rewards[rest[0]]):
                yield first, side


def _require_directions(run: RunSeen, rollout: Round) -> int:
    """Judges the job's first step, which no KL term and no clip has a part in. Returns how many samples were judged."""
    directions = {number: cosine for number, cosine in _directions(run, rollout).items() if abs(cosine) > _LEAST_COSINE}
    judged = [(number, side) for number, side in _extremes(run, rollout) if number in directions]
    pushes_away = run.recipe.algorithm in _CONTRASTIVE or any(cosine < 0 for cosine in directions.values())
    # An objective that imitates every sample by a weight pulls towards the worst too, so its directions show nothing.
    if not pushes_away and len({side for _, side in judged}) > 1:
        return 0
    if wrong := [(number, side) for number, side in judged if side * directions[number] < 0]:
        number, side = wrong[0]
        violation = Violation(
            "the best sample of a group is pushed down" if side == _UP else "the worst sample of a group is pushed up",
            kind="direction",
            expected="a step towards a group's best sample, and away from its worst",
            got=f"the opposite for sample {number}, whose reward is {rollout.seen.samples[number].reward:.3g}",
            evidence=sorted(wrong),
            blame="the loss has the wrong sign" if len(wrong) == len(judged) else "it has another sample's reward",
            line=rollout.updates[0].loss_line,
        )
        flag(violation)
    return len(judged)


def require_rewards(seen: LaunchSeen) -> Remark:
    skip_if_model_is_frozen(seen, _SUBJECT)
    judged = 0
    for run, rollout in rounds(seen):
        if rollout.number == 0 and rollout.seen.steps:
            with within(seen, run, rollout, "steps"):
                judged += _require_directions(run, rollout)
    if not judged:
        why = "no gradient of the first step points towards a group's best or worst sample, or away from it"
        raise NotCovered({_SUBJECT: why})
    return Remark(0, f"{plural(judged, 'sample')} that are best or worst in their group move the right way")
