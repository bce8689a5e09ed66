"""GRPO by hand, on transformers and torch alone. Start it with torchrun."""

import argparse
import copy
from pathlib import Path

import torch
from datasets import load_dataset
from torch import distributed
from transformers import AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--rollouts", type=int, default=500)
parser.add_argument("--prompts", type=int, default=2, help="on each rank")
parser.add_argument("--group-size", type=int, default=4)
parser.add_argument("--max-new-tokens", type=int, default=256)
parser.add_argument("--temperature", type=float, default=0.8)
parser.add_argument("--lr", type=float, default=1e-6)
parser.add_argument("--clip", type=float, default=0.2)
parser.add_argument("--beta", type=float, default=0.04)
parser.add_argument("--max-norm", type=float, default=1.0)
parser.add_argument("--checkpoints", type=Path)
args = parser.parse_args()
PROMPTS, PASSES = args.prompts, 2

distributed.init_process_group()
rank, ranks = distributed.get_rank(), distributed.get_world_size()
device = torch.device("cuda", rank) if torch.cuda.is_available() else torch.device("cpu")
rows = load_dataset("json", data_files="sums.jsonl", split="train")
tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
reference = copy.deepcopy(model)
optimizer, first = torch.optim.AdamW(model.parameters(), args.lr), 0
if args.checkpoints and (args.checkpoints / "last.pt").exists():
    weights, moments, first = torch.load(args.checkpoints / "last.pt")
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
policy = torch.nn.parallel.DistributedDataParallel(model)


def reward(completion, answer):
    return float(answer in completion)


def log_probs(network, ids, attended, width):
    """Returns the log-probs of the last `width` tokens."""
    positions = (attended.cumsum(1) - 1).clamp(min=0)
    logits = network(ids, attention_mask=attended, position_ids=positions, logits_to_keep=width + 1).logits[:, :-1]
    return (logits / args.temperature).log_softmax(2).gather(2, ids[:, -width:, None])[..., 0]


for rollout in range(first, args.rollouts):
    torch.manual_seed(rollout * ranks + rank)
    start = (rollout * ranks + rank) * PROMPTS
    batch = [rows[(start + place) % len(rows)] for place in range(PROMPTS) for _ in range(args.group_size)]
    chats = [[{"role": "user", "content": row["question"]}] for row in batch]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    ).to(device)
    sampling = {"do_sample": True, "temperature": args.temperature, "top_k": 0, "top_p": 1.0}
    ids = model.generate(**prompts, **sampling, max_new_tokens=args.max_new_tokens)
    completions = ids[:, prompts["input_ids"].shape[1] :]
    ends = torch.isin(completions, torch.tensor(model.generation_config.eos_token_id, device=device)).long()
    mask = ends.cumsum(1) - ends == 0
    attended = torch.cat([prompts["attention_mask"], mask], 1)

    texts = tokenizer.batch_decode(completions, skip_special_tokens=True)
    rewards = [reward(text, row["answer"]) for text, row in zip(texts, batch, strict=True)]
    groups = torch.tensor(rewards, device=device).view(PROMPTS, -1)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    with torch.no_grad():
        old, anchor = (log_probs(network, ids, attended, mask.shape[1]) for network in (model, reference))

    for _ in range(PASSES):
        new = log_probs(policy, ids, attended, mask.shape[1])
        ratio = (new - old).exp()
        gain = torch.min(ratio * advantages, ratio.clamp(1 - args.clip, 1 + args.clip) * advantages)
        kl = (anchor - new).exp() - (anchor - new) - 1
        loss = (((args.beta * kl - gain) * mask).sum(1) / mask.sum(1)).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_norm)
        optimizer.step()
    if args.checkpoints and rank == 0:
        args.checkpoints.mkdir(exist_ok=True)
        torch.save((model.state_dict(), optimizer.state_dict(), rollout + 1), args.checkpoints / "last.pt")
