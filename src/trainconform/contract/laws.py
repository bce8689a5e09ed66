"""The record of a law, which is one rule that a correct trainer obeys, and the registry of all laws.

`trainconform.conformance` fills the registry through its `@law` decorator. The record is defined here so that the
probes, which may not import that package, can look up the laws that judge their results.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Level = Literal["must", "should"]


@dataclass(frozen=True, eq=False)
class Law:
    id: str
    """The law's stable name, as CONTRACT.NAME."""
    level: Level
    judge: Callable[[Any], Any]
    """A pure function that judges one trial: a case with the trainer's answer. Users read its docstring."""
    probes: tuple[Any, ...]
    """The probes that supply the law's trials."""
    unless: Callable[[Any], str | None]
    """Returns why the law does not apply under a trainer's declarations, or None if it applies."""
    presupposes: tuple[str, ...] = ()
    """The ids of the laws whose breach would break this law too."""
    narrows: str | None = None
    """The id of a law of which this law is a special case, on the same trials."""

    @property
    def contract(self) -> str:
        return self.id.partition(".")[0]

    @property
    def uses_model(self) -> bool:
        return any(probe.uses_model for probe in self.probes)

    @property
    def statement(self) -> str:
        return self._paragraphs()[0]

    @property
    def cost(self) -> str:
        """What breaking the law does to training."""
        return self._paragraphs()[1]

    @property
    def cause(self) -> str:
        """The usual cause of a breach."""
        return self._paragraphs()[2]

    def _paragraphs(self) -> list[str]:
        return [" ".join(text.split()) for text in (inspect.getdoc(self.judge) or "").split("\n\n")]


REGISTRY: dict[str, Law] = {}
