"""Decides which value is white in images of more than 8 bits.

An image file does not record that value: 12-bit data, for example, is stored as 16-bit. So white is inferred from the
highest value that occurs, separately for the two *kinds* of image, "integer" and "float".
"""

from collections.abc import Mapping

import numpy as np

# The value of white, in one of three forms. A number was set by the user, and applies to all images of more than 8
# bits. A mapping has a number for each kind, and was inferred from the training images. None means that white is
# inferred anew for each image.
PixelRange = float | Mapping[str, float] | None
_USUAL_WHITES = (255.0, 1023.0, 4095.0, 65535.0)
# Float images with values up to this limit have white at 1, since resampling and filters can push values above 1.
_OVERSHOOT = 1.5


def kind_of(values: np.ndarray) -> str:
    """Return the kind of the image with these `values`: "float" or "integer"."""
    return "float" if values.dtype.kind == "f" else "integer"


def infer_white(peak: float, kind: str) -> float:
    """Return the usual value of white for images of `kind` whose highest value is `peak`, or `peak` if none fits."""
    if kind == "integer":
        return next((white for white in _USUAL_WHITES if peak <= white), peak)
    if peak <= _OVERSHOOT:
        return 1.0
    if peak < 64:
        return peak
    return next((white for white in _USUAL_WHITES if white / 4 < peak <= white * 1.1), peak)


def white_level(peak: float, kind: str, pixel_range: PixelRange) -> float:
    """Return the value of white for one image of `kind`, whose highest value is `peak`.

    A `pixel_range` that the user has set always applies. One that was inferred from the training images gives way to
    this image's own white in two cases: if it would clip this image, or if this image only ranges up to about 1.
    """
    if isinstance(pixel_range, int | float):
        return pixel_range
    image_white = infer_white(peak, kind)
    dataset_white = (pixel_range or {}).get(kind, 0)
    if image_white == 1 and dataset_white >= 64:  # This image ranges up to 1, and the others up to 255 or so.
        return image_white
    return max(image_white, dataset_white)
