"""GRPO on SD3 in one process, with a sampling server beside it."""

import argparse
import math
from pathlib import Path

import serving
import torch
from diffusers import DiffusionPipeline


def log_prob(model, sample, step, noise):
    x, y = sample["latents"][step], sample["latents"][step + 1]
    sigma, next_sigma = sample["sigmas"][step : step + 2].tolist()
    text = {"encoder_hidden_states": sample["text"][None], "pooled_projections": sample["pooled"][None]}
    v = model(hidden_states=x[None], timestep=sample["timesteps"][step][None], return_dict=False, **text)[0][0]
    variance = noise**2 * sigma / (1 - (sigma if step else next_sigma))
    mean = x - (sigma - next_sigma) * (v + variance * (x + (1 - sigma) * v) / (2 * sigma))
    return torch.distributions.Normal(mean, math.sqrt(variance * (sigma - next_sigma))).log_prob(y).mean()


parser = argparse.ArgumentParser()
parser.add_argument("--model", required=True)
parser.add_argument("--prompt-file", type=Path, required=True)
parser.add_argument("--log-dir")
for flag, default in {"--iterations": 100, "--prompts": 8, "--samples": 8, "--steps": 10}.items():
    parser.add_argument(flag, type=int, default=default)
for flag, default in {"--lr": 1e-5, "--noise": 0.7, "--clip": 0.2}.items():
    parser.add_argument(flag, type=float, default=default)
args = parser.parse_args()

model = DiffusionPipeline.from_pretrained(args.model).transformer
optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
prompts, server = args.prompt_file.read_text().splitlines(), serving.Client()
for iteration in range(args.iterations):
    server.push(dict(model.named_parameters()))
    optimizer.zero_grad()
    numbers = range(iteration * args.prompts, (iteration + 1) * args.prompts)
    seeds = {number: range(number * args.samples, (number + 1) * args.samples) for number in numbers}
    groups = [server.generate(prompts[n % len(prompts)], list(seeds[n]), args.steps, args.noise) for n in numbers]
    for group in groups:
        rewards = torch.tensor([sample["reward"] for sample in group])
        for sample, advantage in zip(group, (rewards - rewards.mean()) / (rewards.std() + 1e-6), strict=True):
            for step in range(args.steps):
                ratio = (log_prob(model, sample, step, args.noise) - sample["log_probs"][step]).exp()
                loss = -torch.minimum(advantage * ratio, advantage * ratio.clamp(1 - args.clip, 1 + args.clip))
                (loss / (args.prompts * args.samples * args.steps)).backward()
    optimizer.step()
