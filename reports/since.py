"""Defines the part of a report that says which changed lines ran, under --since or --against.

A pass says nothing about new code that no law has run, so the report lists those lines. A line counts as having run
only on the way to a result that a law judged. Even that does not show that a law would notice a fault in it.
`runner/since/` fills in these records.
"""

from typing import Literal, NamedTuple

from pydantic import Field

from trainconform.reports.base import Plain, Record


class Line(Record):
    """A line of a diff."""

    sign: Literal["+", "-", " "]
    number: int
    """The line's number in the current file. A removed line has the number of the line that follows it."""
    text: Plain
    ran: bool | None = None
    """False if it never ran, or if no law sees its effect, as for a metric. None if it changes no runnable code."""


class ChangedFile(Record):
    file: Plain
    in_package: bool
    """Whether the file is in the trainer's package. Only those files bear on the verdict."""
    hunks: list[list[Line]]

    @property
    def lines(self) -> list[Line]:
        return [line for hunk in self.hunks for line in hunk]

    def numbers(self, *, ran: bool) -> list[int]:
        """Returns the numbers of the changed lines that ran, or of those that never did."""
        never_ran = {line.number for line in self.lines if line.ran is False}
        if ran:
            return sorted({line.number for line in self.lines if line.ran} - never_ran)
        return sorted(never_ran)


class Span(NamedTuple):
    first: int
    last: int

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last}"


def spans(numbers: list[int]) -> list[Span]:
    """Joins consecutive numbers, so that 1, 2, 3, 7 become 1-3 and 7."""
    joined: list[Span] = []
    for number in numbers:
        if joined and joined[-1].last == number - 1:
            joined[-1] = Span(joined[-1].first, number)
        else:
            joined.append(Span(number, number))
    return joined


class Since(Record):
    ref: Plain
    commit: Plain
    """The merge base of `ref` and the checkout."""
    is_compared: bool = False
    """Whether `ref` was named with --against, so that its job ran too."""
    files: list[ChangedFile] = Field(default_factory=list)
    untraced: list[Plain] = Field(default_factory=list)
    """Changed files of which no line can be followed: deleted, not Python, or not the trainer's code."""

    def count(self, *, ran: bool) -> int:
        return sum(len(changed.numbers(ran=ran)) for changed in self.files)

    @property
    def untried(self) -> int:
        """How many changed lines of the trainer's package never ran, or ran where no law sees their effect."""
        return sum(len(changed.numbers(ran=False)) for changed in self.files if changed.in_package)
