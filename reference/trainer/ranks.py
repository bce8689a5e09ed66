"""Shards the model with FSDP2, and checks that all ranks will run the same number of micro-batches."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh


def shard(model: torch.nn.Module, mesh: DeviceMesh, forward_dtype: torch.dtype) -> torch.nn.Module:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    precision = MixedPrecisionPolicy(param_dtype=forward_dtype, reduce_dtype=torch.float32)
    for module in [*model.get_submodule("transformer_blocks").children(), model]:
        fully_shard(module, mesh=mesh, mp_policy=precision)
    return model


def objection(counts_by_rank: list[list[int] | None]) -> str | None:
    """Returns why ranks with these micro-batch counts must not start. None stands for a shard that fits no plan."""
    if None in counts_by_rank:
        return f"the pairs of rank {counts_by_rank.index(None)} do not divide into the optimizer steps"
    for rank, counts in enumerate(counts_by_rank):
        if counts != counts_by_rank[0]:
            return f"rank {rank} would run {counts} micro-batches, and rank 0 {counts_by_rank[0]}"
    return None


def agree(counts: list[int] | None) -> None:
    """Every rank refuses or none does: one that refused alone would leave the others waiting."""
    counts_by_rank: list[list[int] | None] = [None] * dist.get_world_size()
    dist.all_gather_object(counts_by_rank, counts)
    if reason := objection(counts_by_rank):
        raise ValueError(reason)
