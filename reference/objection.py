"""Why a trainer has to refuse an input."""

from typing import NamedTuple


class Objection(NamedTuple):
    kind: str
    """A short name. Pins hold it, so it never changes."""
    words: str
    """They complete "the trainer accepted …", and may be reworded."""
