"""Implements a correct language-model trainer that works unlike the reference.

It shuffles, packs its rows without padding, uses the REINFORCE loss, and sums the gradients over ranks itself.
"""

import random

import torch
import torch.distributed as dist


def _sum_over_ranks(values):
    sums_by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(sums_by_rank, sum(values))
    return sum(sums_by_rank)


def _summed_losses(job, batch):
    rows = [completion.prompt + completion.tokens for completion in batch]
    ids = torch.tensor([token for row in rows for token in row], device=job.device)
    positions = torch.cat([torch.arange(len(row), device=job.device) for row in rows])
    logits = job.model(input_ids=ids[None], position_ids=positions[None]).logits[0]
    negative_log_probs = torch.nn.functional.cross_entropy(logits, ids.roll(-1), reduction="none")
    parts = negative_log_probs.split([len(row) for row in rows])
    return [
        completion.advantage * part[len(completion.prompt) - 1 : -1][completion.mask].sum()
        for completion, part in zip(batch, parts, strict=True)
    ]


def train(job, completions, policy):
    order = random.Random(dist.get_rank()).sample(completions, len(completions))
    generated_tokens = _sum_over_ranks(sum(completion.mask) for completion in order)
    for step in (order[start :: job.steps] for start in range(job.steps)):
        size = job.micro_batch_size
        if policy.ragged == "refuse" and len(step) % size:
            raise ValueError("the micro-batch size must divide the step")
        tokens = _sum_over_ranks(sum(completion.mask) for completion in step)
        sequences = _sum_over_ranks(policy.empty_sequences == "counted" or any(completion.mask) for completion in step)
        loss = 0
        for batch in (step[start : start + size] for start in range(0, len(step), size)):
            batch_tokens = sum(sum(completion.mask) for completion in batch)
            share = len(batch) / len(step) / dist.get_world_size()
            for completion, summed in zip(batch, _summed_losses(job, batch), strict=True):
                per_token = {
                    "step": 1 / tokens,
                    "generation-batch": job.steps / generated_tokens,
                    "micro-batch": share / max(1, batch_tokens),
                }
                weights = {
                    "token-mean": per_token[policy.denominator],
                    "token-sum": 1,
                    "sequence-mean": 1 / max(1, sum(completion.mask)) / sequences,
                    "constant-divisor": 1 / policy.divisor / sequences,
                }
                loss += summed * weights[policy.aggregation]
        loss.backward()
        for parameter in job.model.parameters():
            dist.all_reduce(parameter.grad)
        job.optimizer.step()
        job.optimizer.zero_grad()
