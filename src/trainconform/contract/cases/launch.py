"""The case of a launch."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Len

from trainconform.contract.cases.fields import Seed


@dataclass(frozen=True)
class LaunchCase:
    launch: Annotated[str, Len(1, 100_000)]
    """As for `--launch`: FILE [ARG ...]."""
    thorough: bool = False
    seed: Seed = 0

    def __str__(self) -> str:
        return self.launch
