"""Finding image files among what else lies in a folder, and decoding any of them to upright RGB."""

import io
import math
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from harness.compat import pillow_names
from harness.compat.limits import pillow_allowing
from harness.data.formats import pixel_range
from harness.data.formats.pixel_range import PixelRange
from harness.errors import Refusal, first_line

MAX_PIXELS = 256_000_000  # of a JPEG, which is decoded at a reduced size: above a 200-megapixel camera
MAX_WHOLE_PIXELS = 100_000_000  # of any other image, which each loader worker would hold whole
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


@cache
def _format_names() -> list[str]:
    """In the order in which they are tried."""
    return sorted(set(_formats().values()), key=lambda name: (name not in ("JPEG", "PNG"), name))


def suffixes() -> list[str]:
    """Those of the pictures that Pillow reads."""
    return list(_formats())


def is_image(path: str) -> bool:
    """Whether the name ends as that of a picture that Pillow reads."""
    return os.path.splitext(path)[1].lower() in _formats()


def decode(source: str | bytes, at_least: int, given: PixelRange = None, name: str | None = None) -> Image.Image:
    """From a path or a file's content. A large JPEG is decoded at a reduced size, of `at_least` pixels a side or more.

    `given` is `data.pixel_range`.
    """
    try:
        with _opened(source) as image:
            image.draft(None, (at_least, at_least))
            is_colour = pillow_names.is_deep_colour_png(image)
            values = None if is_colour and given == "type" else _deep_values(image, source)
            if values is not None:  # Pillow would clip these to 255, or keep their high bytes
                white = pixel_range.white_of(float(values.max()), pixel_range.kind_of(values), given)
                scaled = (values.astype(np.float32).clip(0, white) * (255 / white)).round().astype(np.uint8)
                if not is_colour:
                    return Image.fromarray(scaled).convert("RGB")
            upright = image
            upright.load()
            ImageOps.exif_transpose(upright, in_place=True)
            if values is not None and white != 65535:
                upright = Image.fromarray(np.dstack([scaled, np.asarray(upright)[..., 3:]]))
            if upright.has_transparency_data:
                upright = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright.convert("RGBA"))
            return upright if upright.mode == "RGB" else upright.convert("RGB")  # which would copy it
    except Exception as error:
        cause = "it is in no known format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise Refusal(
            f"cannot read the image {name or source!s}: {cause}.",
            "Remove or replace it, or set data.skip_damaged=true to leave out such files.",
        ) from None


def deep_values(source: str | bytes) -> np.ndarray | None:
    """The values of an image of more than 8 bits. None for any other, of which only the header is read."""
    try:
        with _opened(source) as image:
            return _deep_values(image, source)
    except Exception:  # whoever decodes it reports that
        return None


@contextmanager
def _opened(source: str | bytes) -> Iterator[Image.Image]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about odd EXIF data, or a size that is below our own limit
        with _header_of(source) as image, pillow_allowing(image.width * image.height):
            limit = MAX_PIXELS if image.format in ("JPEG", "MPO") else MAX_WHOLE_PIXELS
            if image.width * image.height > limit:
                raise ValueError(f"it has {image.width} x {image.height} pixels, above the limit of {limit:,}")
            yield image


def _header_of(source: str | bytes) -> Image.Image:
    """Whatever size it states."""
    formats = _format_names()
    try:
        return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats)
    except Image.DecompressionBombError:
        with pillow_allowing(math.inf):
            return Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats)


def _deep_values(image: Image.Image, source: str | bytes) -> np.ndarray | None:
    if image.mode.startswith(("I", "F")):
        return np.nan_to_num(np.asarray(ImageOps.exif_transpose(image)), posinf=0, neginf=0)
    if not pillow_names.is_deep_colour_png(image):
        return None
    with _header_of(source) as again:
        pillow_names.read_low_bytes(again)
        high, low = (np.asarray(ImageOps.exif_transpose(it))[..., :3] for it in (image, again))
    return high.astype(np.uint16) * 256 + low
