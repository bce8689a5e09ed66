"""An exception that the trainer raised, as plain data that can be sent between processes and saved."""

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
