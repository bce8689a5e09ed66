"""Judges `launch.on-policy` for a diffusion job: the trainer runs each sample as the sampler did."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from trainconform.conformance.judging.expected import closest
from trainconform.conformance.judging.tolerance import DRIFTS
from trainconform.conformance.launch.diffusion import replay
from trainconform.conformance.launch.diffusion.first_forwards import FirstForwards, rows_by_pair
from trainconform.conformance.launch.diffusion.rounds import rounds, skip_if_model_is_frozen, within
from trainconform.conformance.launch.diffusion.row_outputs import require_row_outputs
from trainconform.conformance.launch.diffusion.rows import STRANGE_ROWS, has_strange_rows
from trainconform.conformance.launch.diffusion.stored_log_probs import require_stored_log_probs
from trainconform.contract.launches import LaunchSeen, Round, RunSeen, TextLength
from trainconform.contract.observation import pairs_of
from trainconform.fixtures.checkpoints.families import diffusion
from trainconform.fixtures.sweeps.trial import NotCovered, NotReached, Remark, Violation, flag, part


def _require_fresh_weights(seen: LaunchSeen) -> None:
    """Looks for stale weights in a narrow dtype. In fp32 they are far beyond the tolerance of the other checks."""
    run = seen.native
    if run.recipe.precision == "fp32":
        return
    steps = [(rollout, step) for rollout in run.rounds if not rollout.has_nan_reward for step in rollout.seen.steps]
    for (_, earlier), (rollout, step) in pairwise(steps):
        with within(seen, run, rollout, "ranks"):
            replay.require_fresh_weights(run, rollout, step, earlier.weights)


def _text_lengths(run: RunSeen, rollout: Round) -> Iterator[TextLength]:
    """Yields the text length of each pair in every step, since the one long prompt need not be in the first step."""
    family = diffusion(run.recipe.family)
    pairs = pairs_of(rollout.seen.samples)
    for step in rollout.seen.steps:
        for number, (forward, place) in rows_by_pair(step.forwards, negative=False).items():
            embeds, mask, _ = family.texts_in(forward.inputs)
            tokens_seen = embeds.shape[1] if mask is None else int(mask[place].bool().sum())
            sample, _ = pairs[number]
            yield TextLength(sample.positive.length, tokens_seen, forward.line)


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


def _require_first_ratios(seen: LaunchSeen) -> Remark:
    remarks = []
    unjudged_precisions = set()
    for run, rollout in rounds(seen):
        if not (rollout.seen.steps and rollout.seen.steps[0].members):
            continue
        first = FirstForwards(run, rollout)
        remarks.append(first.comparison.remark())
        with within(seen, run, rollout, "ranks"):
            if not first.comparison.holds:
                flag(first.violation(DRIFTS[run.recipe.precision]))
            for length in _text_lengths(run, rollout):
                _require_whole_text(length)
            if rollout.drawn and not require_stored_log_probs(run, rollout):
                unjudged_precisions.add(run.recipe.precision)
    if seen.long_text:
        _require_whole_text(seen.long_text)
    if not remarks:
        raise NotReached
    why = "no ratio was seen of a forward that repeats the sampler's"
    unjudged = {f"the stored log-probs in {precision}": why for precision in sorted(unjudged_precisions)}
    return closest(remarks)._replace(unjudged=unjudged)


def _require_all_row_outputs(seen: LaunchSeen) -> Remark:
    remarks = []
    unjudged = {}
    for run, rollout in rounds(seen):
        if has_strange_rows(rollout.seen.steps):
            unjudged.update(STRANGE_ROWS)
        for number, step in enumerate(rollout.seen.steps):
            with within(seen, run, rollout, "ranks"), part(number):
                if comparison := require_row_outputs(run, rollout, step):
                    remarks.append(comparison.remark())
    if not remarks:
        raise NotCovered(unjudged) if unjudged else NotReached
    return closest(remarks)._replace(unjudged=unjudged)


def require_on_policy(seen: LaunchSeen) -> Remark:
    skip_if_model_is_frozen(seen, "the forwards that are trained")
    _require_fresh_weights(seen)
    return _require_first_ratios(seen) if seen.exact.recipe.is_grpo else _require_all_row_outputs(seen)
