"""Implements the `gradient` and `ranks` contracts: one rank's training loop for a diffusion model.

Each pair, which is one denoising step of a sample, is scored again under the current weights, and gets GRPO's clipped
loss. The laws run this loop on a tiny model, and compare the gradient at each optimizer step with the oracle's.
"""

from dataclasses import replace
from typing import Any

import torch

from trainconform.contract.data import Job, Payload, SdeStep, Text
from trainconform.reference.trainer import conditioning, guidance, lora, ranks, sde
from trainconform.reference.trainer.pairs import TrainPair, scheduler_table
from trainconform.reference.trainer.schedule import schedule


def train(job: Job, shard: Payload[TrainPair], kl_beta: float = 0.0, max_grad_norm: float | None = None) -> None:
    """Takes `job.steps` optimizer steps, each on an equal share of this rank's pairs.

    Each micro-batch's loss is divided by the size of the whole step, so the micro-batch size cannot alter the gradient.
    """
    timesteps, sigmas = (table.to(job.device) for table in scheduler_table(shard, job.num_train_timesteps))
    pairs_per_step, extra = divmod(len(shard.pairs), job.steps)
    plan = schedule(pairs_per_step, job.steps, job.micro_batch_size)
    ranks.agree(None if extra else [len(step) for step in plan])
    for step in plan:
        job.optimizer.zero_grad()
        for indices in step:
            batch = [shard.pairs[index] for index in indices]
            losses = _losses(job, batch, timesteps, sigmas, kl_beta)
            (losses.sum() / pairs_per_step).backward()
        if max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(job.model.parameters(), max_grad_norm)
        job.optimizer.step()


def _losses(
    job: Job, batch: list[TrainPair], timesteps: torch.Tensor, sigmas: torch.Tensor, kl_beta: float
) -> torch.Tensor:
    """Returns each pair's clipped loss, plus its weighted KL divergence from the model without LoRA."""
    latent = torch.stack([pair.latent for pair in batch]).to(job.device)
    next_latent = torch.stack([pair.next_latent for pair in batch]).to(job.device)
    old_log_prob = torch.stack([pair.old_log_prob for pair in batch]).to(job.device)
    advantage = torch.tensor([pair.advantage for pair in batch], device=job.device)
    advantage = advantage.clamp(-job.advantage_limit, job.advantage_limit)

    velocity = _guided_velocity(job, batch, latent).float()
    step = SdeStep(timesteps, sigmas, [pair.step for pair in batch], latent, velocity, job.noise_level)
    ratio = torch.exp(sde.log_prob(step, next_latent) - old_log_prob)
    clipped = ratio.clamp(1 - job.clip_range, 1 + job.clip_range)
    losses = -torch.minimum(advantage * ratio, advantage * clipped)
    if not kl_beta:
        return losses
    with torch.no_grad(), lora.switched_off(job.model):
        base = replace(step, velocity=_guided_velocity(job, batch, latent).float())
    return losses + kl_beta * sde.divergence(step, base)


def _guided_velocity(job: Job, batch: list[TrainPair], latent: torch.Tensor) -> torch.Tensor:
    """Predicts each pair's velocity, with classifier-free guidance if the scale is above 1.

    Joint guidance runs the prompts and the negative prompts as one batch of twice the size, and not in two forwards.
    """
    timesteps = torch.stack([pair.timestep for pair in batch]).to(job.device)
    time = conditioning.model_time(batch[0].positive, timesteps, job.num_train_timesteps)
    positives = [pair.positive for pair in batch]
    scale = job.guidance_scale if job.true_cfg_scale is None else job.true_cfg_scale
    if scale <= 1:
        return _forward(job, latent, time, positives)
    negatives = [pair.negative for pair in batch if pair.negative is not None]
    if len(negatives) < len(batch):
        raise ValueError("guidance needs a negative prompt for every sample")
    if job.joint_guidance:
        both = _forward(job, torch.cat([latent, latent]), time.repeat(2), positives + negatives)
        positive, negative = both.chunk(2)
    else:
        positive, negative = _forward(job, latent, time, positives), _forward(job, latent, time, negatives)
    return guidance.combine(positive, negative, job.guidance_scale, job.true_cfg_scale)


def _forward(job: Job, latent: torch.Tensor, time: torch.Tensor, texts: list[Text]) -> torch.Tensor:
    """Runs the model on one text for each row. Rows that all share one text take the cheaper path `expand`."""
    one_sample = all(text is texts[0] for text in texts)
    inputs: dict[str, Any] = conditioning.expand(texts[0], len(texts)) if one_sample else conditioning.collate(texts)
    inputs = {name: _placed(value, job) for name, value in inputs.items()}
    velocity: torch.Tensor = job.model(
        hidden_states=_placed(latent, job), timestep=_placed(time, job), return_dict=False, **inputs
    )[0]
    return velocity


def _placed(value: object, job: Job) -> object:
    """Moves a tensor to the job's device, and casts it to the forward's dtype if it holds floats."""
    if not isinstance(value, torch.Tensor):
        return value
    return value.to(job.device, job.forward_dtype if value.is_floating_point() else value.dtype)
