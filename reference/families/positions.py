"""Computes the grid positions of the tokens of a latent and of its input image, for rotary embeddings.

Flux, FLUX.2 and QwenImage take a latent as a flat list of tokens, and must be told where in the image each lies. The
oracle works that out from the sample itself, so that a trainer's wrong positions show as a wrong output.
"""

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
    """Returns each token's frame, row and column. The latent is in frame 0, and its input image in the given frame."""
    return [
        place
        for frame, (_, height, width) in zip((0, frame_of_the_image), shapes(text), strict=False)
        for place in product([frame], range(height), range(width))
    ]
