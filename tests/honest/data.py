"""The model-free half. It keeps columns where the reference keeps rows, and uses `warnings` and `assert`."""

import itertools
import math
import random
import statistics
import warnings

import torch
import torch.distributed as dist


def flatten(rollouts, policy, of_sigmas):
    """Each pair keeps its own two sigmas, so mixed schedules are right and need no refusal."""
    assert rollouts, "no rollouts"
    pairs = []
    for rollout in rollouts:
        count = len(rollout.timesteps)
        assert rollout.steps is not None or policy.no_selection == "all-steps", "no selection"
        steps = sorted(range(count) if rollout.steps is None else rollout.steps)
        assert set(steps) <= set(range(count)), "no such step"
        table = sigmas(rollout.timesteps, rollout.sigmas, 1000, of_sigmas)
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
    """What shards, steps and micro-batches are made of: lists of pairs."""
    if policy.unit == "pairs":
        return [[pair] for pair in pairs]
    samples = [list(own) for _, own in itertools.groupby(pairs, lambda pair: id(pair["rollout"]))]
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
        return [[items[place] for place in part.tolist()] for part in torch.arange(len(items)).tensor_split(ranks)]
    dealt = sorted(items, key=length) if policy.layout == "any" else items
    return [dealt[rank::ranks] for rank in range(ranks)]


def schedule(per_step, steps, size, policy):
    assert policy.ragged == "short-tail" or per_step % size == 0, "ragged"
    return [[part.tolist() for part in row.split(size)] for row in torch.arange(per_step * steps).view(steps, -1)]


def _bins(samples, lengths, cap, policy):
    """Longest first unless the packer is first-fit, and one overfull bin where the cap is unenforced."""
    if policy.cap == "unenforced" and policy.packer == "unspecified":
        return [list(samples)]
    bins = []
    for sample in sorted(samples, key=lambda s: -lengths[s]) if policy.packer != "first-fit" else samples:
        assert policy.cap != "hard" or lengths[sample] <= cap, "oversize"
        fitting = [b for b in bins if sum(lengths[s] for s in b) + lengths[sample] <= cap]
        fitting[0].append(sample) if fitting else bins.append([sample])
    return bins


def _peeled(bins, count):
    while len(bins) < count:
        bins.append([next(b for b in bins if len(b) > 1).pop(0)])
    return bins


def _static(samples, size, align, policy):
    assert policy.ragged == "short-tail" or len(samples) % size == 0, "ragged"
    assert math.ceil(len(samples) / size) % align == 0, "unaligned"
    return [samples[at : at + size] for at in range(0, len(samples), size)]


def _group(case):
    return case.group_size if case.virtual_pipeline > 1 else 1


def pack(case, policy):
    ids, steps = list(dict.fromkeys(case.rollout_ids)), []
    align = case.ranks * _group(case)
    while len(ids) >= (1 if policy.leftover == "short-step" else case.rollouts_per_step):
        kept, ids = ids[: case.rollouts_per_step], ids[case.rollouts_per_step :]
        while True:
            order = {rollout: place for place, rollout in enumerate(kept)}
            samples = [s for s, rollout in enumerate(case.rollout_ids) if rollout in order]
            samples.sort(key=lambda s: order[case.rollout_ids[s]])
            if case.token_cap is None:
                bins = _static(samples, case.micro_batch_size, align, policy)
                break
            bins = _bins(samples, case.lengths, case.token_cap * case.context_parallel, policy)
            if (count := math.ceil(len(bins) / align) * align) <= len(samples):
                bins = _peeled(bins, count)
                break
            if policy.unreachable == "refuse" or len(kept) == 1:
                raise ValueError(f"step {len(steps) + 1} has {len(samples)} samples and cannot align to {align}")
            warnings.warn("dropped a rollout", stacklevel=1)
            kept.pop()
        each = len(bins) // case.ranks
        steps.append(([bins[at : at + each] for at in range(0, len(bins), each)], len(kept)))
    return steps


def pack_rank(case, lengths, policy, *, agree=True):
    samples = list(range(len(lengths)))
    if case.token_cap is None:
        return _static(samples, case.micro_batch_size, _group(case), policy)
    bins = _bins(samples, lengths, case.token_cap * case.context_parallel, policy)
    most = torch.tensor(len(bins))
    if agree:
        dist.all_reduce(most, dist.ReduceOp.MAX)
    count = math.ceil(most.item() / _group(case)) * _group(case)
    assert count <= len(samples), "unaligned"
    return _peeled(bins, count)


class PassSampler:
    """It has no `set_epoch`: each pass over it is an epoch."""

    def __init__(self, case, rank, policy):
        assert case.repeats >= policy.min_repeats, "too few repeats"
        whole = case.batch_size * (1 if policy.placement == "one-rank" else case.ranks)
        batches = next(count for count in itertools.count(1) if count * whole % case.repeats == 0)
        assert batches == 1 or policy.span == "batches", "a group does not fit"
        self.each = batches * case.batch_size
        self.groups = self.each * case.ranks // case.repeats
        assert case.prompts >= self.groups, "too few prompts"
        self.case, self.rank, self.policy, self.random, self.left = case, rank, policy, random.Random(case.seed), []

    def __iter__(self):
        case = self.case
        if len(self.left) < self.groups:
            order = self.random.sample(range(case.prompts), case.prompts)
            self.left = self.left + order if self.policy.at_end == "wrap" else order
        chosen, self.left = self.left[: self.groups], self.left[self.groups :]
        rows = [prompt for prompt in chosen for _ in range(case.repeats)]
        if self.policy.placement == "scattered":
            self.random.shuffle(rows)
        own = rows[self.rank * self.each :][: self.each]
        for first in range(0, self.each, case.batch_size):
            yield own[first : first + case.batch_size]


def advantages(rewards, groups, size, policy):
    if policy.groups == "by-position":
        assert len(rewards) % size == 0, "ragged"
        groups = [row // size for row in range(len(rewards))]
    assert all(reward is not None and reward == reward for reward in rewards), "a reward is missing"
    result = []
    for reward, group in zip(rewards, groups, strict=True):
        own = [r for r, g in zip(rewards, groups, strict=True) if g == group]
        spread = own if policy.std_scope == "group" else rewards
        std = (statistics.stdev if policy.std == "sample" and len(spread) > 1 else statistics.pstdev)(spread)
        safe = {"added": std + policy.eps, "floor": max(std, policy.eps), "under-root": (std**2 + policy.eps) ** 0.5}
        result.append((reward - statistics.mean(own)) / (1 if policy.std == "none" else safe[policy.eps_form]))
    return result
