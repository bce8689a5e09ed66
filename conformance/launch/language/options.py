"""Holds what reached the sampler and the optimizer of a language job against what its options say."""

from __future__ import annotations

import math
from collections.abc import Iterator

from trainconform.conformance.launch.language.runs import finished, within
from trainconform.contract.language_job import JobRun, JobSeen
from trainconform.contract.observation import Line
from trainconform.fixtures.sweeps.trial import Remark, Violation, flag

_OF_THE_SAMPLER = ("max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty")


def _arrivals(run: JobRun) -> Iterator[tuple[str, str, object, Line | None]]:
    """Each option, a place that it should reach, and the value that was seen there."""
    for request in {id(sample.request): sample.request for sample in run.samples}.values():
        yield from ((name, "the sampler", getattr(request.decoding, name), request.line) for name in _OF_THE_SAMPLER)
    for step in run.steps:
        groups = step.ranks[0].before.groups
        # Biases and norms are often a group of their own, without decay.
        yield "weight_decay", "the optimizer", max(group.get("weight_decay", 0) for group in groups), step.line
        for group in groups if "adam" in step.ranks[0].before.optimizer.lower() else ():
            yield "betas", "the optimizer", tuple(group.get("betas", ())), step.line
            yield "adam_eps", "the optimizer", group.get("eps"), step.line


def _is_equal(asked: object, got: object) -> bool:
    if isinstance(asked, int | float) and isinstance(got, int | float):
        return math.isclose(asked, got, rel_tol=1e-6)
    return asked == got


def _require_the_filter(run: JobRun) -> None:
    for group in run.groups():
        reward = group[0].reward
        if len(group) > 1 and reward is not None and all(sample.reward == reward for sample in group):
            summary = f"{run.options.flag('drops_equal_groups')} lets a group of equal rewards through"
            expected, got = "another group in its place", f"a trained group of {len(group)} rewards of {reward:.2f}"
            flag(Violation(summary, kind="filter", expected=expected, got=got, line=run.steps[0].line))


def require_options(seen: JobSeen) -> Remark:
    for run in finished(seen):
        with within(seen, run):
            for name, place, got, line in _arrivals(run):
                if (asked := getattr(run.options, name)) is not None and not _is_equal(asked, got):
                    summary = f"{run.options.flag(name)} does not reach {place}"
                    flag(Violation(summary, kind=name, expected=asked, got=got, line=line))
            if run.options.drops_equal_groups:
                _require_the_filter(run)
    why = "of the groups that it drew, any may have been thrown away"
    unjudged = {"its choice among spare groups": why} if seen.exact.options.draws_spare_groups else {}
    return Remark(0, "every option that was read arrived", unjudged=unjudged)
