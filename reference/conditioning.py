"""Which text positions a padded batch may attend to."""

from collections.abc import Sequence


def mask(lengths: Sequence[int], width: int) -> list[list[bool]]:
    return [[position < length for position in range(width)] for length in lengths]
