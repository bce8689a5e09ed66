"""The trace, which is the record of one run of a job: a list of plain events, in the order in which they arrived.

The suite runs a user's script unmodified, so it learns what the job did only through hooks in libraries such as torch.
Those hooks (`fixtures/taps/`) send the events to the observer, which is the suite's process that watches the run.
`fixtures/jobs/` then turns the trace into the records that the launch laws read.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

Event = TypeVar("Event")


@dataclass
class Trace:
    """A list of events. An event's number is its index in `events`, by which later events refer to it."""

    events: list[Any] = field(default_factory=list)

    def add(self, event: object) -> int:
        """Appends the event, and returns its number."""
        self.events.append(event)
        return len(self.events) - 1

    def all(self, kind: type[Event]) -> Iterator[Event]:
        return (event for event in self.events if isinstance(event, kind))

    def first(self, kind: type[Event]) -> Event | None:
        return next(self.all(kind), None)
