"""Works out, for the `packing` laws, which steps a plan must have, what each must keep, and when a packer may refuse.

A packer puts samples of different lengths into micro-batches, here also called bins. Many plans are right, so the
oracle gives these obligations (what is owed) in place of one answer. A step is aligned if its number of micro-batches
is a multiple of `align`, so that every rank runs as many and none is left waiting.
"""

from typing import NamedTuple

from trainconform.contract.cases.samples import PackingCase
from trainconform.contract.policies import Packing
from trainconform.reference.objection import Objection


class StepOwed(NamedTuple):
    rollouts: list[list[int]]
    """The samples of each rollout."""
    keep: int
    """The fewest rollouts that a plan may keep, or 0 if the packer is not required to find a plan for this step."""


class Owed(NamedTuple):
    align: int
    """Each step's number of micro-batches must be a multiple of this."""
    cap: int
    """The most tokens in a micro-batch, or 0 where micro-batches have a fixed number of samples."""
    steps: list[StepOwed]
    least_steps: int
    """The fewest steps that must come back. A short last step that cannot be aligned may be left out."""
    leftover: bool
    """Whether some rollouts fill no whole step."""
    oversize: bool
    """Whether some sample is longer than the cap."""
    may_refuse: bool
    must_refuse: Objection | None


def _round_up(count: int, align: int) -> int:
    """Rounds up to a multiple: 7 with an `align` of 4 gives 8."""
    return -(-count // align) * align


def _first_fit_bin_counts(lengths: list[int], cap: int, align: int) -> list[int]:
    """Returns how many bins first-fit needs for each prefix of the samples. It never revisits a choice.

    Once `align` samples have joined another's bin, splitting can reach any alignment. The rest are then counted as a
    bin each, which changes no answer and keeps a large step linear.
    """
    room: list[int] = []
    counts: list[int] = []
    shortest = min(lengths)
    bins = 0
    for length in lengths:
        if len(counts) - bins >= align:
            return counts + list(range(bins + 1, bins + 1 + len(lengths) - len(counts)))
        position = 0
        for left in room:
            if left >= length:
                break
            position += 1
        else:
            room.append(cap)
            bins += 1
        room[position] -= length
        # Forgetting full bins keeps a step of thousands of samples quick.
        if room[position] < shortest:
            del room[position]
        counts.append(bins)
    return counts


def _bin_count(lengths: list[int], cap: int, align: int, policy: Packing) -> int:
    if policy.packer == "unspecified":
        return len(lengths)
    in_order = lengths if policy.packer == "first-fit" else sorted(lengths, reverse=True)
    return _first_fit_bin_counts(in_order, cap, align)[-1]


def _longest_prefix(case: PackingCase, rollouts: list[list[int]], align: int, cap: int, policy: Packing) -> int:
    """Returns how many of a step's first rollouts can be packed and aligned, or 0 if the policy allows no schedule."""
    lengths = [case.lengths[sample] for rollout in rollouts for sample in rollout]
    samples = len(lengths)
    if policy.planner == "per-rank":
        per_rank = samples // case.ranks
        most_bins = max(
            _bin_count(lengths[start : start + per_rank], cap, align, policy) for start in range(0, samples, per_rank)
        )
        return len(rollouts) if _round_up(most_bins * case.ranks, align) <= samples else 0
    by_prefix = _first_fit_bin_counts(lengths, cap, align) if policy.packer == "first-fit" else None
    for kept in range(len(rollouts), 0, -1):
        bins = by_prefix[samples - 1] if by_prefix else _bin_count(lengths[:samples], cap, align, policy)
        if _round_up(bins, align) <= samples:
            return kept
        if not may_drop(policy):
            break
        samples -= len(rollouts[kept - 1])
    return 0


def _static_objection(samples: int, size: int, case: PackingCase, align: int, policy: Packing) -> Objection | None:
    """Returns why a step cannot be cut into micro-batches of a fixed `size`, if it cannot."""
    shards = case.ranks if policy.planner == "per-rank" else 1
    if samples // shards % size and policy.ragged == "refuse":
        return Objection("ragged-step", "a step that the micro-batch size does not divide")
    if _round_up(samples // shards, size) // size * shards % align:
        return Objection("unaligned", f"a static micro-batch count that is no multiple of {align}")
    return None


def may_drop(policy: Packing) -> bool:
    """Whether the packer may drop a step's last rollouts in order to align it."""
    return policy.unreachable == "drop-trailing" and policy.batching == "dynamic" and policy.planner == "central"


def owed(case: PackingCase, policy: Packing) -> Owed:
    align = case.ranks * (case.group_size if case.virtual_pipeline > 1 else 1)
    cap = (case.token_cap or 0) * case.context_parallel
    by_id: dict[int, list[int]] = {}
    for sample, rollout_id in enumerate(case.rollout_ids):
        by_id.setdefault(rollout_id, []).append(sample)
    rollouts = list(by_id.values())
    per_step = case.rollouts_per_step

    oversize = 0 < cap < max(case.lengths)
    may_refuse = len(rollouts) < per_step or (oversize and policy.cap == "hard")
    steps = []
    must_refuse = None
    smallest = 1 if policy.leftover == "short-step" else per_step
    for start in range(0, len(rollouts) - smallest + 1, per_step):
        step_rollouts = rollouts[start : start + per_step]
        if case.micro_batch_size is None:
            keep = _longest_prefix(case, step_rollouts, align, cap, policy)
        else:
            objection = _static_objection(sum(map(len, step_rollouts)), case.micro_batch_size, case, align, policy)
            keep = 0 if objection else len(step_rollouts)
            if len(step_rollouts) == per_step:
                must_refuse = must_refuse or objection
        may_refuse = may_refuse or not keep
        steps.append(StepOwed(step_rollouts, keep))
    least_steps = sum(step.keep > 0 or len(step.rollouts) == per_step for step in steps)
    leftover = len(rollouts) % per_step > 0
    return Owed(align, cap, steps, least_steps, leftover, oversize, may_refuse, must_refuse)


def example(case: PackingCase, owing: Owed, step: StepOwed, policy: Packing) -> list[list[list[int]]]:
    """Returns one lawful layout of a step, by rank and micro-batch, to show the user that a schedule exists."""
    samples = [sample for rollout in step.rollouts[: step.keep] for sample in rollout]
    room = case.micro_batch_size or owing.cap
    weight = {sample: 1 if case.micro_batch_size else case.lengths[sample] for sample in samples}
    bins: list[list[int]] = []
    if policy.packer == "first-fit-decreasing":
        samples.sort(key=lambda sample: -weight[sample])
    for sample in samples:
        for batch in bins:
            if sum(weight[member] for member in batch) + weight[sample] <= room:
                batch.append(sample)
                break
        else:
            bins.append([sample])
    while len(bins) % owing.align and len(bins) < len(samples):
        bins.append([max(bins, key=len).pop()])
    return [bins[rank :: case.ranks] for rank in range(case.ranks)]
