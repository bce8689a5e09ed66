"""A TRL script as people write them: a config in Python, a subclass, LoRA and chat data."""

from datasets import load_dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer


def is_correct(completions, answer, **kwargs):
    return [float(right in completion[-1]["content"]) for completion, right in zip(completions, answer, strict=True)]


def as_a_chat(row):
    system = {"role": "system", "content": "Answer with the number alone."}
    return {"prompt": [system, {"role": "user", "content": row["question"]}]}


class Trainer(GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        self._metrics["train"]["largest_advantage"].append(batch["advantages"].abs().max().item())
        return batch


config = GRPOConfig(
    output_dir="sums",
    per_device_train_batch_size=8,
    gradient_accumulation_steps=4,
    num_generations=8,
    num_iterations=2,
    max_completion_length=512,
    temperature=0.8,
    learning_rate=1e-5,
    beta=0.04,
)
Trainer(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    args=config,
    reward_funcs=is_correct,
    train_dataset=load_dataset("json", data_files="sums.jsonl", split="train").map(as_a_chat),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
).train()
