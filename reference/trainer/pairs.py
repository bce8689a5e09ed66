"""Flattens rollouts into train pairs, each of which is one denoising step of a sample, and splits them among ranks."""

import logging
from typing import TypeVar

import torch

from trainconform.contract.data import Payload, Rollout, Text

logger = logging.getLogger(__name__)
Item = TypeVar("Item")


class TrainPair:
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
    """Returns the timesteps and the sigmas. Without stored sigmas, it derives them and ends them with a 0."""
    if payload.timesteps is None:
        raise ValueError("the payload has no timesteps")
    if payload.sigmas is not None:
        return payload.timesteps, payload.sigmas
    sigmas = payload.timesteps / num_train_timesteps
    return payload.timesteps, sigmas if sigmas[-1] == 0 else torch.nn.functional.pad(sigmas, (0, 1))


def split(payload: Payload[Item], ranks: int) -> list[Payload[Item]]:
    if ranks < 1:
        raise ValueError(f"there must be at least one rank, not {ranks}")
    share, extra = divmod(len(payload.pairs), ranks)
    if share == 0:
        raise ValueError(f"{len(payload.pairs)} pairs cannot feed {ranks} ranks")
    if extra:
        logger.warning("dropping the last %d pairs to give all ranks as many", extra)
    bounds = [(rank * share, (rank + 1) * share) for rank in range(ranks)]
    return [Payload(payload.pairs[start:stop], payload.timesteps, payload.sigmas) for start, stop in bounds]
