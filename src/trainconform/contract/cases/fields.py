"""The bounded numbers that cases are made of, and how they are told."""

from itertools import groupby
from typing import Annotated

from annotated_types import Interval

from trainconform.contract.limits import MAX_RANKS, MAX_SAMPLES

Seed = Annotated[int, Interval(ge=0, lt=2**32)]
Count = Annotated[int, Interval(ge=1, le=MAX_SAMPLES)]
Few = Annotated[int, Interval(ge=1, le=64)]
FewOrNone = Annotated[int, Interval(ge=0, le=64)]
AnyStep = Annotated[int, Interval(ge=-64, le=128)]
RankCount = Annotated[int, Interval(ge=1, le=MAX_RANKS)]
Tokens = Annotated[int, Interval(ge=1, le=2**31)]
Real = Annotated[float, Interval(ge=-1e6, le=1e6)]
NoiseLevel = Annotated[float, Interval(gt=0, lt=1)]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def runs(values: tuple[object, ...]) -> str:
    """A list with long runs folded, as in [2, 1, 2 × 510]."""
    parts: list[str] = []
    for value, group in groupby(values):
        count = len(list(group))
        parts += [f"{value} × {count}"] if count > 4 else [str(value)] * count
    return "[" + ", ".join(parts[:24] + ["…"] * (len(parts) > 24)) + "]"


def well_formed(condition: bool, need: str) -> None:
    if not condition:
        raise ValueError(need)
