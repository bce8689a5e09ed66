"""Whether the gradient falls on the sampled tokens, on all of them, and on each sample as often as it should."""

from __future__ import annotations

import statistics
from collections import Counter

from trainconform.conformance.launch.language.runs import (
    OWN_OBJECTIVE,
    declared_weights,
    finished,
    has_own_objective,
    masks_truncated,
    quoted,
    within,
)
from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.language_job import JobRun, JobSeen, Sample, Step, Stray, Trained
from trainconform.contract.lazy import torch
from trainconform.contract.policies import Launch
from trainconform.fixtures.jobs.language.expected import importance_range
from trainconform.fixtures.jobs.language.painting import painted
from trainconform.fixtures.sweeps.trial import Remark, Violation

# A gradient that raises a neighbouring token's probability has next to nothing in common with the right one.
_MOST_UNEXPLAINED = 0.6
# As a share of the largest weight. Below it lies the rounding of a term that is zero, as KL is in the first step.
_NO_WEIGHT = 1e-4
# Under a smaller importance weight, a token's weight may pass for none.
_LEAST_IMPORTANCE = 0.01
# In bf16, honest rounding moves a ratio across a narrower clip than this.
_WIDE_CLIP = 0.1


def _stray_violation(run: JobRun, stray: Stray) -> Violation:
    ids, row = stray.forward.inputs["input_ids"][stray.row].tolist(), stray.nearest
    predicted = quoted(run, [ids[column + 1] for column in stray.columns if column + 1 < len(ids)])
    if row is None:
        kind, what = "no-sample", "a row that holds no completion as it was sampled"
    elif (place := stray.columns[0] + 1 - row.start) < 0:
        kind, what = "prompt", "the prompt"
    elif row.changed_at is not None and place >= row.changed_at:
        sampled, given = (
            row.sample.tokens[row.changed_at :],
            ids[row.start + row.changed_at :][: len(row.sample.tokens)],
        )
        return Violation(
            "other tokens are trained than were sampled",
            kind="changed-tokens",
            expected=f"the tokens {list(sampled[:4])}, which read {quoted(run, sampled)}",
            got=f"{given[:4]}, which read {quoted(run, given)}",
            blame="a completion that is decoded and encoded again, or cut at a pad id, does not come back the same",
            line=stray.forward.line,
        )
    elif place < len(row.sample.tokens):
        kind, what = "tool-output", "a tool's output"
    else:
        kind, what = "after-the-end", f"what follows a sample's last token {quoted(run, row.sample.tokens[-1:])}"
    summary, got = f"the gradient falls on {what}", f"a gradient on {predicted}" + (f" in {row.sample}" if row else "")
    return Violation(summary, kind=kind, expected="a gradient on sampled tokens only", got=got, line=stray.loss_line)


def _without_weight(step: Step, trained: Trained, precision: str) -> torch.Tensor:
    """Only in the first step can a token's weight be held against zero, since later a KL term may cancel it."""
    if step.number or precision != "fp32":
        return ~trained.has_gradient
    largest = max(float(other.weights.abs().max()) for other in step.trained)
    return trained.weights.abs() <= _NO_WEIGHT * largest


def _may_have_no_advantage(sample: Sample, group: list[Sample]) -> bool:
    rewards = [other.reward for other in group if other.reward is not None]
    baselines = (statistics.fmean, statistics.median_low, statistics.median_high)
    return sample.reward is None or any(abs(sample.reward - baseline(rewards)) < 1e-9 for baseline in baselines)


def _left_out(run: JobRun, trained: Trained, missing: list[int]) -> tuple[str, str]:
    """The kind of the tokens that get no gradient, and words for them."""
    sample = trained.sample
    tokens, pad = [sample.tokens[sample.places[at]] for at in missing], sample.request.decoding.pad_token
    if len(missing) == len(sample.places):
        if sample.is_truncated:
            return "truncated", "a truncated sample gets"
        return "sample", f"a sample that ends with {quoted(run, sample.tokens[-1:])} gets"
    if missing == [len(sample.places) - 1]:
        return ("last-token", "the last token gets") if sample.is_truncated else ("end-token", "the end token gets")
    if tokens[0] == pad:
        return "pad-id", "a sampled token with the pad id gets"
    return ("first-token", "the first token gets") if missing == [0] else ("tokens", "sampled tokens get")


def _weightless_by_declaration(seen: JobSeen, run: JobRun, step: Step, trained: Trained) -> set[int]:
    """Gives the tokens to which the user's formulas give no weight, or too little to be told from none."""
    if not (expected := declared_weights(seen, run, step)):
        return set()
    largest = max(float(other.weights.abs().max()) for other in expected.values())
    # Where no option gives the aggregation, the job's samples may differ in weight from these by their lengths.
    longest = 1 if run.options.objective else max(len(other.sample.places) for other in expected)
    least = expected[trained].tolerance + 2 * _NO_WEIGHT * largest * longest
    return set((expected[trained].weights.abs() <= least).nonzero().flatten().tolist())


def _weightless_by_correction(run: JobRun, sample: Sample) -> set[int]:
    least, _ = importance_range(run, sample, run.options.weighting)
    return set((least < _LEAST_IMPORTANCE).nonzero().flatten().tolist())


def _require_all_tokens(seen: JobSeen, run: JobRun, step: Step, groups: dict[Sample, list[Sample]]) -> None:
    for trained in filter(step.is_on_policy, step.trained):
        sample, is_missing = trained.sample, _without_weight(step, trained, run.precision)
        missing = is_missing.nonzero().flatten().tolist()
        if sample.is_truncated and masks_truncated(seen, run):
            if not is_missing.all():
                summary, expected = (
                    "a truncated sample is trained on",
                    f"none, as {run.options.flag('masks_truncated')} says",
                )
                raise Violation(
                    summary, kind="truncated-trained", expected=expected, got=sample, evidence=0, line=trained.loss_line
                )
            continue
        is_excused = _may_have_no_advantage(sample, groups[sample]) or (has_own_objective(seen) and is_missing.all())
        if missing and not is_excused:
            weightless = _weightless_by_declaration(seen, run, step, trained) | _weightless_by_correction(run, sample)
            missing = sorted(set(missing) - weightless)
        if missing and not is_excused:
            kind, words = _left_out(run, trained, missing)
            value = "truncated-samples" if kind == "truncated" else "any-tokens"
            raise Violation(
                f"{words} no gradient",
                kind=kind,
                expected="a gradient on every sampled token, the end token included",
                got=f"none on {quoted(run, [sample.tokens[sample.places[at]] for at in missing])} in {sample}",
                blame=f"if that is meant, declare it with --set launch.left_out={value}",
                line=trained.loss_line,
                figures=[painted(run, step, first=trained)],
            )


def _require_the_sampled_labels(seen: JobSeen, run: JobRun, step: Step) -> None:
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
        groups, objective = {sample: group for group in run.groups() for sample in group}, run.options.objective
        drops_tokens = run.options.drops_tokens or seen.declared.policy(Launch).left_out == "any-tokens"
        clips_by_chance = not run.is_exact and (objective is None or objective.clip_range < _WIDE_CLIP)
        for step in run.steps:
            with within(seen, run, step.number):
                for stray in step.strays:
                    # An objective of the job's own may mix in texts that were not sampled.
                    if stray.nearest or not has_own_objective(seen):
                        violation = _stray_violation(run, stray)
                        violation.figures = [painted(run, step)]
                        raise violation
                if not (step.number or has_own_objective(seen)):
                    _require_the_sampled_labels(seen, run, step)
                if not (drops_tokens or clips_by_chance):
                    _require_all_tokens(seen, run, step, groups)
        with within(seen, run):
            if not any(trained.has_gradient.any() for _, trained in run.all_trained()):
                summary, expected = "no sample gets a gradient", "a gradient on the sampled tokens"
                raise Violation(summary, kind="nothing", expected=expected, got="none", line=run.steps[0].loss_line)
    unjudged = {}
    if not any(trained.sample.is_truncated for _, trained in seen.exact.all_trained()):
        unjudged["truncation"] = "no sample reached the token limit; `job.options.max-new-tokens` names its flag"
    if drops_tokens:
        unjudged["tokens without a gradient"] = "the job leaves some out by design"
    return Remark(0, "the gradient falls on the sampled tokens", unjudged=unjudged)


def _may_be_dropped(seen: JobSeen, run: JobRun) -> set[Sample]:
    """A group of equal rewards teaches nothing. The rollout in which the suite stops a job may be unfinished."""
    last_moment = len(run.steps)
    equal = (group for group in run.groups() if len({sample.reward for sample in group}) == 1)
    return {sample for group in equal for sample in group} | {
        sample
        for sample in run.samples
        if (sample.is_truncated and masks_truncated(seen, run))
        or (sample.moment >= last_moment and not run.options.ends_by_itself)
    }


def _require_each_sample_as_often(seen: JobSeen, run: JobRun) -> None:
    options, times = run.options, Counter(trained.sample for _, trained in run.all_trained())
    passes = options.passes or statistics.mode(times.values() or [1])
    may_be_dropped = _may_be_dropped(seen, run)
    if seen.declared.policy(Launch).left_out == "any-tokens":
        may_be_dropped = set(run.samples)
    wrong = [
        sample
        for sample in run.samples
        if times[sample] != passes and (times[sample] > passes or sample not in may_be_dropped)
    ]
    if wrong:
        sample, is_dropped = wrong[0], times[wrong[0]] < passes
        source = f" ({options.flag('passes')})" if options.passes else ", like the others"
        raise Violation(
            "samples are dropped in silence" if not times[sample] else "samples are not trained on equally often",
            kind="dropped" if is_dropped else "repeated",
            expected=f"each sample {plural(passes, 'time')}{source}",
            got=f"{sample} {plural(times[sample], 'time')}; {len(wrong)} of {len(run.samples)} samples are off",
            evidence=sorted(times[sample] for sample in wrong),
            line=run.steps[0].loss_line,
        )


def require_each_sample_once(seen: JobSeen) -> None:
    for run in finished(seen):
        options, sizes = run.options, tuple(len(step.trained) for step in run.steps)
        with within(seen, run):
            _require_each_sample_as_often(seen, run)
            is_miscounted = options.ends_by_itself and len(run.steps) != options.steps
            if is_miscounted or max(sizes) > (options.samples_per_step or max(sizes)):
                expected = (
                    f"{options.steps} steps of {options.samples_per_step} samples ({options.flag('samples_per_step')})"
                )
                summary, got = "the optimizer steps are not those that the options ask for", f"steps of {runs(sizes)}"
                raise Violation(
                    summary, kind="step-count", expected=expected, got=got, evidence=sizes, line=run.steps[0].line
                )
