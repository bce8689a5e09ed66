"""The registry of laws. `trainconform.conformance` fills it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Level = Literal["must", "should"]


@dataclass(frozen=True, eq=False)
class Law:
    id: str
    level: Level
    judge: Callable[[Any], Any]
    """A pure function of one trial. Its docstring is the text that users read."""
    probes: tuple[Any, ...]
    """Where its trials come from."""
    unless: Callable[[Any], str | None]
    """Why a declared policy or an absent optional method rules the law out, if one does."""
    presupposes: tuple[str, ...] = ()
    """Laws whose breach would break this one too."""
    narrows: str | None = None
    """The law of which this one is a special case, on the same trials."""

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
        """What breaking it does to training."""
        return self._paragraphs()[1]

    @property
    def cause(self) -> str:
        return self._paragraphs()[2]

    def _paragraphs(self) -> list[str]:
        return [" ".join(text.split()) for text in (inspect.getdoc(self.judge) or "").split("\n\n")]


REGISTRY: dict[str, Law] = {}
