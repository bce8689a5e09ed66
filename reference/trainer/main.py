"""Runs a whole diffusion job under torchrun. Each rank samples its own groups, on an engine of its own."""

import pkgutil
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from trainconform.contract.data import Job, Rollout
from trainconform.contract.launches import Request
from trainconform.reference.trainer import loop, lora, pairs, ranks, state
from trainconform.reference.trainer.advantages import advantages

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
_TRAIN_TIMESTEPS = 1000


def _options() -> Namespace:
    parser = ArgumentParser(description=__doc__)
    for flag in ("--model", "--engine"):
        parser.add_argument(flag, required=True)
    for flag in ("--prompt-file", "--save"):
        parser.add_argument(flag, type=Path, required=True)
    for flag in ("--rollouts", "--prompts", "--group-size", "--steps", "--micro-batch-size", "--denoising-steps"):
        parser.add_argument(flag, type=int, required=True)
    for flag in ("--noise-level", "--guidance-scale", "--clip-range", "--advantage-limit", "--learning-rate"):
        parser.add_argument(flag, type=float, required=True)
    for flag in ("--kl-beta", "--weight-decay", "--lora-alpha"):
        parser.add_argument(flag, type=float, default=0.0)
    for flag in ("--lora-rank", "--save-every", "--seed"):
        parser.add_argument(flag, type=int, default=0)
    for flag in ("--true-cfg-scale", "--max-grad-norm"):
        parser.add_argument(flag, type=float)
    parser.add_argument("--sde-steps", type=int, nargs="+", required=True)
    parser.add_argument("--lora-targets", nargs="+")
    parser.add_argument("--precision", choices=list(_DTYPES), default="fp32")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--resume", action="store_true")
    return parser.parse_args()


def _sample(options: Namespace, engine: Any, prompt_set: list[str], number: int) -> list[Rollout]:
    """Samples this rank's groups of one rollout. A group's index in the whole job decides its prompt and its seeds."""
    size, first = options.group_size, number * options.prompts
    samples = []
    own_groups = range(first, first + options.prompts)[dist.get_rank() :: dist.get_world_size()]
    for group in own_groups:
        request = Request(
            prompt=prompt_set[group % len(prompt_set)],
            seeds=[options.seed + group * size + member for member in range(size)],
            denoising_steps=options.denoising_steps,
            sde_steps=options.sde_steps,
            noise_level=options.noise_level,
            guidance_scale=options.guidance_scale,
            true_cfg_scale=options.true_cfg_scale,
        )
        samples += engine.sample(request)
    rewards: list[float | None] = [sample.reward for sample in samples]
    groups = [index // size for index in range(len(samples))]
    for sample, advantage in zip(samples, advantages(rewards, groups), strict=True):
        sample.advantage = advantage
    return samples


def _job(options: Namespace) -> Job:
    """Loads and shards the model, and builds the optimizer. One seed gives all ranks the same LoRA weights."""
    device, dtype = torch.device(options.device), _DTYPES[options.precision]
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    torch.manual_seed(options.seed)
    model = diffusers.DiffusionPipeline.from_pretrained(options.model).transformer
    if options.lora_rank:
        lora.add(model, options.lora_targets, options.lora_rank, options.lora_alpha)
    ranks.shard(model.to(device), mesh, dtype)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return Job(
        model=model,
        optimizer=torch.optim.AdamW(trained, lr=options.learning_rate, weight_decay=options.weight_decay),
        device=device,
        forward_dtype=dtype,
        steps=options.steps,
        micro_batch_size=options.micro_batch_size,
        clip_range=options.clip_range,
        advantage_limit=options.advantage_limit,
        noise_level=options.noise_level,
        guidance_scale=options.guidance_scale,
        true_cfg_scale=options.true_cfg_scale,
        joint_guidance=False,
        num_train_timesteps=_TRAIN_TIMESTEPS,
    )


def main() -> None:
    options = _options()
    dist.init_process_group()
    if options.prompts % dist.get_world_size():
        raise ValueError(f"{options.prompts} prompts do not divide among {dist.get_world_size()} ranks")
    job, engine = _job(options), pkgutil.resolve_name(options.engine)()
    prompt_set = options.prompt_file.read_text(encoding="utf-8").splitlines()
    rollouts_done = state.load(options.save, job.model, job.optimizer) if options.resume else 0
    for number in range(rollouts_done, options.rollouts):
        engine.load(state.changed_weights(job.model))
        shard = pairs.flatten(_sample(options, engine, prompt_set, number))
        loop.train(job, shard, options.kl_beta, options.max_grad_norm)
        if options.save_every and (number + 1) % options.save_every == 0:
            state.save(options.save, job.model, job.optimizer, number + 1)


if __name__ == "__main__":
    main()
