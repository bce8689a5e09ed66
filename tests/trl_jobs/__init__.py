"""Writes a user's TRL project: a script, subclasses, the small files of checkpoints, and rows of data."""

import json
import shutil
from pathlib import Path

from PIL import Image

from tests.small_files import gemma3_files, text_files


def _write_rows(file, rows):
    file.write_text("".join(f"{json.dumps(row)}\n" for row in rows), encoding="utf-8")


def lay_out(folder):
    here = Path(__file__).parent
    text_files(folder / "model")
    text_files(folder / "two_ends", end_tokens=2)
    text_files(folder / "experts", "qwen3_moe")
    gemma3_files(folder / "gemma")
    (folder / "adapter").mkdir()
    lora = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 8, "target_modules": ["q_proj", "v_proj"]}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(lora | {"base_model_name_or_path": "./model"}))
    (folder / "parameter_adapter").mkdir()
    lora |= {"target_modules": [], "target_parameters": ["q_proj.weight", "v_proj.weight"]}
    (folder / "parameter_adapter/adapter_config.json").write_text(
        json.dumps(lora | {"base_model_name_or_path": "./model"})
    )
    shutil.copy(here / "script.py", folder / "train.py")
    shutil.copy(here / "variants.py", folder)
    problems = [{"problem": f"What is {n}{' + 1' * (n % 4)}?", "solution": str(n + n % 4)} for n in range(16)]
    for number in range(len(problems)):
        Image.new("RGB", (40, 30), (16 * number, 255 - 16 * number, 90 * (number % 3))).save(folder / f"{number}.png")
    _write_rows(folder / "problems.jsonl", [row | {"messages": []} for row in problems])
    _write_rows(folder / "pictures.jsonl", [row | {"image": f"{n}.png"} for n, row in enumerate(problems)])
    chats = [
        {"prompt": [{"role": "user", "content": f"What is {n}{' + 1' * (n % 4)}?"}], "label": str(n + n % 4)}
        for n in range(60)
    ]
    of_verl = {"data_source": "openai/gsm8k", "extra_info": {"split": "train"}}
    _write_rows(
        folder / "chats.jsonl", [row | of_verl | {"reward_model": {"ground_truth": row["label"]}} for row in chats]
    )
    genes = [{"question": f"Does the gene G{3**n} bind G{n}?", "answer": ["Yes", "No"][n % 2]} for n in range(16)]
    _write_rows(folder / "genes.jsonl", genes)
    return folder
