"""Judges `launch.options` for a language job: what the options say reaches the sampler and the optimizer.

An option that is parsed and never used raises no error, and the job trains another recipe than its script states. Each
value is therefore compared with the one that was recorded where it takes effect.
"""

from __future__ import annotations

from collections.abc import Iterator

from trainconform.conformance.judging.tolerance import is_same_setting
from trainconform.conformance.launch.language.runs import finished, within
from trainconform.contract.language_job import JobRun, JobSeen
from trainconform.contract.observation import Line
from trainconform.fixtures.sweeps.trial import Remark, Violation, flag

_SAMPLER_SETTINGS = ("max_new_tokens", "temperature", "top_p", "top_k", "repetition_penalty")


def _readings(run: JobRun) -> Iterator[tuple[str, str, object, Line | None]]:
    """Yields each setting, a place that it should reach, the value that was seen there, and the line."""
    for request in {id(sample.request): sample.request for sample in run.samples}.values():
        yield from ((name, "the sampler", getattr(request.decoding, name), request.line) for name in _SAMPLER_SETTINGS)
    for step in run.steps:
        groups = step.ranks[0].before.groups
        # Biases and norms are often a group of their own, without decay.
        yield "weight_decay", "the optimizer", max(group.get("weight_decay", 0) for group in groups), step.line
        if "adam" in step.ranks[0].before.optimizer.lower():
            for group in groups:
                yield "betas", "the optimizer", tuple(group.get("betas", ())), step.line
                yield "adam_eps", "the optimizer", group.get("eps"), step.line


def _require_the_filter(run: JobRun) -> None:
    """Requires that a job which is asked to drop groups of equal rewards trains on none."""
    for group in run.groups():
        reward = group[0].reward
        if len(group) > 1 and reward is not None and all(sample.reward == reward for sample in group):
            summary = f"{run.options.flag('drops_equal_groups')} lets a group of equal rewards through"
            expected = "another group in its place"
            got = f"a trained group of {len(group)} rewards of {reward:.2f}"
            flag(Violation(summary, kind="filter", expected=expected, got=got, line=run.steps[0].line))


def require_options(seen: JobSeen) -> Remark:
    for run in finished(seen):
        with within(seen, run):
            for name, place, got, line in _readings(run):
                if (asked := getattr(run.options, name)) is not None and not is_same_setting(asked, got):
                    summary = f"{run.options.flag(name)} does not reach {place}"
                    flag(Violation(summary, kind=name, expected=asked, got=got, line=line))
            if run.options.drops_equal_groups:
                _require_the_filter(run)
    why = "of the groups that it drew, any may have been thrown away"
    unjudged = {"its choice among spare groups": why} if seen.exact.options.draws_spare_groups else {}
    return Remark(0, "every option that was read arrived", unjudged=unjudged)
