"""Says how train pairs are split into one shard for each data-parallel rank.

The `split` laws compare a trainer's shards with these, since unequal shards can hang a job and overlapping ones train a
pair twice. The policy says what becomes of a remainder, and whether ranks get blocks or take turns.
"""

import math

from trainconform.contract.policies import Split
from trainconform.reference.objection import Objection


def forbidden(pairs: int, ranks: int, policy: Split) -> Objection | None:
    """Returns why a trainer must refuse this split, if it must."""
    if ranks <= 0:
        return Objection("no-ranks", f"{ranks} ranks")
    if pairs < (1 if policy.remainder == "pad" else ranks):
        return Objection("few-pairs", "fewer pairs than ranks")
    if pairs % ranks and policy.remainder == "refuse":
        return Objection("remainder", "pairs that do not divide among the ranks")
    return None


def shares(pairs: int, ranks: int, policy: Split) -> set[int]:
    """Returns the numbers of pairs that a rank may get, where the shards are as even as can be."""
    fewer, more = pairs // ranks, math.ceil(pairs / ranks)
    return {"pad": {more}, "uneven": {fewer, more}}.get(policy.remainder, {fewer})


def kept(pairs: int, ranks: int, policy: Split) -> int:
    """Returns how many different pairs the shards hold together."""
    return pairs if policy.remainder in ("pad", "uneven") else pairs - pairs % ranks


def shards(pairs: int, sizes: list[int], policy: Split) -> list[list[int | None]]:
    """Returns the pairs of each rank, for shards of these sizes. None marks a place for padding."""
    places = [
        range(rank, size * len(sizes), len(sizes))
        if policy.layout == "strided"
        else range(sum(sizes[:rank]), sum(sizes[: rank + 1]))
        for rank, size in enumerate(sizes)
    ]
    return [[place if place < pairs else None for place in shard] for shard in places]
