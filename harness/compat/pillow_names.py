"""Reading the low bytes of a 16-bit colour PNG, of which Pillow keeps only the high ones."""

from typing import Any


def is_deep_colour_png(image: Any) -> bool:
    """Whether an image that is open, and not yet loaded, is one."""
    return image.format == "PNG" and bool(image.tile) and image.tile[0][3] in ("RGB;16B", "RGBA;16B")


def read_low_bytes(image: Any) -> None:
    """Have it loaded as if it were little-endian, so that Pillow keeps the other byte of each value."""
    tile = image.tile[0]
    mode = tile[3].replace("16B", "16L")
    image.tile = [tile._replace(args=mode) if hasattr(tile, "_replace") else (*tile[:3], mode)]
