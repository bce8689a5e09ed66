"""Defines `Objection`, the reason that the oracle gives when a trainer has to refuse an input."""

from typing import NamedTuple


class Objection(NamedTuple):
    kind: str
    """A short name. Pins hold it, so it never changes."""
    words: str
    """A phrase that completes "the trainer accepted …". It may be reworded."""
