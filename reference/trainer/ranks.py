"""Implements what the `ranks` contract adds to the training loop: FSDP2, and a guard against unequal work.

Under FSDP2 every micro-batch runs collectives, so the job would hang if one rank ran more micro-batches than another.
The ranks therefore compare their counts before they start.
"""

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
    """Returns why the ranks must not start, or None if they may.

    Each rank's entry has its number of micro-batches in each step, or is None if its pairs do not fill equal steps.
    """
    if None in counts_by_rank:
        return f"the pairs of rank {counts_by_rank.index(None)} do not divide into the optimizer steps"
    for rank, counts in enumerate(counts_by_rank):
        if counts != counts_by_rank[0]:
            return f"rank {rank} would run {counts} micro-batches, and rank 0 {counts_by_rank[0]}"
    return None


def agree(counts: list[int] | None) -> None:
    """Raises on all ranks if their counts do not match. A rank that raised alone would leave the others waiting."""
    counts_by_rank: list[list[int] | None] = [None] * dist.get_world_size()
    dist.all_gather_object(counts_by_rank, counts)
    if reason := objection(counts_by_rank):
        raise ValueError(reason)
