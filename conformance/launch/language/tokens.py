"""Judges `launch.same-tokens`: the gradient falls on the tokens that were sampled, on all of them, and on no others.

A loss mask that is off by one, or made from the pad id, trains on the prompt or never on the end token, and the loss
still looks normal. The law therefore looks at where the recorded gradient is, and not at any mask. It excuses tokens
whose weight may rightly be 0, as when their sample has no advantage.
"""

from __future__ import annotations

import statistics

from trainconform.conformance.launch.language.runs import (
    OWN_OBJECTIVE,
    declared_weights,
    finished,
    has_own_objective,
    quoted,
    within,
)
from trainconform.contract.language_job import JobRun, JobSeen, Sample, Step, Stray, Trained
from trainconform.contract.lazy import torch
from trainconform.contract.policies import Launch
from trainconform.fixtures.jobs.language.expected import importance_range, masks_truncated
from trainconform.fixtures.jobs.language.painting import painted
from trainconform.fixtures.sweeps.trial import Remark, Violation

# The share of a sample's gradient that its own tokens may leave unexplained. Shifted labels leave nearly all of it.
_MOST_UNEXPLAINED = 0.6
# A weight below this share of the largest counts as none, since a term that is zero, like KL at first, leaves rounding.
_NO_WEIGHT = 1e-4
# A token whose importance weight is below this may rightly seem to get no gradient.
_LEAST_IMPORTANCE = 0.01
# In bf16, honest rounding moves a ratio across a narrower clip than this.
_WIDE_CLIP = 0.1


def _stray_violation(run: JobRun, stray: Stray) -> Violation:
    """Says what a gradient falls on, where that is no sampled token."""
    ids = stray.forward.inputs["input_ids"][stray.row].tolist()
    got = f"a gradient on {quoted(run, [ids[column + 1] for column in stray.columns if column + 1 < len(ids)])}"

    def violation(kind: str, target: str) -> Violation:
        expected = "a gradient on sampled tokens only"
        return Violation(f"the gradient falls on {target}", kind=kind, expected=expected, got=got, line=stray.loss_line)

    row = stray.nearest
    if row is None:
        return violation("no-sample", "a row that holds no completion as it was sampled")
    got += f" in {row.sample}"
    position = stray.columns[0] + 1 - row.start
    if position < 0:
        return violation("prompt", "the prompt")
    if row.changed_at is not None and position >= row.changed_at:
        sampled = row.sample.tokens[row.changed_at :]
        given = ids[row.start + row.changed_at :][: len(row.sample.tokens)]
        return Violation(
            "other tokens are trained than were sampled",
            kind="changed-tokens",
            expected=f"the tokens {list(sampled[:4])}, which read {quoted(run, sampled)}",
            got=f"{given[:4]}, which read {quoted(run, given)}",
            blame="a completion that is decoded and encoded again, or cut at a pad id, does not come back the same",
            line=stray.forward.line,
        )
    if position < len(row.sample.tokens):
        return violation("tool-output", "a tool's output")
    return violation("after-the-end", f"what follows a sample's last token {quoted(run, row.sample.tokens[-1:])}")


def _true_indices(mask: torch.Tensor) -> set[int]:
    return set(mask.nonzero().flatten().tolist())


def _without_weight(step: Step, trained: Trained, precision: str) -> torch.Tensor:
    """Marks the tokens that are not trained on.

    A weight can be held against zero only in the first step in fp32. Later, a KL term may cancel it by chance.
    """
    if step.number or precision != "fp32":
        return ~trained.has_gradient
    largest = max(float(peer.weights.abs().max()) for peer in step.trained)
    return trained.weights.abs() <= _NO_WEIGHT * largest


def _may_have_no_advantage(sample: Sample, group: list[Sample]) -> bool:
    """Whether the sample's reward equals a baseline that trainers use, so that a weight of 0 is right."""
    rewards = [peer.reward for peer in group if peer.reward is not None]
    baselines = (statistics.fmean, statistics.median_low, statistics.median_high)
    return sample.reward is None or any(abs(sample.reward - baseline(rewards)) < 1e-9 for baseline in baselines)


def _left_out(run: JobRun, trained: Trained, missing: list[int]) -> tuple[str, str]:
    """Returns a `kind` for the tokens that get no gradient, and the subject and verb of a sentence about them."""
    sample = trained.sample
    if len(missing) == len(sample.sampled_indices):
        if sample.is_truncated:
            return "truncated", "a truncated sample gets"
        return "sample", f"a sample that ends with {quoted(run, sample.tokens[-1:])} gets"
    if missing == [len(sample.sampled_indices) - 1]:
        return ("last-token", "the last token gets") if sample.is_truncated else ("end-token", "the end token gets")
    if sample.tokens[sample.sampled_indices[missing[0]]] == sample.request.decoding.pad_token:
        return "pad-id", "a sampled token with the pad id gets"
    return ("first-token", "the first token gets") if missing == [0] else ("tokens", "sampled tokens get")


def _weightless_by_declaration(seen: JobSeen, run: JobRun, step: Step, trained: Trained) -> set[int]:
    """Returns the tokens to which the user's formulas give no weight, or too little to be told from none."""
    if not (expected := declared_weights(seen, run, step)):
        return set()
    largest = max(float(peer.weights.abs().max()) for peer in expected.values())
    # Where no option gives the aggregation, the job's samples may differ in weight from these by their lengths.
    longest = 1 if run.options.objective else max(len(peer.sample.sampled_indices) for peer in expected)
    least = expected[trained].tolerance + 2 * _NO_WEIGHT * largest * longest
    return _true_indices(expected[trained].weights.abs() <= least)


def _weightless_by_correction(run: JobRun, sample: Sample) -> set[int]:
    """Returns the tokens whose importance weight may lawfully be next to nothing."""
    least, _ = importance_range(run, sample, run.options.weighting)
    return _true_indices(least < _LEAST_IMPORTANCE)


def _require_all_tokens(seen: JobSeen, run: JobRun, step: Step, groups: dict[Sample, list[Sample]]) -> None:
    """Requires a gradient on each sampled token that should have one. Off policy a clip may remove it lawfully."""
    for trained in filter(step.is_on_policy, step.trained):
        sample = trained.sample
        is_missing = _without_weight(step, trained, run.precision)
        if sample.is_truncated and masks_truncated(run, seen.declared):
            if not is_missing.all():
                raise Violation(
                    "a truncated sample is trained on",
                    kind="truncated-trained",
                    expected=f"none, as {run.options.flag('masks_truncated')} says",
                    got=sample,
                    evidence=0,
                    line=trained.loss_line,
                )
            continue
        is_excused = _may_have_no_advantage(sample, groups[sample]) or (has_own_objective(seen) and is_missing.all())
        if is_excused or not is_missing.any():
            continue
        weightless = _weightless_by_declaration(seen, run, step, trained) | _weightless_by_correction(run, sample)
        if missing := sorted(_true_indices(is_missing) - weightless):
            kind, subject = _left_out(run, trained, missing)
            value = "truncated-samples" if kind == "truncated" else "any-tokens"
            untrained_tokens = [sample.tokens[sample.sampled_indices[index]] for index in missing]
            raise Violation(
                f"{subject} no gradient",
                kind=kind,
                expected="a gradient on every sampled token, the end token included",
                got=f"none on {quoted(run, untrained_tokens)} in {sample}",
                blame=f"if that is meant, declare it with --set launch.left_out={value}",
                line=trained.loss_line,
                figures=[painted(run, step, first=trained)],
            )


def _require_no_strays(seen: JobSeen, run: JobRun, step: Step) -> None:
    for stray in step.strays:
        # An objective of the job's own may mix in texts that were not sampled.
        if stray.nearest or not has_own_objective(seen):
            violation = _stray_violation(run, stray)
            violation.figures = [painted(run, step)]
            raise violation


def _require_the_sampled_labels(seen: JobSeen, run: JobRun, step: Step) -> None:
    """Requires that the gradient at each position is that of the token which was sampled there."""
    for trained in step.trained:
        if trained.unexplained > _MOST_UNEXPLAINED and not _without_weight(step, trained, run.precision).all():
            # A declared term of the whole distribution would explain this. It raises here, and the job is not blamed.
            declared_weights(seen, run, step)
            raise Violation(
                "the gradient raises the probability of other tokens than were sampled",
                kind="other-labels",
                expected="at each place, the log-probability of the token that was sampled next",
                got=f"a gradient of which that explains only a part, in {trained.sample}",
                blame=f"the labels may be shifted against the logits. {OWN_OBJECTIVE}",
                line=trained.loss_line,
            )


def require_same_tokens(seen: JobSeen) -> Remark:
    for run in finished(seen):
        groups = {sample: group for group in run.groups() for sample in group}
        objective = run.options.objective
        drops_tokens = run.options.drops_tokens or seen.declared.policy(Launch).left_out == "any-tokens"
        clips_by_chance = not run.is_exact and (objective is None or objective.clip_range < _WIDE_CLIP)
        for step in run.steps:
            with within(seen, run, step.number):
                _require_no_strays(seen, run, step)
                if step.number == 0 and not has_own_objective(seen):
                    _require_the_sampled_labels(seen, run, step)
                if not (drops_tokens or clips_by_chance):
                    _require_all_tokens(seen, run, step, groups)
        with within(seen, run):
            if not any(trained.has_gradient.any() for _, trained in run.all_trained()):
                summary = "no sample gets a gradient"
                expected = "a gradient on the sampled tokens"
                raise Violation(summary, kind="nothing", expected=expected, got="none", line=run.steps[0].loss_line)
    unjudged = {}
    if not any(trained.sample.is_truncated for _, trained in seen.exact.all_trained()):
        unjudged["truncation"] = "no sample reached the token limit; `job.options.max-new-tokens` names its flag"
    if drops_tokens:
        unjudged["tokens without a gradient"] = "the job leaves some out by design"
    return Remark(0, "the gradient falls on the sampled tokens", unjudged=unjudged)
