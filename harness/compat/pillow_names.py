"""Reads the low bytes of a 16-bit colour PNG, of which Pillow keeps only the high bytes."""

from typing import Any


def is_deep_colour_png(image: Any) -> bool:
    """Return whether `image`, which is open but not yet loaded, is a colour PNG with 16 bits a channel."""
    return image.format == "PNG" and bool(image.tile) and image.tile[0][3] in ("RGB;16B", "RGBA;16B")


def read_low_bytes(image: Any) -> None:
    """Make Pillow load the unloaded `image` as if it were little-endian, and so keep the low byte of each value."""
    tile = image.tile[0]
    mode = tile[3].replace("16B", "16L")
    # A tile is a named tuple in newer releases of Pillow, and a plain one in older releases.
    image.tile = [tile._replace(args=mode) if hasattr(tile, "_replace") else (*tile[:3], mode)]
