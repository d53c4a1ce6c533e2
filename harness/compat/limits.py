"""Lifting a library's process-wide limit while the harness reads a file that it has a limit of its own for."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image


@contextmanager
def csv_field_limit(characters: int) -> Iterator[None]:
    """Let the csv module read cells of this length inside the block."""
    before = csv.field_size_limit(characters)
    try:
        yield
    finally:
        csv.field_size_limit(before)


@contextmanager
def pillow_allowing(pixels: float) -> Iterator[None]:
    """Let Pillow open or crop an image of this size inside the block. For ordinary sizes nothing changes."""
    before = Image.MAX_IMAGE_PIXELS
    if before is None or pixels <= before:
        yield
        return
    Image.MAX_IMAGE_PIXELS = None
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = before
