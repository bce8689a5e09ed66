"""Defines `Reading`, which sets the value that the options ask for beside the value that some part of the job had.

`launch.options` takes readings from the sampler, the LoRA layers, the optimizer and the forwards, and reports each one
whose two values differ.
"""

from __future__ import annotations

from typing import NamedTuple

from trainconform.conformance.judging.tolerance import is_same_setting
from trainconform.contract.observation import Line


class Reading(NamedTuple):
    setting: str
    """What was read, which is usually a field of the recipe. It becomes the `kind` of the violation."""
    place: str
    """Where the setting should have arrived, such as "the sampler"."""
    expected: object
    got: object
    line: Line | None = None
    evidence: object = None
    """What identifies the failure in a pin, if not `got`. Give it where `got` is a sentence that may be reworded."""

    @property
    def holds(self) -> bool:
        return is_same_setting(self.expected, self.got)


def at_most(setting: str, place: str, limit: int, got: int, line: Line | None) -> Reading:
    """Returns a reading that holds for any value up to `limit`, by recording a smaller value as `limit` itself."""
    return Reading(setting, place, expected=limit, got=max(limit, got), line=line)
