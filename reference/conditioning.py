"""Builds the attention mask that a padded batch of texts should have: true on each text's tokens, and only there.

The `conditioning` laws compare the mask that a trainer gives its model with this one. Under any other, the image
attends to padding or loses words of its prompt.
"""

from collections.abc import Sequence


def mask(lengths: Sequence[int], width: int) -> list[list[bool]]:
    return [[position < length for position in range(width)] for length in lengths]
