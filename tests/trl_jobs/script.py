"""Trains with TRL. The command line chooses the trainer and config: train.py TRAINER [FIELD=VALUE ...]."""

import sys

import trl
import variants
import yaml
from datasets import Dataset
from peft import LoraConfig, PeftModel
from PIL import Image
from transformers import AutoModelForCausalLM, AutoProcessor

name, *pairs = sys.argv[1:]
given = {key: yaml.safe_load(value) for key, value in (pair.split("=", 1) for pair in pairs)}
model, repeats, has_images = given.pop("model", "./model"), given.pop("repeats", 1), given.pop("images", False)


def is_correct(completions, answer, **kwargs):
    return [float(right in str(completion)) for completion, right in zip(completions, answer, strict=True)]


def brevity(completions, **kwargs):
    return [-len(str(completion)) / 100 for completion in completions]


def add(first: int, second: int) -> int:
    """Adds two numbers.

    Args:
        first: The first number.
        second: The second number.
    """
    return first + second


def row(number):
    prompt = [{"role": "user", "content": f"What is {number}{' + 1' * (number % 4)}?"}]
    images = {"image": Image.new("RGB", (40, 30), (6 * number, 255 - 6 * number, 90 * (number % 3)))}
    return {"prompt": prompt, "answer": str(number + number % 4), **(images if has_images else {})}


extras = {"tools": [add]} if given.pop("tools", False) else {}
if rank := given.pop("lora", 0):
    extras["peft_config"] = LoraConfig(r=rank, target_modules=["q_proj", "v_proj"])
if side := given.pop("padding_side", None):
    extras["processing_class"] = AutoProcessor.from_pretrained(model, padding_side=side)
if adapter := given.pop("adapter", None):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), adapter, is_trainable=True)
if "eval_strategy" in given:
    extras["eval_dataset"] = Dataset.from_list([row(number) for number in range(40, 60)])
sizes = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4, "num_generations": 4}
config = (trl.RLOOConfig if "RLOO" in name else trl.GRPOConfig)("out", **(sizes | given))
(getattr(variants, name, None) or getattr(trl, name))(
    model=model,
    args=config,
    reward_funcs=[is_correct, brevity],
    train_dataset=Dataset.from_list([row(number) for number in range(40) for _ in range(repeats)]),
    **extras,
).train()
