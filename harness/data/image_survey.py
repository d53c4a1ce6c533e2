"""Infers `data.pixel_range`, the value of white in images of more than 8 bits, from a sample of a dataset's images."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from harness.data.formats import cache, image_files
from harness.data.formats.pixel_range import PixelRange, infer_white, kind_of, white_level
from harness.data.loading.order import evenly_spaced
from harness.errors import BlockingNote, Refusal
from harness.liveness import heartbeat

_SURVEY_SIZE = 200
# The lowest and the highest value of each image of more than 8 bits, by the kind of image: "integer" or "float".
# For two 12-bit images, this could be {"integer": [[0, 4095], [12, 3800]]}.
Extremes = dict[str, list[list[float]]]


def resolve_pixel_range(
    setting: PixelRange, survey: Callable[[], Extremes], training: Callable[[], Extremes] | None, notes: list[str]
) -> PixelRange:
    """Return the pixel range with which to decode a split's images.

    Unless `setting` is set, the result has the value of white for each kind of image, such as `{"integer": 4095.0}`. It
    is None if no surveyed image has more than 8 bits.

    Args:
        setting: `data.pixel_range`, which is returned if it is set.
        survey: Returns the lowest and highest values of some of the split's own images.
        training: Returns the same for the training images. Pass None if `survey` covers the training images already.
            The range of the training images takes precedence, so that all splits agree.
        notes: Gets a message on the inferred range. It is a `BlockingNote` if most images would come out nearly black.

    Raises:
        Refusal: `setting` is invalid.
    """
    is_positive_number = isinstance(setting, int | float) and not isinstance(setting, bool) and setting > 0
    if is_positive_number or isinstance(setting, Mapping):
        return setting
    if setting is not None:
        raise Refusal(f"data.pixel_range is {setting!r}.", "Give the value that is white, such as 4095, or null.")
    extremes = survey()
    if not extremes:
        return None
    if training:
        extremes |= training()
    whites = {}
    for kind, pairs in extremes.items():
        lows, highs = zip(*pairs, strict=True)
        whites[kind] = infer_white(max(highs), kind)
        finding = (
            f"{kind} images of more than 8 bits have values from {min(lows):g} to {max(highs):g}, so 0 is read as "
            f"black and {whites[kind]:g} as white"
        )
        dark = sum(0 < high < white_level(high, kind, whites) / 15 for high in highs)
        if dark > len(pairs) / 2:
            cause = f"{finding}, which leaves {dark} of the {len(pairs)} sampled images nearly black."
            notes.append(BlockingNote(cause, "Set data.pixel_range."))
        else:
            notes.append(f"{finding}; set data.pixel_range to change that")
    return whites


def surveyed(samples: Any) -> Iterator[Any]:
    """Return an iterator over up to 200 evenly spaced items of the sequence `samples`. It reads the items lazily."""
    return (samples[number] for number in evenly_spaced(len(samples), _SURVEY_SIZE))


def survey_files(paths: list[str]) -> Extremes:
    """Return the lowest and highest values of some evenly spaced images among `paths`, as `find_extremes` does."""
    chosen = list(surveyed(paths))
    return find_extremes(chosen, os.path.abspath(chosen[0]), cache.file_stamps(chosen))


def find_extremes(sources: Iterable[str | bytes], cache_name: object, cache_version: object) -> Extremes:
    """Return the lowest and the highest value of each image in `sources` that has more than 8 bits.

    Each source is an image's path or content. The result is cached under `cache_name` and `cache_version`.
    """

    def scan() -> Extremes:
        extremes: Extremes = {}
        for source in sources:
            heartbeat()
            if (values := image_files.deep_values(source)) is not None:
                extremes.setdefault(kind_of(values), []).append([float(values.min()), float(values.max())])
        return extremes

    return cache.cached_json("ranges", cache_name, cache_version, scan)
