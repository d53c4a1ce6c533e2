"""A look at some of a dataset's images, to find one range for all that have more than 8 bits."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.data.formats import cache, image_files, pixel_range
from harness.data.formats.pixel_range import PixelRange
from harness.pulse import heartbeat

_LOOKED_AT = 200


class Images(NamedTuple):
    """Each image's path or content by its number; and the `name` and `version` under which a survey is cached."""

    total: int
    fetch: Callable[[int], str | bytes]
    name: object
    version: object


def spread(total: int) -> list[int]:
    """The numbers of those that are looked at."""
    return np.linspace(0, total - 1, min(total, _LOOKED_AT)).astype(int).tolist()


def settled(given: PixelRange, own: Images, training: Callable[[], Images] | None, notes: list[str]) -> PixelRange:
    """`data.pixel_range`, or else the range of the `training` images, if those are not the `own` ones."""
    pixel_range.check(given)
    if given is not None or not (extremes := _extremes(own)):
        return given
    extremes |= _extremes(training()) if training else {}
    whites = {kind: pixel_range.fitting(max(high for _, high in found), kind) for kind, found in extremes.items()}
    for kind, found in extremes.items():
        low, high = min(low for low, _ in found), max(high for _, high in found)
        dark = sum(0 < high < pixel_range.white_of(high, kind, whites) / 15 for _, high in found)
        notes.append(
            f"{kind} images of more than 8 bits have values from {low:g} to {high:g}, so 0 is read as black and "
            f"{whites[kind]:g} as white"
            + (f", which leaves {dark} of the {len(found)} looked at nearly black" if dark else "")
            + "; data.pixel_range sets another"
        )
    return whites


def _extremes(images: Images) -> dict[str, list[list[float]]]:
    """By kind, each such image's lowest and highest value."""

    def scan(out: Path) -> None:
        found: dict[str, list[list[float]]] = {}
        for number in spread(images.total):
            heartbeat()
            if (values := image_files.deep_values(images.fetch(number))) is not None:
                found.setdefault(pixel_range.kind_of(values), []).append([float(values.min()), float(values.max())])
        out.write_text(json.dumps(found))

    return json.loads(cache.cached("ranges", images.name, images.version, scan).read_text())
