"""Lifts Pillow's process-wide limit on an image's size, while the harness reads an image under a limit of its own.

Pillow's limit is restored afterwards, so that it still protects the user's code.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image


@contextmanager
def pillow_pixel_limit(pixels: float) -> Iterator[None]:
    """Inside the block, let Pillow open or crop an image that has this many `pixels`.

    Pillow's limit is changed only if the image exceeds it.
    """
    previous = Image.MAX_IMAGE_PIXELS
    if previous is None or pixels <= previous:
        yield
        return
    Image.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous
