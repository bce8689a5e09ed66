"""Gathers the weights that `main.py` sends to the sampling engine, and saves and loads its checkpoint.

`launch.weight-sync` judges the former, and `launch.resume` the latter. Each rank saves its own shards of the weights
and of the optimizer, so a job must resume on the same number of ranks.
"""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainconform.reference.trainer import lora


def _whole(shard: Any) -> torch.Tensor:
    whole: torch.Tensor = shard.full_tensor()
    return whole


@torch.no_grad()
def changed_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns the trained weights under the plain model's names, with LoRA merged. All ranks must call it."""
    if not (adapted := lora.layers(model)):
        return {name: _whole(weight) for name, weight in model.named_parameters()}
    return {
        f"{name}.weight": torch.addmm(
            _whole(layer.base_layer.weight),
            _whole(layer.lora_B.weight),
            _whole(layer.lora_A.weight),
            alpha=layer.scaling["default"],
        )
        for name, layer in adapted.items()
    }


def _file(folder: Path) -> Path:
    return folder / f"rank-{dist.get_rank()}.pt"


def save(folder: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer, rollouts_done: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    torch.save({"model": trained, "optimizer": optimizer.state_dict(), "rollouts": rollouts_done}, _file(folder))
    dist.barrier()


def load(folder: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Restores the trained weights and the optimizer, and returns how many rollouts are done."""
    saved = torch.load(_file(folder), weights_only=False)
    model.load_state_dict(saved["model"], strict=False)
    optimizer.load_state_dict(saved["optimizer"])
    return int(saved["rollouts"])
