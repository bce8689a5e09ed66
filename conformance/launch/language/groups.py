"""Judges `launch.groups` for a language job: each prompt gets its turn, and a whole group of samples that differ.

GRPO learns only from the differences within a group, so samples that share a random state teach nothing. The suite
chooses the sampled tokens itself, and so compares the random states of the requests and not the completions.
"""

from __future__ import annotations

from collections import Counter, defaultdict

from trainconform.conformance.launch.language.prompts import data_rows
from trainconform.conformance.launch.language.runs import finished, within
from trainconform.contract.cases.fields import plural, runs
from trainconform.contract.language_job import JobRun, JobSeen, Sample
from trainconform.contract.policies import Launch
from trainconform.fixtures.sweeps.trial import Violation


def _sizes_by_rollout(run: JobRun) -> list[Counter[str]]:
    """Returns, for each rollout, how many samples each of its prompts got."""
    sizes: dict[int, Counter[str]] = defaultdict(Counter)
    for sample in run.samples:
        sizes[sample.rollout][sample.group] += 1
    return list(sizes.values())


def _require_whole_groups(run: JobRun) -> None:
    options = run.options
    rollouts = _sizes_by_rollout(run)
    size = options.group_size or min(min(sizes.values()) for sizes in rollouts)
    for sizes in rollouts:
        if any(count % size for count in sizes.values()) or sizes.total() < (options.samples_per_rollout or 0):
            groups = plural(options.samples_per_rollout // size, "group") if options.samples_per_rollout else "groups"
            asked = f"{groups} of {size} ({options.flag('group_size')})"
            raise Violation(
                "the groups are not whole",
                kind="group-sizes",
                expected=asked if options.group_size else "groups of one size",
                got=f"groups of {runs(tuple(sizes.values()))}",
                evidence=sorted(sizes.values()),
                line=run.samples[0].request.line,
            )


def _require_distinct_noise(run: JobRun) -> None:
    """Requires that no two samples of a prompt, and no two requests of a rank, start from one random state."""

    def violation(kind: str, got: str, sample: Sample) -> Violation:
        expected = "a random draw of its own for each"
        return Violation("samples share their noise", kind=kind, expected=expected, got=got, line=sample.request.line)

    first_by_draw: dict[object, Sample] = {}
    first_by_rank: dict[object, Sample] = {}
    for sample in run.samples:
        request = sample.request
        if request.decoding.is_greedy:
            raise violation("greedy", "greedy decoding, under which a group is copies of one sample", sample)
        twin = first_by_draw.setdefault((request.random_state, sample.turns[0].row, sample.group), sample)
        if twin is not sample:
            got = f"ranks {twin.request.rank} and {request.rank} draw a prompt's samples from one random state"
            raise violation("shared-noise", got if twin.request.rank != request.rank else "a repeated seed", sample)
        if first_by_rank.setdefault((request.random_state, request.rank), sample).request is not request:
            raise violation("repeated-seed", "two requests that start from one state of the generator", sample)


def _require_turns(seen: JobSeen, run: JobRun) -> None:
    """Requires that prompts do not repeat within an epoch, from rollout to rollout, or from rank to rank."""

    def violation(expected: str, got: str) -> Violation:
        summary = "prompts come again before the others have had their turn"
        return Violation(summary, kind="turns", expected=expected, got=got, line=run.samples[0].request.line)

    options = run.options
    rollouts = _sizes_by_rollout(run)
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
