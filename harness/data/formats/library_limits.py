"""Lifts Pillow's process-wide limit on an image's size, while the harness reads an image under a limit of its own.

Pillow's limit is restored afterwards, so that it still protects the user's code.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image


@contextmanager
def pillow_pixel_limit(pixels: float) -> Iterator[None]:
    """Let Pillow open or crop an image of `pixels` inside the block. A limit that is high enough is left alone."""
    previous = Image.MAX_IMAGE_PIXELS
    if previous is None or pixels <= previous:
        yield
        return
    Image.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous
