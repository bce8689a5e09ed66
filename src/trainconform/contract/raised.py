"""Describes an exception that the trainer raised, as plain data that can be sent between processes and saved.

An exception can be the right answer, since a trainer should refuse some inputs. So this record keeps what it takes to
tell a refusal from a crash, and both from an adapter that no longer fits the trainer.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Raised:
    refusal: bool
    """Whether the exception counts as the trainer rejecting its input, and not as a crash."""
    kind: str
    """The name of the exception's type."""
    message: str
    line: tuple[str, int] | None = None
    """The file and line in the trainer's code."""
    value_error: bool = False
    """Whether the exception is a `ValueError`."""
    interface: bool = False
    """Whether the exception's type suggests that the caller and the callee disagree on an interface."""
    deliberate: bool = False
    """Whether the exception came from the trainer's own `raise`, `assert` or exit, whatever its type."""

    def __str__(self) -> str:
        where = " at {}:{}".format(*self.line) if self.line else ""
        return f"{self.kind}{where}" + (f": {self.message}" if self.message else "")
