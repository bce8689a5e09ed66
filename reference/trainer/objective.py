"""Implements the `objective` contract: one rank's training of a language model, from rewards to optimizer steps.

Unlike `tokens.py`, it computes the advantages itself, and has the options that real recipes combine, such as a KL term,
a critic and a correction for the sampler. The laws compare each step's gradient with the oracle's.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from trainconform.contract.data import Completion, ObjectiveJob
from trainconform.reference.trainer import losses, returns
from trainconform.reference.trainer.rows import Rows, log_probs, outputs, padded


def _train(job: ObjectiveJob, optimizer: torch.optim.Optimizer, rows: Rows, loss_of: Callable[[Rows], Tensor]) -> None:
    """Makes the recipe's passes over the rows. A loss is divided by counts over the whole step, on all ranks."""
    recipe = job.recipe
    for _ in range(recipe.passes):
        for step in rows.split(len(rows.ids) // job.steps):
            totals = torch.tensor([step.mask.sum(), len(step.rollouts.unique())], device=job.device)
            dist.all_reduce(totals)
            tokens, sequences = totals / recipe.context_parallel
            optimizer.zero_grad()
            for batch in step.split(job.micro_batch_size):
                loss = losses.aggregated(loss_of(batch) * batch.is_local, batch, tokens, sequences, recipe)
                # Data parallelism averages the ranks' gradients, where a sum is wanted.
                (loss * dist.get_world_size()).backward()
            optimizer.step()


@torch.no_grad()
def _prepared(job: ObjectiveJob, completions: list[Completion]) -> Rows:
    """Returns the padded completions, with all that is computed once before the first step."""
    recipe, rows = job.recipe, padded(completions, job.device)
    # Context-parallel ranks share a sequence, and take turns at its tokens. `rows.is_local` marks this rank's.
    turns = torch.arange(rows.mask.shape[1], device=job.device).expand_as(rows.mask) % recipe.context_parallel
    rows.is_local = turns == dist.get_rank() % recipe.context_parallel
    recomputed = log_probs(job.model, rows, recipe.temperature)[0]
    rows.old = rows.sampled if recipe.old_log_probs == "sampled" else recomputed
    rows.reference = log_probs(job.reference_model, rows, recipe.temperature)[0]
    rows.values = outputs(job.critic, rows)[..., 0]
    rewards = torch.tensor([completion.reward for completion in completions], device=job.device)
    rows.advantages, rows.returns = returns.estimate(rewards, rows, recipe)
    rows.weights, rows.mask = losses.corrected(rows, recipe)
    # The length of a row is the number of trained tokens in all rows of its rollout.
    rows.length = ((rows.rollouts[:, None] == rows.rollouts) * rows.mask.sum(1)).sum(1)
    return rows


def train(job: ObjectiveJob, completions: list[Completion]) -> None:
    """Trains on any earlier batches and then on this one. Only GAE has a critic, which is trained first."""
    for batch in (*job.earlier, completions):
        rows = _prepared(job, batch)
        if job.recipe.estimator == "gae":
            _train(job, job.critic_optimizer, rows, partial(losses.critic_losses, job.critic, job.recipe))
        _train(job, job.optimizer, rows, partial(losses.actor_losses, job.model, job.recipe))
