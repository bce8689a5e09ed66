"""Implements the `flatten`, `sigmas` and `split` contracts, which prepare a diffusion model's samples for training.

Sampling an image takes many denoising steps, and GRPO treats each as an action with a log-probability of its own. The
unit of training is therefore one such step. It is called a train pair, because it holds the latent before the step and
the latent after it. This file cuts sampled trajectories (rollouts) into pairs, finds the noise levels at which they
were sampled, and deals the pairs to the ranks.
"""

import logging
from typing import TypeVar

import torch

from trainconform.contract.data import Payload, Rollout, Text

logger = logging.getLogger(__name__)
Item = TypeVar("Item")


class TrainPair:
    """One denoising step of one sample, with all that its loss needs.

    `positive` holds the embeddings of the sample's prompt. `negative` holds those of its negative prompt, which only
    classifier-free guidance needs. `old_log_prob` is the log-probability that the sampler gave this step.
    """

    def __init__(self, rollout: Rollout, step: int) -> None:
        self.step = step
        self.latent = rollout.latents[step]
        self.next_latent = rollout.latents[step + 1]
        self.timestep = rollout.timesteps[step]
        self.old_log_prob = rollout.log_probs[step]
        self.advantage = rollout.advantage
        self.reward = rollout.reward
        self.sample_index = rollout.index
        self.positive: Text = rollout.positive
        self.negative: Text | None = rollout.negative


def _same(first: torch.Tensor | None, second: torch.Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    return torch.equal(first, second)


def flatten(rollouts: list[Rollout]) -> Payload[TrainPair]:
    """Returns a pair for each step that a rollout selects for training, in the order of the rollouts.

    The result has one noise schedule for all pairs, so rollouts whose schedules differ are refused.
    """
    if not rollouts:
        raise ValueError("the batch has no rollouts")
    first = rollouts[0]
    pairs = []
    for position, rollout in enumerate(rollouts):
        if not (_same(rollout.timesteps, first.timesteps) and _same(rollout.sigmas, first.sigmas)):
            raise ValueError(f"rollout {position} has another schedule than rollout 0")
        if rollout.steps is None:
            raise ValueError(f"rollout {position} selects no SDE steps")
        for step in rollout.steps:
            if not 0 <= step < len(rollout.timesteps):
                raise ValueError(f"rollout {position} selects step {step}, which it does not have")
            pairs.append(TrainPair(rollout, step))
    if not pairs:
        raise ValueError("the batch yields no train pair")
    return Payload(pairs, first.timesteps, first.sigmas)


def scheduler_table(payload: Payload[Item], num_train_timesteps: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the noise schedule for training: the timestep and the noise level (sigma) of each denoising step.

    Sigmas that the sampler stored are used as they are, and otherwise they are the timesteps scaled to [0, 1]. Step i
    goes from sigma i to sigma i + 1, so the last step needs one more: a final 0, which stands for the clean image.
    """
    if payload.timesteps is None:
        raise ValueError("the payload has no timesteps")
    if payload.sigmas is not None:
        return payload.timesteps, payload.sigmas
    sigmas = payload.timesteps / num_train_timesteps
    return payload.timesteps, sigmas if sigmas[-1] == 0 else torch.nn.functional.pad(sigmas, (0, 1))


def split(payload: Payload[Item], ranks: int) -> list[Payload[Item]]:
    """Gives each rank an equal block of consecutive pairs, with the schedule.

    A remainder is dropped with a warning, because a rank with more pairs could run more collectives and hang the job.
    """
    if ranks < 1:
        raise ValueError(f"there must be at least one rank, not {ranks}")
    share, extra = divmod(len(payload.pairs), ranks)
    if share == 0:
        raise ValueError(f"{len(payload.pairs)} pairs cannot feed {ranks} ranks")
    if extra:
        logger.warning("dropping the last %d pairs to give all ranks as many", extra)
    bounds = [(rank * share, (rank + 1) * share) for rank in range(ranks)]
    return [Payload(payload.pairs[start:stop], payload.timesteps, payload.sigmas) for start, stop in bounds]
