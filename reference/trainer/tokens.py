"""The training loop of a language model on one rank: the mean over a step's tokens, on all ranks."""

import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence

from trainconform.contract.data import Completion, TokenJob

_CLIP_RANGE = 0.2


def train(job: TokenJob, completions: list[Completion]) -> None:
    per_step = len(completions) // job.steps
    for first in range(0, len(completions), per_step):
        step = completions[first : first + per_step]
        tokens = torch.tensor(sum(sum(own.mask) for own in step), device=job.device)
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
    ids = _padded([own.prompt + own.tokens for own in batch], job)
    mask = _padded([[0] * len(own.prompt) + list(map(int, own.mask)) for own in batch], job)
    old_log_probs = _padded([[0.0] * len(own.prompt) + own.log_probs for own in batch], job)
    advantage = _padded([[own.advantage] for own in batch], job)

    logits = job.model(ids, ids != 0).logits[:, :-1]
    log_probs = logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    ratio = torch.exp(log_probs - old_log_probs[:, 1:])
    clipped = ratio.clamp(1 - _CLIP_RANGE, 1 + _CLIP_RANGE)
    return -torch.minimum(advantage * ratio, advantage * clipped), mask[:, 1:]
