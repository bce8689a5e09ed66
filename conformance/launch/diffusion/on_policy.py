"""Judges `launch.on-policy` for a diffusion job: the trainer runs each sample through the model as the sampler did.

With another time, text, guidance or set of weights, the trainer would optimise another policy than the one that earned
the rewards. Under GRPO, the importance ratios of a rollout's first step must therefore be 1. Other objectives have no
ratios, so each trained row's output is compared with the oracle's.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from trainconform.conformance.judging.expected import closest
from trainconform.conformance.judging.tolerance import DRIFTS
from trainconform.conformance.launch.diffusion import replay
from trainconform.conformance.launch.diffusion.first_forwards import FirstForwards, rows_by_pair
from trainconform.conformance.launch.diffusion.rounds import (
    finished_rollouts,
    locating_violations,
    skip_if_model_is_frozen,
)
from trainconform.conformance.launch.diffusion.row_outputs import require_row_outputs
from trainconform.conformance.launch.diffusion.rows import STRANGE_ROWS, has_strange_rows
from trainconform.conformance.launch.diffusion.stored_log_probs import require_stored_log_probs
from trainconform.contract.launches import LaunchSeen, Round, RunSeen, TextLength
from trainconform.contract.observation import pairs_of
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.sweeps.trial import NotCovered, NotReached, Remark, Violation, flag, part


def _require_fresh_weights(launch: LaunchSeen) -> None:
    """Requires that no step in bf16 or fp16 still runs on the weights from before the last optimizer step.

    Rounding in those dtypes would hide that from the other checks. In fp32 it is far beyond their tolerance.
    """
    run = launch.native
    if run.recipe.precision == "fp32":
        return
    steps = [(rollout, step) for rollout in run.rounds if not rollout.has_nan_reward for step in rollout.seen.steps]
    for (_, previous_step), (rollout, step) in pairwise(steps):
        with locating_violations(launch, run, rollout, stage="ranks"):
            replay.require_fresh_weights(run, rollout, step, earlier=previous_step.weights)


def _text_lengths(run: RunSeen, rollout: Round) -> Iterator[TextLength]:
    """Yields the text length of each pair in every step, since the one long prompt need not be in the first step."""
    family = diffusion(run.recipe.family)
    pairs = pairs_of(rollout.seen.samples)
    for step in rollout.seen.steps:
        for pair_number, row in rows_by_pair(step.forwards, negative=False).items():
            embeds, mask, _ = family.texts_in(row.forward.inputs)
            tokens_seen = embeds.shape[1] if mask is None else int(mask[row.place].bool().sum())
            sample, _ = pairs[pair_number]
            yield TextLength(tokens=sample.positive.length, tokens_seen=tokens_seen, line=row.forward.line)


def _require_whole_text(length: TextLength) -> None:
    if length.tokens_seen < length.tokens:
        violation = Violation(
            "the model is given less of a text than the sampler",
            kind="cut-text",
            expected=f"{length.tokens} tokens",
            got=length.tokens_seen,
            evidence=(length.tokens, length.tokens_seen),
            line=length.line,
        )
        flag(violation)


def _require_first_ratios(launch: LaunchSeen) -> Remark:
    """Judges GRPO: the first step's ratios are 1, no text is cut short, and the stored log-probs are right."""
    remarks = []
    unjudged_precisions = set()
    for run, rollout in finished_rollouts(launch):
        if not (rollout.seen.steps and rollout.seen.steps[0].members):
            continue
        first_forwards = FirstForwards(run, rollout)
        remarks.append(first_forwards.comparison.remark())
        with locating_violations(launch, run, rollout, stage="ranks"):
            if not first_forwards.comparison.holds:
                flag(first_forwards.violation(drift=DRIFTS[run.recipe.precision]))
            for length in _text_lengths(run, rollout):
                _require_whole_text(length)
            if rollout.drawn:
                has_seen_a_ratio = require_stored_log_probs(run, rollout)
                if not has_seen_a_ratio:
                    unjudged_precisions.add(run.recipe.precision)
    if launch.long_text:
        _require_whole_text(launch.long_text)
    if not remarks:
        raise NotReached
    why = "no ratio was seen of a forward that repeats the sampler's"
    unjudged = {f"the stored log-probs in {precision}": why for precision in sorted(unjudged_precisions)}
    return closest(remarks)._replace(unjudged=unjudged)


def _require_all_row_outputs(launch: LaunchSeen) -> Remark:
    """Judges any other objective than GRPO: in every step, each trained row's output is the oracle's."""
    remarks = []
    unjudged = {}
    for run, rollout in finished_rollouts(launch):
        if has_strange_rows(rollout.seen.steps):
            unjudged.update(STRANGE_ROWS)
        for step_number, step in enumerate(rollout.seen.steps):
            with locating_violations(launch, run, rollout, stage="ranks"), part(step_number):
                if comparison := require_row_outputs(run, rollout, step):
                    remarks.append(comparison.remark())
    if not remarks:
        raise NotCovered(unjudged) if unjudged else NotReached
    return closest(remarks)._replace(unjudged=unjudged)


def require_on_policy(launch: LaunchSeen) -> Remark:
    skip_if_model_is_frozen(launch, "the forwards that are trained")
    _require_fresh_weights(launch)
    return _require_first_ratios(launch) if launch.exact.recipe.is_grpo else _require_all_row_outputs(launch)
