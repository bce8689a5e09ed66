"""Implements the `tokens` contract: one rank's training of a language model, from advantages that are given.

That contract asks only what the token losses are divided by. Here it is the number of trained tokens in the whole step,
on all ranks, so that neither the micro-batch size nor the number of ranks changes the gradient.
"""

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

from trainconform.contract.data import Completion, TokenJob

_CLIP_RANGE = 0.2


def train(job: TokenJob, completions: list[Completion]) -> None:
    per_step = len(completions) // job.steps
    for first in range(0, len(completions), per_step):
        step = completions[first : first + per_step]
        tokens = torch.tensor(sum(sum(completion.mask) for completion in step), device=job.device)
        dist.all_reduce(tokens)
        # Data parallelism averages the ranks' gradients, where a sum is wanted.
        scale = dist.get_world_size() / tokens
        job.optimizer.zero_grad()
        for start in range(0, per_step, job.micro_batch_size):
            losses, mask = _losses(job, step[start : start + job.micro_batch_size])
            ((losses * mask).sum() * scale).backward()
        job.optimizer.step()


def _padded(rows: list[list[float]] | list[list[int]], job: TokenJob) -> torch.Tensor:
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(job.device)


def _losses(job: TokenJob, batch: list[Completion]) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns PPO's clipped loss at each position, and the mask of the positions that are trained on."""
    ids = _padded([completion.prompt + completion.tokens for completion in batch], job)
    mask = _padded([[0] * len(completion.prompt) + list(map(int, completion.mask)) for completion in batch], job)
    old_log_probs = _padded([[0.0] * len(completion.prompt) + completion.log_probs for completion in batch], job)
    advantage = _padded([[completion.advantage] for completion in batch], job)

    logits = job.model(ids, ids != 0).logits[:, :-1]
    log_probs = logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    ratio = torch.exp(log_probs - old_log_probs[:, 1:])
    clipped = ratio.clamp(1 - _CLIP_RANGE, 1 + _CLIP_RANGE)
    return -torch.minimum(advantage * ratio, advantage * clipped), mask[:, 1:]
