"""Lists the files of a data folder, leaving out hidden and system files (*clutter*), and decodes images to RGB.

An image is called *deep* if it has more than 8 bits for each channel. Its values are scaled to the range 0 to 255, and
the setting `data.pixel_range` says which value becomes 255.
"""

import io
import math
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from harness.compat import pillow_names
from harness.data.formats.library_limits import pillow_pixel_limit
from harness.data.formats.pixel_range import PixelRange, kind_of, white_level
from harness.errors import Refusal, first_line
from harness.liveness import heartbeat

FULL_SIZE = 2**30  # Pass this as `min_side` to make `decode` keep the image's full size.
_MAX_JPEG_PIXELS = 256_000_000  # A JPEG is decoded at a reduced size, so even a 200-megapixel photo fits.
_MAX_OTHER_PIXELS = 100_000_000  # Any other image is decoded at full size, in the memory of a loader worker.
_CLUTTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_CLUTTER |= {"thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r"}
_NOT_PICTURES = {"EPS", "MPEG", "HDF5", "BUFR", "GRIB", "WMF", "PDF"}  # For EPS, Pillow would start Ghostscript.


def is_clutter(name: str) -> bool:
    """Return whether `name` is that of a hidden file, or of one that macOS, Windows or a file server leaves behind."""
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


def subfolders(folder: Path) -> list[Path]:
    """Return the folders directly inside `folder`, sorted and without clutter."""
    return sorted(path for path in folder.iterdir() if not is_clutter(path.name) and path.is_dir())


def walk(folder: Path) -> Iterator[str]:
    """Yield the path of every file below `folder` that is not clutter, in the same order on any file system.

    Symbolic links are followed, but each folder is visited only once.
    """
    visited = set()
    for parent, folders, files in os.walk(folder, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:
            folders.clear()
            continue
        visited.add(real_path)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        yield from (os.path.join(parent, name) for name in sorted(files) if not is_clutter(name))


def files_at(path: str) -> Iterable[str]:
    """Return the files below `path`, as `walk` finds them, if `path` is a folder. Otherwise return just `path`."""
    return walk(Path(path)) if Path(path).is_dir() else [path]


@cache
def formats_by_suffix() -> dict[str, str]:
    """Return Pillow's name for the format of each file suffix that it can read as a picture."""
    registered = Image.registered_extensions()
    return {suffix: name for suffix, name in registered.items() if name in Image.OPEN and name not in _NOT_PICTURES}


def is_image(path: str) -> bool:
    """Return whether `path` has the suffix of a picture that Pillow reads."""
    return os.path.splitext(path)[1].lower() in formats_by_suffix()


def partition(paths: Iterable[str]) -> tuple[list[str], list[str]]:
    """Divide `paths` into two lists: the paths that have the suffix of an image, and all other paths."""
    images, others = [], []
    for path in paths:
        heartbeat()
        if is_image(path):
            images.append(path)
        else:
            others.append(path)
    return images, others


def decode(source: str | bytes, min_side: int, pixel_range: PixelRange = None, name: str | None = None) -> Image.Image:
    """Decode an image to RGB, rotate it as its EXIF data says, and composite any transparency onto white.

    Args:
        source: The file's path, or its content.
        min_side: A large JPEG is decoded at a reduced size, but with at least this many pixels on each side.
        pixel_range: The value that is white in a deep image.
        name: The image's name in error messages. The default is `source`.

    Raises:
        Refusal: The image is damaged, too large, or in no known format.
    """
    try:
        with _open(source) as image:
            if min_side < min(image.size):
                image.draft(None, (min_side, min_side))
            is_deep_colour = pillow_names.is_deep_colour_png(image)
            values = _deep_values(image, source)
            if values is not None:  # Pillow would clip deep values to 255, or keep only their high bytes.
                white = white_level(float(values.max()), kind_of(values), pixel_range)
                scaled = (values.astype(np.float32).clip(0, white) * (255 / white)).round().astype(np.uint8)
                if not is_deep_colour:
                    return Image.fromarray(scaled).convert("RGB")
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            if values is not None and white != 65535:  # If white is 65535, Pillow's high bytes are already right.
                image = Image.fromarray(np.dstack([scaled, np.asarray(image)[..., 3:]]))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image if image.mode == "RGB" else image.convert("RGB")  # `convert` would copy an RGB image.
    except Exception as error:
        cause = "it is in no known format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        cure = "Remove or replace it, or set data.skip_damaged=true to leave out such files."
        raise Refusal(f"cannot read the image {name or source!s}: {cause}.", cure) from None


def deep_values(source: str | bytes) -> np.ndarray | None:
    """Return the unscaled values of the image whose path or content is `source`.

    Returns None if the image is unreadable or not deep. If the image is not deep, only its header is read.
    """
    try:
        with _open(source) as image:
            return _deep_values(image, source)
    except Exception:  # The error is reported later, when the image is decoded.
        return None


@contextmanager
def _open(source: str | bytes) -> Iterator[Image.Image]:
    """Open an image under the harness's limits on its size, in place of Pillow's limit."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Pillow warns of odd EXIF data, and of sizes that the harness allows.
        with _read_header(source) as image, pillow_pixel_limit(image.width * image.height):
            limit = _MAX_JPEG_PIXELS if image.format in ("JPEG", "MPO") else _MAX_OTHER_PIXELS
            if image.width * image.height > limit:
                raise ValueError(f"it has {image.width} x {image.height} pixels, above the limit of {limit:,}")
            yield image


@cache
def _formats_to_try() -> list[str]:
    """Return the names of the readable formats, with the two most common ones first."""
    return sorted(set(formats_by_suffix().values()), key=lambda name: (name not in ("JPEG", "PNG"), name))


def _read_header(source: str | bytes) -> Image.Image:
    """Open an image without decoding it, however large its header says that it is."""
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    try:
        return Image.open(file, formats=_formats_to_try())
    except Image.DecompressionBombError:
        with pillow_pixel_limit(math.inf):
            return Image.open(file, formats=_formats_to_try())


def _deep_values(image: Image.Image, source: str | bytes) -> np.ndarray | None:
    if image.mode.startswith(("I", "F")):
        return np.nan_to_num(np.asarray(ImageOps.exif_transpose(image)), posinf=0, neginf=0)
    if not pillow_names.is_deep_colour_png(image):
        return None
    # Pillow keeps only the high bytes of a 16-bit colour PNG, so the file is decoded again for the low bytes.
    with _read_header(source) as low_bytes:
        pillow_names.read_low_bytes(low_bytes)
        high, low = (np.asarray(ImageOps.exif_transpose(half))[..., :3] for half in (image, low_bytes))
    return high.astype(np.uint16) * 256 + low
