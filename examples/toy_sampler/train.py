"""GRPO on SD3 with LoRA under accelerate. Each rank samples with the model that it trains."""

import argparse
import math
from pathlib import Path

import rewards
import torch
from accelerate import Accelerator
from diffusers import StableDiffusion3Pipeline
from peft import LoraConfig, get_peft_model

parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--prompt-file", type=Path, required=True)
parser.add_argument("--precision", default="no")
for flag, default in {"--iterations": 100, "--prompts": 8, "--samples": 8, "--steps": 10, "--batch": 2}.items():
    parser.add_argument(flag, type=int, default=default)
parser.add_argument("--size", type=int, default=512)
for flag, default in {"--lr": 1e-5, "--noise": 0.7, "--clip": 0.2}.items():
    parser.add_argument(flag, type=float, default=default)
args = parser.parse_args()

accelerator = Accelerator(mixed_precision=args.precision)
rank, ranks, device = accelerator.process_index, accelerator.num_processes, accelerator.device
torch.manual_seed(rank)
pipeline = StableDiffusion3Pipeline.from_pretrained(args.model).to(device)
lora = get_peft_model(pipeline.transformer, LoraConfig(r=4, lora_alpha=8, target_modules=["to_q", "to_v"]))
if accelerator.state.deepspeed_plugin:
    accelerator.state.deepspeed_plugin.deepspeed_config["train_micro_batch_size_per_gpu"] = args.batch
model, optimizer = accelerator.prepare(lora, torch.optim.AdamW(lora.parameters(), lr=args.lr))
pipeline.scheduler.set_timesteps(args.steps, device)
stored_as = {"bf16": torch.bfloat16, "no": torch.float32}[args.precision]


def transition(latents, step, text):
    x, (sigma, next_sigma) = latents.float(), pipeline.scheduler.sigmas[step : step + 2].tolist()
    times = pipeline.scheduler.timesteps[step].expand(len(x))
    v = model(hidden_states=x, timestep=times, return_dict=False, **text)[0]
    variance = args.noise**2 * sigma / (1 - (sigma if step else next_sigma))
    mean = x - (sigma - next_sigma) * (v + variance * (x + (1 - sigma) * v) / (2 * sigma))
    return torch.distributions.Normal(mean, math.sqrt(variance * (sigma - next_sigma)), validate_args=False)


@torch.no_grad()
def sample(prompts):
    embeds, _, pooled, _ = pipeline.encode_prompt(prompts, None, None, do_classifier_free_guidance=False)
    text = {"encoder_hidden_states": embeds, "pooled_projections": pooled}
    shape = len(prompts), lora.config.in_channels, args.size // 8, args.size // 8
    latents, log_probs = [torch.randn(shape, device=device).to(stored_as)], []
    for step in range(args.steps):
        normal = transition(latents[-1], step, text)
        drawn = normal.sample()
        latents.append(drawn.to(stored_as))
        log_probs.append(normal.log_prob(latents[-1]).mean((1, 2, 3)))
    scores = rewards.score(pipeline.vae.decode(latents[-1].float()).sample, prompts)
    return text, latents, log_probs, torch.tensor(scores, device=device)


prompt_set = args.prompt_file.read_text().splitlines()
for iteration in range(args.iterations):
    numbers = range(iteration * args.prompts, (iteration + 1) * args.prompts)
    share = [prompt_set[number % len(prompt_set)] for number in numbers for _ in range(args.samples)][rank::ranks]
    batches = [sample(share[start : start + args.batch]) for start in range(0, len(share), args.batch)]
    scores = accelerator.gather(torch.cat([batch[-1] for batch in batches]))
    groups = scores.view(ranks, -1).T.reshape(args.prompts, args.samples)
    advantages = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-6)
    rank_advantages = advantages.flatten()[rank::ranks].split(args.batch)
    for (text, latents, log_probs, _), advantage in zip(batches, rank_advantages, strict=True):
        for step in range(args.steps):
            log_prob = transition(latents[step], step, text).log_prob(latents[step + 1]).mean((1, 2, 3))
            ratio = torch.exp(log_prob - log_probs[step])
            loss = -torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - args.clip, 1 + args.clip))
            # DeepSpeed takes its step inside the backward pass for which this is set.
            accelerator.sync_gradients = latents is batches[-1][1] and step == args.steps - 1
            accelerator.backward(loss.mean() / (len(batches) * args.steps))
    optimizer.step()
    optimizer.zero_grad()
