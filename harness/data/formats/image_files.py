"""Finding image files among what else lies in a folder, and decoding any of them to upright RGB."""

import math
import os
import warnings
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from harness.compat.limits import pillow_allowing
from harness.errors import Refusal, first_line

MAX_PIXELS = 256_000_000  # above a 200-megapixel camera
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_CLUTTER |= {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
_NOT_PICTURES = {"EPS", "MPEG", "HDF5", "BUFR", "GRIB", "WMF", "PDF"}  # Pillow would start Ghostscript for EPS


def is_clutter(name: str) -> bool:
    """What macOS, Windows, Jupyter and file servers leave behind."""
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def subfolders(folder: Path) -> list[Path]:
    """The folders in a folder, sorted, without clutter."""
    return sorted(path for path in folder.iterdir() if not is_clutter(path.name) and path.is_dir())


def walk(folder: Path) -> Iterator[str]:
    """All files below a folder, in the same order on any file system. Links are followed, each folder once."""
    seen = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        folders[:] = [] if real in seen else sorted(name for name in folders if not is_clutter(name))
        yield from (
            [] if real in seen else (os.path.join(parent, name) for name in sorted(files) if not is_clutter(name))
        )
        seen.add(real)


@cache
def _formats() -> dict[str, str]:
    known = Image.registered_extensions()
    return {suffix: kind for suffix, kind in known.items() if kind in Image.OPEN and kind not in _NOT_PICTURES}


def is_image(path: str) -> bool:
    """Whether the name ends as that of a picture that Pillow reads."""
    return os.path.splitext(path)[1].lower() in _formats()


def decode(path: str, at_least: int) -> Image.Image:
    """A large JPEG is decoded at a reduced size, of `at_least` pixels a side or more."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about odd EXIF data, or a size that is below our own limit
            with _open(path) as image, pillow_allowing(image.width * image.height):
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"it has {image.width} x {image.height} pixels, above the limit of {MAX_PIXELS:,}")
                image.draft(None, (at_least, at_least))
                return _to_rgb(ImageOps.exif_transpose(image))
    except Exception as error:
        raise Refusal(
            f"cannot read the image {path}: {first_line(error)}.",
            "Remove or replace it, or set data.skip_damaged=true to leave out such files.",
        ) from None


def _open(path: str) -> Image.Image:
    """Read only the header, whatever size it states."""
    formats = sorted(set(_formats().values()))
    try:
        return Image.open(path, formats=formats)
    except Image.DecompressionBombError:
        with pillow_allowing(math.inf):
            return Image.open(path, formats=formats)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255, not scale them
        values = np.nan_to_num(np.asarray(image, dtype=np.float32))
        peak = float(values.max())
        ranges = (1.0, 255.0, 65535.0) if image.mode == "F" else (65535.0,)
        full = next((limit for limit in ranges if peak <= limit), peak)
        image = Image.fromarray((values.clip(0) * (255 / full)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
