"""Implements the honest trainer's pairs, shards, micro-batches, prompts and advantages, which need no model.

Unlike the reference trainer, it refuses input with `assert` and announces drops with `warnings`.
"""

import itertools
import math
import random
import statistics
import warnings

import torch
import torch.distributed as dist


def flatten(rollouts, policy, sigmas_policy):
    """Each pair keeps its own two sigmas, so mixed schedules are right and need no refusal."""
    assert rollouts, "no rollouts"
    pairs = []
    for rollout in rollouts:
        count = len(rollout.timesteps)
        assert rollout.steps is not None or policy.no_selection == "all-steps", "no selection"
        steps = sorted(range(count) if rollout.steps is None else rollout.steps)
        assert set(steps) <= set(range(count)), "no such step"
        table = sigmas(rollout.timesteps, rollout.sigmas, 1000, sigmas_policy)
        pairs += [{"rollout": rollout, "step": step, "table": table} for step in steps]
    assert pairs, "no pairs"
    return pairs


def sigmas(timesteps, stored, scale, policy):
    assert timesteps is not None, "no timesteps"
    assert stored is not None or policy.absent == "fallback", "no sigmas"
    if stored is None or policy.source == "timesteps":
        return torch.cat([timesteps[timesteps > 0] * (1 / scale), torch.zeros(1)])
    return stored


def units(pairs, policy):
    """Returns the lists of pairs that stay together in shards, steps and micro-batches: single pairs, or samples."""
    if policy.unit == "pairs":
        return [[pair] for pair in pairs]
    samples = [list(sample_pairs) for _, sample_pairs in itertools.groupby(pairs, lambda pair: id(pair["rollout"]))]
    assert len(set(map(len, samples))) == 1, "samples of unequal step counts"
    return samples


def split(items, ranks, policy, length):
    assert ranks > 0 and len(items) >= (1 if policy.remainder == "pad" else ranks), "too few pairs"
    extra = len(items) % ranks
    assert not extra or policy.remainder != "refuse", "uneven"
    if extra and policy.remainder == "drop":
        warnings.warn(f"{extra} pairs dropped", stacklevel=2)
        items = items[:-extra]
    if extra and policy.remainder == "pad":
        items = list(itertools.islice(itertools.cycle(items), len(items) + ranks - extra))
    if policy.layout == "contiguous":
        return [[items[index] for index in part.tolist()] for part in torch.arange(len(items)).tensor_split(ranks)]
    dealt = sorted(items, key=length) if policy.layout == "any" else items
    return [dealt[rank::ranks] for rank in range(ranks)]


def schedule(per_step, steps, size, policy):
    assert policy.ragged == "short-tail" or per_step % size == 0, "ragged"
    return [[part.tolist() for part in row.split(size)] for row in torch.arange(per_step * steps).view(steps, -1)]


def _bins(samples, lengths, cap, policy):
    """Packs the longest sample first unless the packer is first-fit, or all into one bin if the cap is unenforced."""
    if policy.cap == "unenforced" and policy.packer == "unspecified":
        return [list(samples)]
    if policy.packer != "first-fit":
        samples = sorted(samples, key=lambda sample: -lengths[sample])
    bins = []
    for sample in samples:
        assert policy.cap != "hard" or lengths[sample] <= cap, "oversize"
        fitting = [members for members in bins if sum(lengths[index] for index in [*members, sample]) <= cap]
        if fitting:
            fitting[0].append(sample)
        else:
            bins.append([sample])
    return bins


def _split_until(bins, count):
    """Moves single samples into bins of their own until there are `count` bins."""
    while len(bins) < count:
        bins.append([next(members for members in bins if len(members) > 1).pop(0)])
    return bins


def _static(samples, size, align, policy):
    assert policy.ragged == "short-tail" or len(samples) % size == 0, "ragged"
    assert math.ceil(len(samples) / size) % align == 0, "unaligned"
    return [samples[start : start + size] for start in range(0, len(samples), size)]


def _pipeline_group_size(case):
    return case.group_size if case.virtual_pipeline > 1 else 1


def pack(case, policy):
    ids, steps = list(dict.fromkeys(case.rollout_ids)), []
    align = case.ranks * _pipeline_group_size(case)
    while len(ids) >= (1 if policy.leftover == "short-step" else case.rollouts_per_step):
        kept, ids = ids[: case.rollouts_per_step], ids[case.rollouts_per_step :]
        while True:
            order = {rollout: position for position, rollout in enumerate(kept)}
            samples = [sample for sample, rollout in enumerate(case.rollout_ids) if rollout in order]
            samples.sort(key=lambda sample: order[case.rollout_ids[sample]])
            if case.token_cap is None:
                bins = _static(samples, case.micro_batch_size, align, policy)
                break
            bins = _bins(samples, case.lengths, case.token_cap * case.context_parallel, policy)
            if (count := math.ceil(len(bins) / align) * align) <= len(samples):
                bins = _split_until(bins, count)
                break
            if policy.unreachable == "refuse" or len(kept) == 1:
                raise ValueError(f"step {len(steps) + 1} has {len(samples)} samples and cannot align to {align}")
            warnings.warn("dropped a rollout", stacklevel=1)
            kept.pop()
        per_rank = len(bins) // case.ranks
        steps.append(([bins[start : start + per_rank] for start in range(0, len(bins), per_rank)], len(kept)))
    return steps


def pack_rank(case, lengths, policy, *, agree=True):
    samples = list(range(len(lengths)))
    if case.token_cap is None:
        return _static(samples, case.micro_batch_size, _pipeline_group_size(case), policy)
    bins = _bins(samples, lengths, case.token_cap * case.context_parallel, policy)
    most = torch.tensor(len(bins))
    if agree:
        dist.all_reduce(most, dist.ReduceOp.MAX)
    count = math.ceil(most.item() / _pipeline_group_size(case)) * _pipeline_group_size(case)
    assert count <= len(samples), "unaligned"
    return _split_until(bins, count)


class PassSampler:
    """Samples prompts without `set_epoch`, so that each pass over the sampler is an epoch."""

    def __init__(self, case, rank, policy):
        assert case.repeats >= policy.min_repeats, "too few repeats"
        rows_sharing_groups = case.batch_size * (1 if policy.placement == "one-rank" else case.ranks)
        batches = next(count for count in itertools.count(1) if count * rows_sharing_groups % case.repeats == 0)
        assert batches == 1 or policy.span == "batches", "a group does not fit"
        self.rows_per_rank = batches * case.batch_size
        self.groups = self.rows_per_rank * case.ranks // case.repeats
        assert case.prompts >= self.groups, "too few prompts"
        self.case, self.rank, self.policy = case, rank, policy
        self.random = random.Random(case.seed)
        # These prompts of the current shuffle have not been drawn yet.
        self.left = []

    def __iter__(self):
        case = self.case
        if len(self.left) < self.groups:
            order = self.random.sample(range(case.prompts), case.prompts)
            self.left = self.left + order if self.policy.at_end == "wrap" else order
        chosen, self.left = self.left[: self.groups], self.left[self.groups :]
        rows = [prompt for prompt in chosen for _ in range(case.repeats)]
        if self.policy.placement == "scattered":
            self.random.shuffle(rows)
        share = rows[self.rank * self.rows_per_rank :][: self.rows_per_rank]
        for first in range(0, self.rows_per_rank, case.batch_size):
            yield share[first : first + case.batch_size]


def advantages(rewards, groups, size, policy):
    if policy.groups == "by-position":
        assert len(rewards) % size == 0, "ragged"
        groups = [row // size for row in range(len(rewards))]
    assert all(reward is not None and not math.isnan(reward) for reward in rewards), "a reward is missing"
    result = []
    for reward, group in zip(rewards, groups, strict=True):
        group_rewards = [value for value, label in zip(rewards, groups, strict=True) if label == group]
        spread = group_rewards if policy.std_scope == "group" else rewards
        std = (statistics.stdev if policy.std == "sample" and len(spread) > 1 else statistics.pstdev)(spread)
        divisors = {
            "added": std + policy.eps,
            "floor": max(std, policy.eps),
            "under-root": (std**2 + policy.eps) ** 0.5,
        }
        result.append(
            (reward - statistics.mean(group_rewards)) / (1 if policy.std == "none" else divisors[policy.eps_form])
        )
    return result
