"""Which prompts a language job draws, and whether each gets a group of samples that can differ."""

from __future__ import annotations

from collections import Counter, defaultdict

from trainconform.conformance.launch.language.prompts import data_rows
from trainconform.conformance.launch.language.runs import finished, within
from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.language_job import JobRun, JobSeen, Sample
from trainconform.contract.policies import Launch
from trainconform.fixtures.sweeps.trial import Violation


def _sizes_by_rollout(run: JobRun) -> list[Counter[str]]:
    sizes: dict[int, Counter[str]] = defaultdict(Counter)
    for sample in run.samples:
        sizes[sample.rollout][sample.group] += 1
    return list(sizes.values())


def _require_whole_groups(run: JobRun) -> None:
    options, rollouts, line = run.options, _sizes_by_rollout(run), run.samples[0].request.line
    size = options.group_size or min(min(sizes.values()) for sizes in rollouts)
    for sizes in rollouts:
        if any(count % size for count in sizes.values()) or sizes.total() < (options.samples_per_rollout or 0):
            groups = plural(options.samples_per_rollout // size, "group") if options.samples_per_rollout else "groups"
            expected = (
                f"{groups} of {size} ({options.flag('group_size')})" if options.group_size else "groups of one size"
            )
            got, evidence = f"groups of {runs(tuple(sizes.values()))}", sorted(sizes.values())
            raise Violation(
                "the groups are not whole", kind="group-sizes", expected=expected, got=got, evidence=evidence, line=line
            )


def _require_distinct_noise(run: JobRun) -> None:
    def violation(kind: str, got: str, sample: Sample) -> Violation:
        summary, expected = "samples share their noise", "a random draw of its own for each"
        return Violation(summary, kind=kind, expected=expected, got=got, line=sample.request.line)

    first_with: dict[object, Sample] = {}
    for sample in run.samples:
        request, row = sample.request, sample.turns[0].row
        if request.decoding.is_greedy:
            raise violation("greedy", "greedy decoding, under which a group is copies of one sample", sample)
        if (other := first_with.setdefault((request.random_state, row, sample.group), sample)) is not sample:
            got = f"ranks {other.request.rank} and {request.rank} draw a prompt's samples from one random state"
            raise violation("shared-noise", got if other.request.rank != request.rank else "a repeated seed", sample)
        if first_with.setdefault((request.random_state, request.rank), sample).request is not request:
            raise violation("repeated-seed", "two requests that start from one state of the generator", sample)


def _require_turns(seen: JobSeen, run: JobRun) -> None:
    def violation(expected: str, got: str) -> Violation:
        summary = "prompts come again before the others have had their turn"
        return Violation(summary, kind="turns", expected=expected, got=got, line=run.samples[0].request.line)

    options, rollouts = run.options, _sizes_by_rollout(run)
    if options.rollouts_per_epoch and options.group_size and seen.declared.policy(Launch).prompt_order != "random":
        first_epoch = sum(rollouts[: options.rollouts_per_epoch], Counter[str]())
        # A job that draws further prompts in place of useless ones runs through its few rows sooner.
        is_as_asked = all(sizes.total() == options.samples_per_rollout for sizes in rollouts)
        if is_as_asked and max(first_epoch.values()) > options.group_size:
            uses = tuple(count // options.group_size for count in first_epoch.values())
            raise violation("each prompt once in an epoch", f"uses by prompt {runs(uses)}")
    prompts_in_data = len({tuple(row.prompt_texts) for row in data_rows(run)})
    never_moves_on = len(rollouts) > 2 and all(sizes.keys() == rollouts[0].keys() for sizes in rollouts)
    if never_moves_on and prompts_in_data > 4 * len(rollouts[0]):
        raise violation("other prompts in each rollout", "the same ones in every rollout")
    ranks_by_group: dict[object, Counter[int]] = defaultdict(Counter)
    for sample in run.samples:
        ranks_by_group[sample.rollout, sample.group][sample.request.rank] += 1
    is_doubled = all(list(ranks.values()) == [options.group_size] * 2 for ranks in ranks_by_group.values())
    if is_doubled and len({group for sizes in rollouts for group in sizes}) > 1:
        raise violation("other prompts on each rank", "a whole group of the same prompts on every rank")


def require_groups(seen: JobSeen) -> None:
    for run in finished(seen):
        with within(seen, run):
            _require_whole_groups(run)
        with within(seen, run):
            _require_distinct_noise(run)
        with within(seen, run):
            _require_turns(seen, run)
