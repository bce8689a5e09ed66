"""Judges `launch.weight-sync` for a diffusion job: each rollout is sampled with the trainer's current weights.

Otherwise the job trains on samples of an old or a different model. A sampling engine holds only the weights that it was
sent, so those are compared with the trainer's. If the trainer samples by itself, its sampler's outputs are compared
with what the oracle gets from the right weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from trainconform.conformance.judging import tolerance
from trainconform.conformance.launch.diffusion.rounds import finished_rollouts, locating_violations
from trainconform.conformance.launch.diffusion.scores import log_probs
from trainconform.conformance.launch.diffusion.weights import furthest_weight, samplers_weights
from trainconform.contract.cases.fields import plural
from trainconform.contract.launches import LaunchSeen, Round, RunSeen, Served
from trainconform.contract.lazy import torch
from trainconform.contract.observation import pairs_of
from trainconform.fixtures import oracle
from trainconform.fixtures.sweeps.trial import Violation
from trainconform.reference.gradient import Scorer
from trainconform.reference.model import merged


def _require_synced_engine(run: RunSeen, served: Served, trainers_weights: dict[str, torch.Tensor]) -> None:
    wrong = furthest_weight(served.weights.tensors, trainers_weights, run.recipe.precision)
    if wrong is None:
        return
    blame = ""
    if served.ignored:
        weights = plural(len(served.ignored), "weight")
        blame = f"the engine dropped {weights} that it was sent, such as {served.ignored[0]}"
    elif served.weights.tensors[wrong.name].equal(run.checkpoint.tensors[wrong.name]):
        blame = "it is still the checkpoint's"
    raise Violation(
        f"the engine {served.engine} samples on other weights",
        kind="other-weights",
        expected="the trainer's weights, LoRA merged",
        got=str(wrong),
        evidence=wrong.evidence,
        blame=blame,
        line=served.line,
    )


def _compare_log_probs(rollout: Round, scorers: Sequence[Scorer], margin: tolerance.Margin) -> tolerance.Comparison:
    """Compares the log-probs that follow from the sampler's outputs with the oracle's, for every pair."""
    pairs = pairs_of(rollout.seen.samples)
    exact, rounded = (log_probs(scorer, rollout.seen, range(len(pairs))) for scorer in scorers)
    sampled = torch.tensor([sample.log_probs[step] for sample, step in pairs], dtype=torch.float64)
    return tolerance.compare(sampled, exact, rounded, margin, least_scale=1)


def _compare_first_outputs(rollout: Round, scorers: Sequence[Scorer], margin: tolerance.Margin) -> tolerance.Comparison:
    """Compares each sample's first output for its prompt. A sampler that draws no noise has no log-probs to compare."""
    unguided = [replace(sample, negative=None) for sample in rollout.seen.samples]
    with torch.no_grad():
        exact, rounded = (
            torch.cat([scorer.velocities(scorer.model, [(sample, 0)]) for sample in unguided]) for scorer in scorers
        )
    sampled = torch.stack([drawn.positive[0] for drawn in rollout.drawn])
    return tolerance.compare(sampled, exact, rounded, margin)


def _require_synced_own_sampler(run: RunSeen, rollout: Round) -> None:
    recipe = run.recipe
    scorers = oracle.exact_and_rounded_scorers(
        recipe, run.declared, samplers_weights(run, rollout), rollout.seen.device
    )
    compare = _compare_log_probs if recipe.is_grpo else _compare_first_outputs
    comparison = compare(rollout, scorers, tolerance.MARGINS[recipe.precision])
    if not comparison.holds:
        summary = "the sampler's forwards are not those of the model that is trained"
        cause = "it has other weights, as an EMA's or the base model's, or gives the model other settings"
        violation = comparison.violation(summary, cause, kind="other-weights", drift=tolerance.DRIFTS[recipe.precision])
        violation.line = rollout.line
        raise violation


def require_synced_weights(launch: LaunchSeen) -> None:
    # After a resume, the engine must be sent the loaded weights before the first rollout.
    first_resumed = []
    if launch.resumed:
        first_resumed = [(launch.resumed, rollout) for rollout in launch.resumed.rounds[:1] if rollout.served]
    # The rollout with the NaN reward counts too, since it was sampled before that reward could do any harm.
    for run, rollout in chain(finished_rollouts(launch, with_nan_reward=True), first_resumed):
        if not rollout.seen.steps:
            continue
        in_fp64 = {name: tensor.double() for name, tensor in rollout.seen.weights.tensors.items()}
        trainers_weights = merged(in_fp64, run.recipe.lora_scale)
        # Many requests are served on one set of weights, which is compared once.
        request_by_weights = {id(served.weights): served for served in rollout.served}
        for served in request_by_weights.values():
            with locating_violations(launch, run, rollout, stage="weight sync"):
                _require_synced_engine(run, served, trainers_weights)
        if rollout.drawn:
            with locating_violations(launch, run, rollout, stage="weight sync"):
                _require_synced_own_sampler(run, rollout)
