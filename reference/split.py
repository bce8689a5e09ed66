"""Which pairs each data-parallel rank gets."""

import math

from trainconform.contract.policies import Split
from trainconform.reference.objection import Objection


def forbidden(pairs: int, ranks: int, policy: Split) -> Objection | None:
    if ranks <= 0:
        return Objection("no-ranks", f"{ranks} ranks")
    if pairs < (1 if policy.remainder == "pad" else ranks):
        return Objection("few-pairs", "fewer pairs than ranks")
    if pairs % ranks and policy.remainder == "refuse":
        return Objection("remainder", "pairs that do not divide among the ranks")
    return None


def shares(pairs: int, ranks: int, policy: Split) -> set[int]:
    """How many pairs a rank may get, where the shards are as even as can be."""
    fewer, more = pairs // ranks, math.ceil(pairs / ranks)
    return {"pad": {more}, "uneven": {fewer, more}}.get(policy.remainder, {fewer})


def kept(pairs: int, ranks: int, policy: Split) -> int:
    return pairs if policy.remainder in ("pad", "uneven") else pairs - pairs % ranks


def shards(pairs: int, sizes: list[int], policy: Split) -> list[list[int | None]]:
    """Of these sizes. None is a place for padding."""
    places = [
        range(rank, size * len(sizes), len(sizes))
        if policy.layout == "strided"
        else range(sum(sizes[:rank]), sum(sizes[: rank + 1]))
        for rank, size in enumerate(sizes)
    ]
    return [[place if place < pairs else None for place in own] for own in places]
