"""Which pairs of a rollout were trained, and in which steps."""

from __future__ import annotations

import re
from collections import Counter

from trainconform.conformance.judging.launch.scores import with_advantages
from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.launches import LaunchSeen, Round, RunSeen
from trainconform.contract.observation import Line, Step, pairs_of
from trainconform.contract.policies import Launch
from trainconform.fixtures.engine.trial import Violation
from trainconform.fixtures.probes.layouts import layout
from trainconform.reports.figures import Layout

_ANNOUNCES_A_DROP = re.compile(r"drop|trim|skip|discard|truncat|ignor|le(ft|av\w+) out", re.IGNORECASE)


def picture(own: Round, number: int) -> Layout:
    forwards = [forward for forward in own.seen.steps[number].forwards if forward.positive_rows]
    rows = [[own.positive_rows for own in forwards if own.rank == rank] for rank in range(own.seen.recipe.ranks)]
    return layout(f"The pairs of step {number}, by rank and forward", rows)


def _line_of(step: Step) -> Line | None:
    return next((forward.line for forward in step.forwards), None)


def _skipped(own: Round) -> set[int]:
    first_skipped = own.seen.recipe.denoising_steps - own.seen.recipe.skipped_last
    return {number for number, (_, step) in enumerate(pairs_of(own.seen.samples)) if step >= first_skipped}


def require_step_count(seen: LaunchSeen, own: Round) -> None:
    if len(own.updates) != own.seen.recipe.steps:
        summary = f"the optimizer steps are not those of {seen.option('steps')}"
        line = own.updates[-1].line if own.updates else None
        raise Violation(summary, expected=own.seen.recipe.steps, got=len(own.updates), line=line)


def require_none_too_often(seen: LaunchSeen, own: Round) -> None:
    passes, times = own.seen.recipe.passes, Counter[int | None]()
    for number, step in enumerate(own.seen.steps):
        times.update(row for forward in step.forwards for row in forward.positive_rows)
        if None in times:
            summary, got = "trains on a latent that is no pair of this rollout", "a stale, changed or unselected one"
        elif again := sorted(pair for pair, count in times.items() if pair is not None and count > passes):
            summary, got = "trains pairs once more", f"pairs {runs(tuple(again))} again"
        elif unwanted := sorted(_skipped(own) & step.members):
            summary = f"trains on steps that {seen.option('skipped_last')} leaves out"
            got = f"pairs {runs(tuple(unwanted))}"
        else:
            continue
        expected, figures = f"each pair that the options select, {plural(passes, 'time')}", [picture(own, number)]
        raise Violation(f"step {number} {summary}", expected=expected, got=got, line=_line_of(step), figures=figures)


def _excused(run: RunSeen, own: Round, times: Counter[int | None]) -> set[int]:
    """The pairs of samples that may be left out, or that have had as many steps trained as the options say."""
    samples, excused, first = with_advantages(run, own).samples, set[int](), 0
    may_leave_out, chosen = run.declared.policy(Launch).zero_advantages == "left-out", run.recipe.trained_steps
    for number, sample in enumerate(samples):
        pairs = range(first, first := first + len(sample.steps or ()))
        trained = sum(times[pair] for pair in pairs)
        if may_leave_out and not sample.advantage and not trained:
            excused.update(pairs)
        elif chosen and trained != chosen * run.recipe.passes:
            summary = f"sample {number} is not trained on its share of steps"
            raise Violation(summary, expected=chosen * run.recipe.passes, got=trained, line=own.line)
        elif chosen:
            excused.update(pairs)
    return excused


def require_all_in_equal_steps(run: RunSeen, own: Round) -> None:
    recipe, steps = own.seen.recipe, own.seen.steps
    times = Counter(row for step in steps for forward in step.forwards for row in forward.positive_rows)
    owed, line = set(range(len(pairs_of(own.seen.samples)))) - _skipped(own), _line_of(steps[-1])
    lost = tuple(pair for pair in sorted(owed - _excused(run, own, times)) if times[pair] < recipe.passes)
    if lost and not any(map(_ANNOUNCES_A_DROP.search, own.warnings)):
        got = f"pairs {runs(lost)} of {len(owed)} unused"
        raise Violation("pairs are dropped in silence", expected="all trained, or a warning", got=got, line=line)
    sizes = [len(step.members) for step in steps]
    if not lost and max(sizes) - min(sizes) >= recipe.ranks * max(recipe.micro_batch_size, recipe.pairs_per_sample):
        raise Violation("the steps are not of one size", expected="equal shares", got=f"{sizes} pairs", line=line)
