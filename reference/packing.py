"""What a packer owes for an input: which steps exist, what each must keep, and when it may refuse."""

from typing import NamedTuple

from trainconform.contract.cases.samples import PackingCase
from trainconform.contract.policies import Packing
from trainconform.reference.objection import Objection


class StepOwed(NamedTuple):
    rollouts: list[list[int]]
    """The samples of each rollout."""
    keep: int
    """The fewest rollouts that a schedule may keep. 0 where no schedule is owed."""


class Owed(NamedTuple):
    align: int
    cap: int
    steps: list[StepOwed]
    least_steps: int
    """A short last step that cannot be aligned may be left out."""
    leftover: bool
    """Whether some rollouts fill no whole step."""
    oversize: bool
    may_refuse: bool
    must_refuse: Objection | None


def _round_up(count: int, align: int) -> int:
    return -(-count // align) * align


def _bins_after_each(lengths: list[int], cap: int, align: int) -> list[int]:
    """First-fit never revisits a choice, so one pass gives the count of bins for every prefix.

    Once `align` samples have joined another's bin, splitting can reach any alignment. The rest are then
    counted as a bin each, which changes no answer and keeps a large step linear.
    """
    room: list[int] = []
    counts: list[int] = []
    shortest, bins = min(lengths), 0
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


def _bins(lengths: list[int], cap: int, align: int, policy: Packing) -> int:
    if policy.packer == "unspecified":
        return len(lengths)
    return _bins_after_each(sorted(lengths, reverse=True) if policy.packer != "first-fit" else lengths, cap, align)[-1]


def _longest_prefix(case: PackingCase, rollouts: list[list[int]], align: int, cap: int, policy: Packing) -> int:
    lengths = [case.lengths[sample] for rollout in rollouts for sample in rollout]
    samples = len(lengths)
    if policy.planner == "per-rank":
        each = samples // case.ranks
        most = max(_bins(lengths[at : at + each], cap, align, policy) for at in range(0, samples, each))
        return len(rollouts) if _round_up(most * case.ranks, align) <= samples else 0
    by_prefix = _bins_after_each(lengths, cap, align) if policy.packer == "first-fit" else None
    for kept in range(len(rollouts), 0, -1):
        bins = by_prefix[samples - 1] if by_prefix else _bins(lengths[:samples], cap, align, policy)
        if _round_up(bins, align) <= samples:
            return kept
        if not may_drop(policy):
            break
        samples -= len(rollouts[kept - 1])
    return 0


def _static_objection(samples: int, size: int, case: PackingCase, align: int, policy: Packing) -> Objection | None:
    shards = case.ranks if policy.planner == "per-rank" else 1
    if samples // shards % size and policy.ragged == "refuse":
        return Objection("ragged-step", "a step that the micro-batch size does not divide")
    if _round_up(samples // shards, size) // size * shards % align:
        return Objection("unaligned", f"a static micro-batch count that is no multiple of {align}")
    return None


def may_drop(policy: Packing) -> bool:
    return policy.unreachable == "drop-trailing" and policy.batching == "dynamic" and policy.planner == "central"


def owed(case: PackingCase, policy: Packing) -> Owed:
    align = case.ranks * (case.group_size if case.virtual_pipeline > 1 else 1)
    cap = (case.token_cap or 0) * case.context_parallel
    by_id: dict[int, list[int]] = {}
    for sample, rollout_id in enumerate(case.rollout_ids):
        by_id.setdefault(rollout_id, []).append(sample)
    rollouts, per_step = list(by_id.values()), case.rollouts_per_step

    oversize = 0 < cap < max(case.lengths)
    may_refuse = len(rollouts) < per_step or (oversize and policy.cap == "hard")
    steps, must_refuse = [], None
    smallest = 1 if policy.leftover == "short-step" else per_step
    for start in range(0, len(rollouts) - smallest + 1, per_step):
        own = rollouts[start : start + per_step]
        if case.micro_batch_size is None:
            keep = _longest_prefix(case, own, align, cap, policy)
        else:
            objection = _static_objection(sum(map(len, own)), case.micro_batch_size, case, align, policy)
            keep = 0 if objection else len(own)
            must_refuse = must_refuse or (objection if len(own) == per_step else None)
        may_refuse = may_refuse or not keep
        steps.append(StepOwed(own, keep))
    least_steps = sum(step.keep > 0 or len(step.rollouts) == per_step for step in steps)
    return Owed(align, cap, steps, least_steps, len(rollouts) % per_step > 0, oversize, may_refuse, must_refuse)


def example(case: PackingCase, owing: Owed, step: StepOwed, policy: Packing) -> list[list[list[int]]]:
    """One lawful layout of a step, by rank and micro-batch, to show that a schedule exists."""
    samples = [sample for rollout in step.rollouts[: step.keep] for sample in rollout]
    room = case.micro_batch_size or owing.cap
    weight = {sample: 1 if case.micro_batch_size else case.lengths[sample] for sample in samples}
    bins: list[list[int]] = []
    for sample in sorted(samples, key=lambda s: -weight[s]) if policy.packer == "first-fit-decreasing" else samples:
        home = next((b for b in bins if sum(weight[s] for s in b) + weight[sample] <= room), None)
        if home is None:
            bins.append(home := [])
        home.append(sample)
    while len(bins) % owing.align and len(bins) < len(samples):
        bins.append([max(bins, key=len).pop()])
    return [bins[rank :: case.ranks] for rank in range(case.ranks)]
