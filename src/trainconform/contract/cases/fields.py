"""The bounded number types that cases are made of, and helpers that validate a case and describe it in words.

Cases are also read from files and changed by shrinking. The bounds keep both to sizes that the suite can run.
"""

from itertools import groupby
from typing import Annotated

from annotated_types import Interval

from trainconform.contract.limits import MAX_RANKS, MAX_SAMPLES

_MOST_LISTED = 24

Seed = Annotated[int, Interval(ge=0, lt=2**32)]
Count = Annotated[int, Interval(ge=1, le=MAX_SAMPLES)]
Few = Annotated[int, Interval(ge=1, le=64)]
FewOrNone = Annotated[int, Interval(ge=0, le=64)]
AnyStep = Annotated[int, Interval(ge=-64, le=128)]
"""The index of a denoising step, which may be out of range so that the trainer has to refuse it."""
RankCount = Annotated[int, Interval(ge=1, le=MAX_RANKS)]
Tokens = Annotated[int, Interval(ge=1, le=2**31)]
Real = Annotated[float, Interval(ge=-1e6, le=1e6)]
NoiseLevel = Annotated[float, Interval(gt=0, lt=1)]


def plural(count: int, noun: str) -> str:
    """Returns the count with its noun, as in "1 rank" or "2 batches"."""
    if count != 1:
        noun += "es" if noun.endswith("ch") else "s"
    return f"{count:,} {noun}"


def runs(values: tuple[object, ...]) -> str:
    """Formats the values as a list with long runs of equal values folded, as in [2, 1, 2 × 510]."""
    parts: list[str] = []
    for value, group in groupby(values):
        count = len(list(group))
        parts += [f"{value} × {count}"] if count > 4 else [str(value)] * count
    if len(parts) > _MOST_LISTED:
        parts[_MOST_LISTED:] = ["…"]
    return f"[{', '.join(parts)}]"


def well_formed(condition: bool, problem: str) -> None:
    """Rejects a case unless `condition` holds."""
    if not condition:
        raise ValueError(problem)
