"""An exception of the trainer's, as plain data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Raised:
    refusal: bool
    kind: str
    message: str
    line: tuple[str, int] | None = None
    value_error: bool = False
    interface: bool = False
    """Whether it is of a type that a mismatch of interfaces gives."""
    deliberate: bool = False
    """Whether the trainer's own `raise`, `assert` or exit made it, whatever its type."""

    def __str__(self) -> str:
        at = " at {}:{}".format(*self.line) if self.line else ""
        return f"{self.kind}{at}" + (f": {self.message}" if self.message else "")
