"""Which of the lines that changed since a commit ran on the way to something that a law judged.

That a line ran does not show that a law would notice its faults.
"""

from itertools import groupby
from typing import Literal, NamedTuple

from pydantic import Field

from trainconform.reports.base import Plain, Record


class Line(Record):
    """A line of a diff."""

    sign: Literal["+", "-", " "]
    number: int
    """In today's file. A removed line has that of the line which follows it."""
    text: Plain
    ran: bool | None = None
    """False also where no law sees its effect, as for a metric. None where it is no change to code that can run."""


class ChangedFile(Record):
    file: Plain
    in_package: bool
    """Only the trainer's package bears on the verdict."""
    hunks: list[list[Line]]

    @property
    def lines(self) -> list[Line]:
        return [line for hunk in self.hunks for line in hunk]

    def numbers(self, *, ran: bool) -> list[int]:
        never = {line.number for line in self.lines if line.ran is False}
        return sorted({line.number for line in self.lines if line.ran} - never if ran else never)


class Span(NamedTuple):
    first: int
    last: int

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


def spans(numbers: list[int]) -> list[Span]:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0]))
    return [Span(run[0], run[-1]) for run in runs]


class Since(Record):
    ref: Plain
    commit: Plain
    """Where the checkout's history left `ref`."""
    is_compared: bool = False
    """Whether `ref` was named with --against, so that its job ran too."""
    files: list[ChangedFile] = Field(default_factory=list)
    untraced: list[Plain] = Field(default_factory=list)
    """Changed files of which no line can be followed: deleted, not Python, or not the trainer's code."""

    def count(self, *, ran: bool) -> int:
        return sum(len(own.numbers(ran=ran)) for own in self.files)

    @property
    def untried(self) -> int:
        """How many changed lines of the trainer's package never ran, or ran where no law sees their effect."""
        return sum(len(own.numbers(ran=False)) for own in self.files if own.in_package)
