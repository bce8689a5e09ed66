"""Judges `launch.trains-once` for a language job: each sample is trained on as often as the options say.

A wrong slice or shard drops samples that were paid for, or counts some twice, without any error. The law counts the
backward passes that each sample was in, and checks the number and the size of the optimizer steps.
"""

from __future__ import annotations

import statistics
from collections import Counter

from trainconform.conformance.launch.language.runs import finished, within
from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.language_job import JobRun, JobSeen, Sample
from trainconform.contract.policies import Launch
from trainconform.fixtures.jobs.language.expected import masks_truncated, samples_with_equal_rewards
from trainconform.fixtures.sweeps.trial import Violation


def _may_be_dropped(seen: JobSeen, run: JobRun) -> set[Sample]:
    if seen.declared.policy(Launch).left_out == "any-tokens":
        return set(run.samples)
    # A group of equal rewards teaches nothing.
    samples = samples_with_equal_rewards(run)
    if masks_truncated(run, seen.declared):
        samples |= {sample for sample in run.samples if sample.is_truncated}
    if not run.options.ends_by_itself:
        # The suite may have stopped the job between drawing a rollout and training on it.
        samples |= {sample for sample in run.samples if sample.drawn_at_step >= len(run.steps)}
    return samples


def _require_each_sample_as_often(seen: JobSeen, run: JobRun) -> None:
    options = run.options
    times = Counter(trained.sample for _, trained in run.all_trained())
    passes = options.passes or statistics.mode(times.values() or [1])
    may_be_dropped = _may_be_dropped(seen, run)
    wrong = [
        sample
        for sample in run.samples
        if times[sample] > passes or (times[sample] < passes and sample not in may_be_dropped)
    ]
    if wrong:
        sample = wrong[0]
        source = f" ({options.flag('passes')})" if options.passes else ", like the others"
        raise Violation(
            "samples are not trained on equally often" if times[sample] else "samples are dropped in silence",
            kind="dropped" if times[sample] < passes else "repeated",
            expected=f"each sample {plural(passes, 'time')}{source}",
            got=f"{sample} {plural(times[sample], 'time')}; {len(wrong)} of {len(run.samples)} samples are off",
            evidence=sorted(times[sample] for sample in wrong),
            line=run.steps[0].loss_line,
        )


def _require_the_asked_steps(run: JobRun) -> None:
    options = run.options
    sizes = tuple(len(step.trained) for step in run.steps)
    is_miscounted = options.ends_by_itself and len(run.steps) != options.steps
    is_too_large = options.samples_per_step and max(sizes) > options.samples_per_step
    if is_miscounted or is_too_large:
        option = options.flag("samples_per_step")
        raise Violation(
            "the optimizer steps are not those that the options ask for",
            kind="step-count",
            expected=f"{options.steps} steps of {options.samples_per_step} samples ({option})",
            got=f"steps of {runs(sizes)}",
            evidence=sizes,
            line=run.steps[0].line,
        )


def require_each_sample_once(seen: JobSeen) -> None:
    for run in finished(seen):
        with within(seen, run):
            _require_each_sample_as_often(seen, run)
            _require_the_asked_steps(run)
