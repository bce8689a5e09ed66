"""The test case that runs a launch, which is a user's training script with its options.

It holds little more than the command, since the sizes come from the launch's own options. Being a case lets a failing
launch be saved and replayed like any other.
"""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Len

from trainconform.contract.cases.fields import Seed


@dataclass(frozen=True)
class LaunchCase:
    launch: Annotated[str, Len(1, 100_000)]
    """The command, as it is given to `--launch`: FILE [ARG ...]."""
    thorough: bool = False
    """Whether the launch is judged at the effort `thorough`, which makes more and larger runs."""
    seed: Seed = 0

    def __str__(self) -> str:
        return self.launch
