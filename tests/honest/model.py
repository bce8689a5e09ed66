"""Implements the honest trainer's conditioning, guidance, SDE step and training loop, which use the model."""

import math
import random
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.honest import data


class Habits(NamedTuple):
    """Chooses among correct ways of computing that round differently. The tolerances must allow for each."""

    backwards: bool = True
    """If set, the trainer goes through a step's pairs from the last to the first."""
    own_size: int | None = None
    """If set, each micro-batch is cut further into parts of this size."""
    math_attention: bool = False
    padding: float = 3.0
    sde_dtype: torch.dtype = torch.float64


def collate(texts, habits):
    assert len({text.image_shape for text in texts}) == 1, "mixed shapes"
    width, first = max(len(text.embeds) for text in texts), texts[0].embeds
    embeds = first.new_full((len(texts), width, first.shape[1]), habits.padding)
    mask = first.new_zeros((len(texts), width), dtype=torch.long)
    for row, text in enumerate(texts):
        embeds[row, : len(text.embeds)], mask[row, : text.length] = text.embeds, 1
    shapes = [[text.image_shape] for text in texts]
    return {"encoder_hidden_states": embeds, "encoder_hidden_states_mask": mask, "img_shapes": shapes}


def combine(positive, negative, guidance_scale, true_cfg_scale, policy):
    scale = guidance_scale if true_cfg_scale is None else true_cfg_scale
    if policy.counts_from == "positive":
        scale += 1
    out = scale * positive + (1 - scale) * negative
    if policy.rescale == "always" or (policy.rescale == "true-cfg" and (true_cfg_scale or 0) > 1):
        out = out * positive.norm(dim=-1, keepdim=True) / out.norm(dim=-1, keepdim=True).clamp(min=1e-20)
    return out


def log_prob(x, v, y, table, step, noise_level, policy, habits):
    """Scores one row's step from latent `x` to `y` under velocity `v`, writing the mean as a·x + b·v."""
    if policy.inputs == "any":
        x, v, y = (tensor.to(habits.sde_dtype) for tensor in (x, v, y))
    sigma, next_sigma = table[step].item(), table[step + 1].item()
    if policy.kernel == "cps":
        keep = next_sigma * math.cos(noise_level * math.pi / 2)
        return -(y - (1 - next_sigma + keep) * x - (keep * (1 - sigma) - sigma * (1 - next_sigma)) * v).pow(2).mean()
    diffusion_squared = noise_level**2 * (
        1 if policy.kernel == "dance" else sigma / (1 - (sigma if sigma < 1 else table[1].item()))
    )
    pull, variance = diffusion_squared / (2 * sigma) * (next_sigma - sigma), diffusion_squared * (sigma - next_sigma)
    mean = (1 + pull) * x + (next_sigma - sigma + pull * (1 - sigma)) * v
    if policy.variance == "out":
        return -(y - mean).pow(2).mean()
    constant = -0.5 * math.log(2 * math.pi * variance) if policy.constant == "in" else 0
    return (constant - (y - mean).pow(2) / (2 * variance)).mean()


def _velocity(job, pairs, policy, habits):
    def forward(sides):
        rows = [(pair, getattr(pair["rollout"], side)) for side in sides for pair in pairs]
        inputs = collate([text for _, text in rows], habits)
        inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"].to(job.forward_dtype)
        latents = torch.stack([pair["rollout"].latents[pair["step"]] for pair, _ in rows]).to(job.forward_dtype)
        times = torch.stack([pair["rollout"].timesteps[pair["step"]] for pair, _ in rows]) * 0.001
        with sdpa_kernel(SDPBackend.MATH) if habits.math_attention else nullcontext():
            out = job.model(latents, timestep=times.to(job.forward_dtype), **inputs).sample
        return dict(zip(sides, out.split(len(pairs)), strict=True))

    scale = job.guidance_scale if job.true_cfg_scale is None else job.true_cfg_scale
    if policy.guides_above == "never" or scale <= policy.guides_above or scale == 1:
        return forward(["positive"])["positive"]
    if job.joint_guidance:
        sides = forward(["negative", "positive"] if policy.joint_order == "neg-pos" else ["positive", "negative"])
    else:
        sides = forward(["negative"]) | forward(["positive"])
    return combine(sides["positive"], sides["negative"], job.guidance_scale, job.true_cfg_scale, policy)


def _loss(job, pair, v, policy, habits):
    rollout, step = pair["rollout"], pair["step"]
    x, y = rollout.latents[step : step + 2]
    if policy.inputs == "fp32":
        v = v.float()
    ratio = (log_prob(x, v, y, pair["table"], step, job.noise_level, policy, habits) - rollout.log_probs[step]).exp()
    advantage = math.copysign(min(abs(rollout.advantage), job.advantage_limit), rollout.advantage)
    bounded = ratio.clamp(max=1 + job.clip_range) if advantage > 0 else ratio.clamp(min=1 - job.clip_range)
    return -advantage * bounded


class Actor:
    """Lives across rollouts. It sums the losses and divides the gradients at the end, and has no count guard."""

    def __init__(self, policies, habits):
        self.policies, self.habits = policies, habits
        self.random = random.Random(dist.get_rank())

    def train(self, job, units):
        assert len(units) % job.steps == 0, "uneven steps"
        if self.policies["gradient"].order == "any":
            units = self.random.sample(units, len(units))
        for step in data.schedule(len(units) // job.steps, job.steps, job.micro_batch_size, self.policies["schedule"]):
            size = self.habits.own_size or job.micro_batch_size
            parts = [
                [units[index] for index in batch[first:][:size]]
                for batch in step
                for first in range(0, len(batch), size)
            ]
            # Samples go through the model one denoising step at a time.
            batches = [column for part in parts for column in zip(*part, strict=True)]
            self._step(job, [batch[::-1] for batch in batches[::-1]] if self.habits.backwards else batches)

    def _step(self, job, batches):
        counts = [(len(batches), sum(map(len, batches)))] * dist.get_world_size()
        if self.policies["split"].remainder == "uneven":
            dist.all_gather_object(counts, counts[0])
        for batch in batches:
            self._summed_loss(job, batch).backward()
        # A rank with a smaller shard runs dummy micro-batches, so that all ranks make the same collectives.
        for _ in range(max(counts)[0] - len(batches)):
            (0 * self._summed_loss(job, batches[0])).backward()
        for parameter in job.model.parameters():
            if parameter.grad is not None:
                parameter.grad /= sum(pairs for _, pairs in counts) / len(counts)
        job.optimizer.step()
        job.optimizer.zero_grad()

    def _summed_loss(self, job, batch):
        rows = zip(batch, _velocity(job, batch, self.policies["guidance"], self.habits), strict=True)
        return sum(_loss(job, pair, v, self.policies["sde"], self.habits) for pair, v in rows)


def shard(model, mesh):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=mesh)
