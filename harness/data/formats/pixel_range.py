"""Which value is white in images of more than 8 bits. Their files do not say: 12-bit data is stored as 16-bit."""

from collections.abc import Mapping

import numpy as np

from harness.errors import Refusal

# `data.pixel_range`: a number for all such images; one for each kind, `integer` and `float`; `type`; or None.
PixelRange = float | Mapping[str, float] | str | None
_USUAL = (255.0, 1023.0, 4095.0, 65535.0)
_OVERSHOOT = 1.5  # resampling and filters take floats somewhat beyond their range


def check(given: PixelRange) -> None:
    """Refuse what is none of those."""
    is_number = isinstance(given, int | float) and not isinstance(given, bool) and given > 0
    if not (is_number or given in (None, "type") or isinstance(given, Mapping)):
        raise Refusal(f"data.pixel_range is {given!r}.", "Give the value that is white, such as 4095, or null.")


def kind_of(values: np.ndarray) -> str:
    """`float` or `integer`."""
    return "float" if values.dtype.kind == "f" else "integer"


def fitting(peak: float, kind: str) -> float:
    """The smallest usual range that holds values up to this one."""
    if kind == "integer":
        return next((white for white in _USUAL if peak <= white), peak)
    if peak <= _OVERSHOOT or peak < 64:
        return 1.0 if peak <= _OVERSHOOT else peak
    return next((white for white in _USUAL if white / 4 < peak <= white * 1.1), peak)


def white_of(peak: float, kind: str, given: PixelRange) -> float:
    """For one image. A range that was inferred from other images is widened where this one would be clipped."""
    if given == "type":  # as the first release did
        return next((it for it in ((1.0, 255.0, 65535.0) if kind == "float" else (65535.0,)) if peak <= it), peak)
    if isinstance(given, int | float):
        return given
    own, usual = fitting(peak, kind), given.get(kind, 0) if isinstance(given, Mapping) else 0
    return own if own == 1 and usual >= 64 else max(own, usual)  # floats up to 1 beside floats up to 255
