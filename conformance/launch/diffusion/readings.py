"""Defines `Reading`, a setting's value as it was seen at one place in a job, beside the value that the options give."""

from __future__ import annotations

from typing import NamedTuple

from trainconform.conformance.judging.tolerance import is_same_setting
from trainconform.contract.observation import Line


class Reading(NamedTuple):
    setting: str
    place: str
    """Where the setting should have arrived, such as "the sampler"."""
    expected: object
    got: object
    line: Line | None = None
    evidence: object = None
    """What a pin records in place of `got`, if that is a sentence that may be reworded."""

    @property
    def holds(self) -> bool:
        return is_same_setting(self.expected, self.got)


def at_most(setting: str, place: str, limit: int, got: int, line: Line | None) -> Reading:
    """Returns a reading that holds for any value up to `limit`."""
    return Reading(setting, place, limit, max(limit, got), line)
