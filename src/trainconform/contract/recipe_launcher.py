"""Launches of which only a part is run: a language model's, from the rewards to the optimizer."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from trainconform.contract.data import Completion, ObjectiveJob
from trainconform.contract.errors import NotSupported
from trainconform.contract.launcher import Launcher
from trainconform.contract.observation import Update
from trainconform.contract.raised import Raised
from trainconform.contract.token_recipe import TokenRecipe

Meaning = TypeVar("Meaning")


class ReadRecipe(NamedTuple):
    recipe: TokenRecipe
    """At its real sizes."""
    policies: Mapping[str, Any]
    """As in {"advantages.std": "none"}."""
    masks: tuple[str, ...]
    """The options of the feature `masks` that the job would meet."""
    others: Mapping[str, object]
    """The options that were written, and did not go into the recipe."""
    path: tuple[object, ...] = ()
    """The options that choose which code runs, as written. Launches that differ in them share no run."""


class UnknownValue(NotSupported):
    def __init__(self, flag: str, value: object) -> None:
        super().__init__(f"the oracle does not have {flag}={value}")
        self.flag, self.value = flag, value


class Given:
    """The options as they were written, over the parser's defaults. Notes which are read."""

    def __init__(self, value_of: Callable[[str], Any]) -> None:
        self._value_of, self.read = value_of, set[str]()

    def __getitem__(self, flag: str) -> Any:
        self.read.add(flag)
        return self._value_of(flag)

    def path(self, sizes: Collection[str]) -> tuple[object, ...]:
        """All that was read but the sizes. Two names for one formula, such as k2 and k3+, run different code."""
        return tuple((flag, repr(self._value_of(flag))) for flag in sorted(self.read) if flag not in sizes)

    def meaning(self, flag: str, meanings: Mapping[Any, Meaning]) -> Meaning:
        if self[flag] not in meanings:
            raise UnknownValue(flag, self[flag])
        return meanings[self[flag]]


class RecipeLauncher(Launcher):
    uses_hydra: bool = False
    """Whether its options are KEY=VALUE words."""

    environment: Mapping[str, str] = {}
    """What its scripts would find out by starting a program."""

    outside: Mapping[str, str] = {}
    """Patterns of options that only the rest of the job reads, each with the part that it belongs to."""

    optional_libraries: Collection[str] = ()
    """Those that only the rest of the job imports. Any other import of its files must be installed, or a stand-in."""

    of_the_model: Sequence[str] = ()
    """Variables that give the options of the model's shape. One that cannot be resolved is left out."""

    def preload(self) -> None:
        """Makes the slow imports, so that the processes which are forked later need not."""

    def validate(self, entry: Mapping[str, Any], args: Sequence[str], processes: int) -> None:
        """Shows the real options to the trainer's own parser and validation, and lets their exceptions through.

        `entry` holds the names that the entry point defines. `processes` is 0 where the launch does not say.
        """
        raise NotImplementedError

    def read(self, args: Sequence[str], processes: int) -> ReadRecipe:
        """By the trainer's own parser. Raises NotSupported for an objective that the oracle does not have."""
        raise NotImplementedError

    def train(self, entry: str, args: Sequence[str], job: ObjectiveJob, completions: list[Completion]) -> None:
        """As `train_objective`, under `entry` and `args`. Of `job.recipe` it takes the sizes and the dual clip."""
        raise NotImplementedError


@dataclass(frozen=True)
class RecipeSeen:
    outcome: Update | Raised
    flags: Mapping[str, str]
    """The option behind each field of the recipe."""
