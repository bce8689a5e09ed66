"""Judges `launch.trains-once` for GRPO, by counting how often each pair of a rollout was trained on.

A pair is one denoising step of one sample, and is known by its index in `pairs_of(samples)`. Each pair that the options
select must be trained on once in every pass over the rollout, in optimizer steps of about equal size. A trainer may
drop pairs, such as those that fill no micro-batch, but only if it prints a warning that says so.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from trainconform.conformance.judging import drops
from trainconform.conformance.launch.diffusion.advantages import with_advantages
from trainconform.conformance.launch.diffusion.rounds import locating_violations
from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.observation import Line, Step, pairs_of
from trainconform.contract.policies import Launch
from trainconform.fixtures.probes.layouts import layout
from trainconform.fixtures.sweeps.trial import Violation, flag, part
from trainconform.reports.figures import Layout


class _Fault(NamedTuple):
    """The parts of a `Violation` that differ between the faults of one step."""

    kind: str
    summary: str
    got: str
    evidence: object


def picture_of_step(rollout: Round, step_number: int) -> Layout:
    """Returns the report's figure of which pairs each rank had in each forward of an optimizer step."""
    forwards = [forward for forward in rollout.seen.steps[step_number].forwards if forward.positive_rows]
    rows = [
        [forward.positive_rows for forward in forwards if forward.rank == rank]
        for rank in range(rollout.seen.recipe.ranks)
    ]
    return layout(f"The pairs of step {step_number}, by rank and forward", rows)


def _line_of(step: Step) -> Line | None:
    return next((forward.line for forward in step.forwards), None)


def _skipped_pairs(rollout: Round) -> set[int]:
    """Returns the pairs of the last denoising steps, which the options leave out of training."""
    first_skipped = rollout.seen.recipe.denoising_steps - rollout.seen.recipe.skipped_last
    return {number for number, (_, step) in enumerate(pairs_of(rollout.seen.samples)) if step >= first_skipped}


def _count_by_denoising_step(rollout: Round, pair_numbers: Iterable[int]) -> Counter[int]:
    """Counts these pairs by their denoising step, as evidence by which a pin can recognise the failure.

    The pairs' own numbers would not do, since they vary with the order in which requests arrive.
    """
    denoising_steps = [step for _, step in pairs_of(rollout.seen.samples)]
    return Counter(denoising_steps[number] for number in pair_numbers)


def _require_none_too_often(launch: LaunchSeen, rollout: Round) -> None:
    """Requires that each step trains only on selected pairs of this rollout, and on none more than once per pass."""
    passes = rollout.seen.recipe.passes
    times_trained: Counter[int | None] = Counter()
    expected = f"each pair that the options select, {plural(passes, 'time')}"
    for step_number, step in enumerate(rollout.seen.steps):
        rows = [row for forward in step.forwards for row in forward.positive_rows]
        times_trained.update(rows)
        faults: list[_Fault] = []
        if None in rows:
            summary = "trains on a latent that is no pair of this rollout"
            got = "a stale, changed or unselected one"
            faults.append(_Fault(kind="strange-latent", summary=summary, got=got, evidence=rows.count(None)))
        if repeated := sorted(pair for pair in step.members if times_trained[pair] > passes):
            extra_uses = [pair for pair in repeated for _ in range(times_trained[pair] - passes)]
            got = f"pairs {runs(tuple(repeated))} again"
            evidence = _count_by_denoising_step(rollout, extra_uses)
            faults.append(_Fault(kind="repeated", summary="trains pairs once more", got=got, evidence=evidence))
        if unselected := sorted(_skipped_pairs(rollout) & step.members):
            summary = f"trains on steps that {launch.option('skipped_last')} leaves out"
            got = f"pairs {runs(tuple(unselected))}"
            evidence = _count_by_denoising_step(rollout, unselected)
            faults.append(_Fault(kind="unselected", summary=summary, got=got, evidence=evidence))
        # Each fault is raised in a `part` of its own, so that the loop goes on to report the others.
        for fault in faults:
            with part(step_number):
                raise Violation(
                    f"step {step_number} {fault.summary}",
                    kind=fault.kind,
                    expected=expected,
                    got=fault.got,
                    evidence=fault.evidence,
                    line=_line_of(step),
                    figures=[picture_of_step(rollout, step_number)],
                )


def _times_trained(rollout: Round) -> Counter[int | None]:
    return Counter(row for step in rollout.seen.steps for forward in step.forwards for row in forward.positive_rows)


def _pairs_by_sample(run: RunSeen, rollout: Round) -> dict[int, range]:
    """Returns the numbers of the pairs of each sample that must be trained on.

    A trainer may declare that it leaves out samples with an advantage of 0. Such a sample is then not listed, unless
    the trainer has trained on some of its pairs.
    """
    times_trained = _times_trained(rollout)
    may_leave_out = run.declared.policy(Launch).zero_advantages == "left-out"
    samples = with_advantages(run, rollout).samples if may_leave_out else rollout.seen.samples
    by_sample = {}
    first_pair = 0
    for sample_number, sample in enumerate(samples):
        pairs = range(first_pair, first_pair + len(sample.steps or ()))
        first_pair = pairs.stop
        if not may_leave_out or sample.advantage or any(times_trained[pair] for pair in pairs):
            by_sample[sample_number] = pairs
    return by_sample


def _require_each_samples_share(run: RunSeen, rollout: Round) -> None:
    """Requires the right number of trained steps per sample, if the trainer picks those steps by itself."""
    if not run.recipe.trained_steps:
        return
    times_trained = _times_trained(rollout)
    expected_count = run.recipe.trained_steps * run.recipe.passes
    count_by_sample = {
        sample: sum(times_trained[pair] for pair in pairs) for sample, pairs in _pairs_by_sample(run, rollout).items()
    }
    if wrong_counts := {sample: count for sample, count in count_by_sample.items() if count != expected_count}:
        summary = f"sample {min(wrong_counts)} is not trained on its share of steps"
        got = wrong_counts[min(wrong_counts)]
        evidence = sorted(wrong_counts.values())
        raise Violation(
            summary, kind="share-of-steps", expected=expected_count, got=got, evidence=evidence, line=rollout.line
        )


def _required_pairs(run: RunSeen, rollout: Round) -> list[set[int]]:
    """Returns for each sample the pairs that every pass has to train on.

    If the trainer picks the denoising steps to train on by itself, no particular pair is required.
    """
    if run.recipe.trained_steps:
        return []
    skipped = _skipped_pairs(rollout)
    return [set(pairs) - skipped for pairs in _pairs_by_sample(run, rollout).values()]


def _dropped_pairs(run: RunSeen, rollout: Round) -> Counter[int]:
    """Counts in how many passes each pair was left out."""
    times_trained = _times_trained(rollout)
    passes = run.recipe.passes
    required = (pair for pairs in _required_pairs(run, rollout) for pair in pairs)
    return Counter({pair: passes - times_trained[pair] for pair in required if times_trained[pair] < passes})


def _largest_remainder(rollout: Round, required: list[set[int]]) -> int:
    """Returns the most pairs that can be left over when a rollout is divided among ranks, steps and micro-batches.

    A warning that gives no count excuses this many dropped pairs. The trainer may divide either pairs or whole samples,
    so both are tried.
    """
    recipe = rollout.seen.recipe
    pair_counts = list(map(len, required))
    shares_per_pass = recipe.ranks * max(1, recipe.steps // recipe.passes)

    def left_over(count: int, batch_size: int) -> int:
        divisors = recipe.ranks, shares_per_pass, shares_per_pass * batch_size
        return max((count % divisor for divisor in divisors if count >= divisor), default=0)

    samples_per_batch = recipe.micro_batch_size if rollout.drawn else recipe.tile_samples or 1
    pairs_left_over = left_over(sum(pair_counts), recipe.micro_batch_size)
    samples_left_over = left_over(len(pair_counts), samples_per_batch)
    return max(pairs_left_over, samples_left_over * max(pair_counts))


def _is_announced(launch: LaunchSeen, run: RunSeen, rollout: Round, dropped: Counter[int]) -> bool:
    """Whether a warning announces these drops. A warning that also comes in rollouts without drops does not count."""
    usual_warnings = [
        warning
        for other_run in (launch.exact, launch.native)
        for other_rollout in other_run.rounds
        if other_rollout.warnings
        and other_rollout.updates
        and not other_rollout.has_nan_reward
        and not _dropped_pairs(other_run, other_rollout)
        for warning in other_rollout.warnings
    ]
    required = _required_pairs(run, rollout)
    return drops.is_announced(
        math.ceil(dropped.total() / run.recipe.passes),
        drops.announcements(rollout.warnings, usual=usual_warnings),
        remainder=_largest_remainder(rollout, required),
        pairs_per_sample=max(map(len, required)),
        ranks=run.recipe.ranks,
    )


def _require_all_in_equal_steps(launch: LaunchSeen, run: RunSeen, rollout: Round) -> None:
    """Requires that no pair is dropped without a warning, and that the steps are about equally large."""
    recipe = run.recipe
    steps = rollout.seen.steps
    dropped = _dropped_pairs(run, rollout)
    line = _line_of(steps[-1]) if steps else None
    if dropped and not _is_announced(launch, run, rollout, dropped):
        required_count = sum(map(len, _required_pairs(run, rollout)))
        unused = f"pairs {runs(tuple(sorted(dropped)))} of {required_count} unused"
        flag(
            Violation(
                "pairs are dropped in silence",
                kind="silent-drop",
                expected="all trained, or a warning that says what is dropped",
                got=f"{unused}, and {drops.describe_warnings(rollout.warnings)}",
                evidence=_count_by_denoising_step(rollout, dropped.elements()),
                line=line,
            )
        )
    step_sizes = [len(step.members) for step in steps]
    # Steps may differ by less than one micro-batch or one sample on each rank, and by the pairs that were dropped.
    too_large_a_gap = recipe.ranks * max(recipe.micro_batch_size, recipe.pairs_per_sample) + len(dropped)
    if step_sizes and max(step_sizes) - min(step_sizes) >= too_large_a_gap:
        summary = "the steps are not of one size"
        got = f"{step_sizes} pairs"
        raise Violation(summary, kind="step-sizes", expected="equal shares", got=got, evidence=step_sizes, line=line)


def require_each_pair_once(launch: LaunchSeen, run: RunSeen, rollout: Round) -> None:
    with locating_violations(launch, run, rollout, stage="ranks"):
        _require_none_too_often(launch, rollout)
        _require_each_samples_share(run, rollout)
    with locating_violations(launch, run, rollout, stage="ranks"):
        _require_all_in_equal_steps(launch, run, rollout)
