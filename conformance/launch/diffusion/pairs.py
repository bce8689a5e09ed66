"""Checks which pairs of a GRPO rollout were trained, and in which steps. A pair is one denoising step of one sample."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable

from trainconform.conformance.judging import drops
from trainconform.conformance.launch.diffusion.advantages import with_advantages
from trainconform.conformance.launch.diffusion.rounds import within
from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.observation import Line, Step, pairs_of
from trainconform.contract.policies import Launch
from trainconform.fixtures.probes.layouts import layout
from trainconform.fixtures.sweeps.trial import Violation, flag, part
from trainconform.reports.figures import Layout


def picture_of_step(rollout: Round, number: int) -> Layout:
    forwards = [forward for forward in rollout.seen.steps[number].forwards if forward.positive_rows]
    rows = [
        [forward.positive_rows for forward in forwards if forward.rank == rank]
        for rank in range(rollout.seen.recipe.ranks)
    ]
    return layout(f"The pairs of step {number}, by rank and forward", rows)


def _line_of(step: Step) -> Line | None:
    return next((forward.line for forward in step.forwards), None)


def _skipped_pairs(rollout: Round) -> set[int]:
    """Returns the pairs of the last denoising steps, which the options leave out of training."""
    first_skipped = rollout.seen.recipe.denoising_steps - rollout.seen.recipe.skipped_last
    return {number for number, (_, step) in enumerate(pairs_of(rollout.seen.samples)) if step >= first_skipped}


def _by_denoising_step(rollout: Round, numbers: Iterable[int]) -> Counter[int]:
    """Counts pairs by denoising step, for a pin. Their own numbers vary with the order in which requests arrive."""
    pairs = pairs_of(rollout.seen.samples)
    return Counter(pairs[number][1] for number in numbers)


def _require_none_too_often(seen: LaunchSeen, rollout: Round) -> None:
    """Requires that each step trains only on selected pairs of this rollout, and on none beyond its passes."""
    passes = rollout.seen.recipe.passes
    times: Counter[int | None] = Counter()
    expected = f"each pair that the options select, {plural(passes, 'time')}"
    for number, step in enumerate(rollout.seen.steps):
        rows = [row for forward in step.forwards for row in forward.positive_rows]
        times.update(rows)
        faults: list[tuple[str, str, str, object]] = []
        if None in rows:
            summary = "trains on a latent that is no pair of this rollout"
            faults.append(("strange-latent", summary, "a stale, changed or unselected one", rows.count(None)))
        if again := sorted(pair for pair in step.members if times[pair] > passes):
            extra = _by_denoising_step(rollout, (pair for pair in again for _ in range(times[pair] - passes)))
            faults.append(("repeated", "trains pairs once more", f"pairs {runs(tuple(again))} again", extra))
        if unwanted := sorted(_skipped_pairs(rollout) & step.members):
            summary = f"trains on steps that {seen.option('skipped_last')} leaves out"
            got = f"pairs {runs(tuple(unwanted))}"
            faults.append(("unselected", summary, got, _by_denoising_step(rollout, unwanted)))
        for kind, summary, got, evidence in faults:
            with part(number):
                raise Violation(
                    f"step {number} {summary}",
                    kind=kind,
                    expected=expected,
                    got=got,
                    evidence=evidence,
                    line=_line_of(step),
                    figures=[picture_of_step(rollout, number)],
                )


def _times_trained(rollout: Round) -> Counter[int | None]:
    return Counter(row for step in rollout.seen.steps for forward in step.forwards for row in forward.positive_rows)


def _pairs_by_sample(run: RunSeen, rollout: Round) -> dict[int, range]:
    """Returns the pairs of each sample that must be trained on. A trainer may declare that it skips advantage 0."""
    times = _times_trained(rollout)
    may_leave_out = run.declared.policy(Launch).zero_advantages == "left-out"
    samples = with_advantages(run, rollout).samples if may_leave_out else rollout.seen.samples
    by_sample = {}
    first = 0
    for number, sample in enumerate(samples):
        pairs = range(first, first + len(sample.steps or ()))
        first = pairs.stop
        if not may_leave_out or sample.advantage or any(times[pair] for pair in pairs):
            by_sample[number] = pairs
    return by_sample


def _require_each_samples_share(run: RunSeen, rollout: Round) -> None:
    """Requires the right number of trained steps per sample, if the trainer picks those steps by itself."""
    if not run.recipe.trained_steps:
        return
    times = _times_trained(rollout)
    owed = run.recipe.trained_steps * run.recipe.passes
    trained = {sample: sum(times[pair] for pair in pairs) for sample, pairs in _pairs_by_sample(run, rollout).items()}
    if wrong := {sample: count for sample, count in trained.items() if count != owed}:
        summary = f"sample {min(wrong)} is not trained on its share of steps"
        got = wrong[min(wrong)]
        evidence = sorted(wrong.values())
        raise Violation(summary, kind="share-of-steps", expected=owed, got=got, evidence=evidence, line=rollout.line)


def _owed_pairs(run: RunSeen, rollout: Round) -> list[set[int]]:
    """Returns for each sample the pairs that every pass has to train on. A trainer that picks its steps owes none."""
    if run.recipe.trained_steps:
        return []
    skipped = _skipped_pairs(rollout)
    return [set(pairs) - skipped for pairs in _pairs_by_sample(run, rollout).values()]


def _lost_pairs(run: RunSeen, rollout: Round) -> Counter[int]:
    """Counts in how many passes each pair was left out."""
    times = _times_trained(rollout)
    passes = run.recipe.passes
    owed = (pair for pairs in _owed_pairs(run, rollout) for pair in pairs)
    return Counter({pair: passes - times[pair] for pair in owed if times[pair] < passes})


def _largest_remainder(rollout: Round, owed: list[set[int]]) -> int:
    """Returns the most pairs left over when pairs, or whole samples, are dealt to ranks, steps and micro-batches."""
    recipe = rollout.seen.recipe
    sizes = list(map(len, owed))
    shares = recipe.ranks * max(1, recipe.steps // recipe.passes)

    def left_over(count: int, batch_size: int) -> int:
        divisors = recipe.ranks, shares, shares * batch_size
        return max((count % divisor for divisor in divisors if count >= divisor), default=0)

    samples_per_batch = recipe.micro_batch_size if rollout.drawn else recipe.tile_samples or 1
    return max(left_over(sum(sizes), recipe.micro_batch_size), left_over(len(sizes), samples_per_batch) * max(sizes))


def _is_announced(seen: LaunchSeen, run: RunSeen, rollout: Round, lost: Counter[int]) -> bool:
    """Whether a warning announces these drops. A warning that also comes in rollouts without drops does not count."""
    usual = [
        warning
        for other_run in (seen.exact, seen.native)
        for other_rollout in other_run.rounds
        if other_rollout.warnings
        and other_rollout.updates
        and not other_rollout.has_nan_reward
        and not _lost_pairs(other_run, other_rollout)
        for warning in other_rollout.warnings
    ]
    owed = _owed_pairs(run, rollout)
    return drops.is_announced(
        math.ceil(lost.total() / run.recipe.passes),
        drops.announcements(rollout.warnings, usual=usual),
        remainder=_largest_remainder(rollout, owed),
        pairs_per_sample=max(map(len, owed)),
        ranks=run.recipe.ranks,
    )


def _require_all_in_equal_steps(seen: LaunchSeen, run: RunSeen, rollout: Round) -> None:
    """Requires that no pair is dropped without a warning, and that the steps are about equally large."""
    recipe = run.recipe
    steps = rollout.seen.steps
    lost = _lost_pairs(run, rollout)
    line = _line_of(steps[-1]) if steps else None
    if lost and not _is_announced(seen, run, rollout, lost):
        unused = f"pairs {runs(tuple(sorted(lost)))} of {sum(map(len, _owed_pairs(run, rollout)))} unused"
        flag(
            Violation(
                "pairs are dropped in silence",
                kind="silent-drop",
                expected="all trained, or a warning that says what is dropped",
                got=f"{unused}, and {drops.describe_warnings(rollout.warnings)}",
                evidence=_by_denoising_step(rollout, lost.elements()),
                line=line,
            )
        )
    sizes = [len(step.members) for step in steps]
    unevenness = recipe.ranks * max(recipe.micro_batch_size, recipe.pairs_per_sample) + len(lost)
    if sizes and max(sizes) - min(sizes) >= unevenness:
        summary = "the steps are not of one size"
        got = f"{sizes} pairs"
        raise Violation(summary, kind="step-sizes", expected="equal shares", got=got, evidence=sizes, line=line)


def require_each_pair_once(seen: LaunchSeen, run: RunSeen, rollout: Round) -> None:
    with within(seen, run, rollout, "ranks"):
        _require_none_too_often(seen, rollout)
        _require_each_samples_share(run, rollout)
    with within(seen, run, rollout, "ranks"):
        _require_all_in_equal_steps(seen, run, rollout)
