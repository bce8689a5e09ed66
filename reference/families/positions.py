"""Computes the grid positions of the tokens of a latent and of its input image, for rotary embeddings."""

from __future__ import annotations

import math
from itertools import product

from trainconform.contract.data import Text
from trainconform.contract.errors import CannotRun


def shapes(text: Text) -> list[tuple[int, int, int]]:
    """Returns the frames, height and width in tokens of the latent, and then of its input image if it has one."""
    if text.image is None:
        return [text.image_shape]
    side = math.isqrt(len(text.image))
    if side**2 != len(text.image):
        raise CannotRun(f"its model is given {len(text.image)} tokens of a square image, which is no square number")
    return [text.image_shape, (1, side, side)]


def places(text: Text, frame_of_the_image: int) -> list[tuple[int, int, int]]:
    """Returns the frame, row and column of each token. The latent lies in frame 0."""
    return [
        place
        for frame, (_, height, width) in zip((0, frame_of_the_image), shapes(text), strict=False)
        for place in product([frame], range(height), range(width))
    ]
