"""Defines `Objection`, the reason that the oracle gives when a trainer has to refuse an input.

Some inputs have no right answer, such as fewer pairs than ranks. The oracle returns an objection for those, and laws
such as `split.guards` then fail a trainer that accepts the input.
"""

from typing import NamedTuple


class Objection(NamedTuple):
    kind: str
    """A short name. It must never change, because users' pins, which mark known failures, are computed from it."""
    words: str
    """A phrase that completes "the trainer accepted …". It may be reworded."""
