"""A right language-model trainer, unlike the reference: shuffled, packed, REINFORCE, and it sums over ranks itself."""

import random

import torch
import torch.distributed as dist


def _total(values):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, sum(values))
    return sum(everyone)


def _summed_losses(job, batch):
    rows = [own.prompt + own.tokens for own in batch]
    ids = torch.tensor([token for row in rows for token in row], device=job.device)
    positions = torch.cat([torch.arange(len(row), device=job.device) for row in rows])
    logits = job.model(input_ids=ids[None], position_ids=positions[None]).logits[0]
    surprise = torch.nn.functional.cross_entropy(logits, ids.roll(-1), reduction="none")
    parts = surprise.split([len(row) for row in rows])
    return [
        own.advantage * part[len(own.prompt) - 1 : -1][own.mask].sum() for own, part in zip(batch, parts, strict=True)
    ]


def train(job, completions, policy):
    order = random.Random(dist.get_rank()).sample(completions, len(completions))
    generated = _total(sum(own.mask) for own in order)
    for step in (order[at :: job.steps] for at in range(job.steps)):
        size = job.micro_batch_size
        if policy.ragged == "refuse" and len(step) % size:
            raise ValueError("the micro-batch size must divide the step")
        tokens = _total(sum(own.mask) for own in step)
        sequences = _total(policy.empty_sequences == "counted" or any(own.mask) for own in step)
        loss = 0
        for batch in (step[at : at + size] for at in range(0, len(step), size)):
            share = len(batch) / len(step) / dist.get_world_size()
            for own, summed in zip(batch, _summed_losses(job, batch), strict=True):
                per_token = {
                    "step": 1 / tokens,
                    "generation-batch": job.steps / generated,
                    "micro-batch": share / max(1, sum(sum(other.mask) for other in batch)),
                }
                weights = {
                    "token-mean": per_token[policy.denominator],
                    "token-sum": 1,
                    "sequence-mean": 1 / max(1, sum(own.mask)) / sequences,
                    "constant-divisor": 1 / policy.divisor / sequences,
                }
                loss += summed * weights[policy.aggregation]
        loss.backward()
        for parameter in job.model.parameters():
            dist.all_reduce(parameter.grad)
        job.optimizer.step()
        job.optimizer.zero_grad()
