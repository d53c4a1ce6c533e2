"""Reads the masks of a segmentation dataset, and decides which class each of their values stands for.

A mask's *values* are the grey levels of a grey image, the indices of a palette image, or the colours of a colour image.
A colour is packed into one number. That number is negative, so that it cannot be mistaken for a grey level or a palette
index.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from harness.data.formats import cache
from harness.errors import Refusal, first_line, listing
from harness.liveness import heartbeat

VOID = 255  # the usual value of pixels that have no label
_CURE = "Map each class to its value or colour, such as data.classes={road:0,car:[0,0,142]}."


def read(path: str, by_colour: bool = False) -> tuple[np.ndarray, list[int] | None]:
    """Return the values of the mask at `path`, and its palette's colours if it has a palette.

    With `by_colour`, the values are colours whatever the image's mode.

    Raises:
        Refusal: The file is damaged, or is a JPEG.
    """
    try:
        with Image.open(path) as image:
            if image.format in ("JPEG", "MPO"):
                raise ValueError("JPEG's compression has blurred its classes")
            upright = ImageOps.exif_transpose(image)
    except Exception as error:
        raise Refusal(f"cannot use the mask {path}: {first_line(error)}.", "Save it as a PNG file.") from None
    if upright.mode == "P" and not by_colour:
        return np.asarray(upright).astype(np.int32), _packed(np.reshape(upright.getpalette() or [], (-1, 3))).tolist()
    if upright.mode.startswith(("I", "F")):
        return np.asarray(upright).astype(np.int32), None
    channels, alpha = np.split(np.asarray(upright.convert("RGBA")), [3], -1)
    if not by_colour and alpha.min() < 255 and (channels == channels[0, 0]).all():
        return alpha[..., 0].astype(np.int32), None  # The mask is painted in one colour on a transparent canvas.
    is_grey = not by_colour and (channels == channels[..., :1]).all()
    return channels[..., 0].astype(np.int32) if is_grey else _packed(channels), None


def labels_by_value(paths: list[str], classes: Any) -> tuple[list[str], dict[int, int], bool]:
    """Find the values that occur in the masks at `paths`, and assign a class number to each value.

    Args:
        paths: The masks of all splits.
        classes: `data.classes`. A list has the class names for the values 0, 1, 2 and so on. A mapping gives each class
            name's value or colour. With None, the classes are named after their values.

    Returns:
        Three things: the class names; a dict from each mask value to its class number; and the value of `by_colour` to
        pass to `read` for these masks. The class number of unlabelled pixels is -100.

    Raises:
        Refusal: It is not clear which class some value stands for.
    """
    if isinstance(classes, Mapping):
        return _as_mapped(paths, classes)
    if not isinstance(classes, list | tuple | None):
        raise Refusal(f"data.classes is {classes!r}.", f"List the classes' names. {_CURE}")
    found = _survey(paths, by_colour=False, cure=_CURE)
    if min(found) < 0:
        raise Refusal(f"{found[min(found)]} has the colour {_shown(min(found))}, and not a class number.", _CURE)
    # Take 255 for the foreground, unless the training masks had the values 0 and 1. In that case 255 means "ignore".
    if found.keys() == {0, VOID} and len(classes or "01") == 2 and classes != ["0", "1"]:
        return list(map(str, classes or ["background", "foreground"])), {0: 0, VOID: 1}, False
    values = set(found) - {VOID} if max(found) <= VOID else set(found)
    count = len(classes) if classes else max(values, default=0) + 1
    if beyond := [value for value in values if value >= count]:
        raise Refusal(f"{found[beyond[0]]} has the value {beyond[0]}, but data.classes has {count} names.", _CURE)
    if not classes and count > max(32, 4 * len(values)):
        raise Refusal(
            f"the masks have the values {listing(sorted(found))}, which do not look like class numbers.", _CURE
        )
    labels = {value: value if value in values else -100 for value in found}
    return list(map(str, classes or range(count))), labels, False


def _as_mapped(paths: list[str], classes: Mapping[str, Any]) -> tuple[list[str], dict[int, int], bool]:
    """Return the result of `labels_by_value` if `classes` maps each class name to its value or colour.

    The name `ignore` is not a class. Pixels with its value are unlabelled.
    """
    by_colour = any(isinstance(value, list | tuple) for value in classes.values())
    names = [str(name) for name in classes if name != "ignore"]
    labels = {} if by_colour else {VOID: -100}
    name_of_value: dict[int, str] = {}
    for name, value in classes.items():
        channels = list(value) if isinstance(value, list | tuple) else [value] * 3
        if len(channels) != 3 or not all(type(channel) is int and channel >= 0 for channel in channels):
            raise Refusal(f"data.classes.{name} is {value!r}.", _CURE)
        mask_value = int(_packed(np.array(channels))) if by_colour else value
        if (first_name := name_of_value.setdefault(mask_value, name)) != name:
            raise Refusal(f"data.classes gives {value} to both {first_name} and {name}.", "Give each class its own.")
        labels[mask_value] = -100 if name == "ignore" else names.index(str(name))
    found = _survey(paths, by_colour, cure="Give the classes' colours in data.classes.")
    if unknown := sorted(found.keys() - labels.keys()):
        cause = f"{found[unknown[0]]} has pixels of {_shown(unknown[0])}, which is not in data.classes."
        raise Refusal(cause, "Add a class for that value, or list it in data.classes under the name `ignore`.")
    return names, {value: labels[value] for value in found}, by_colour


def _survey(paths: list[str], by_colour: bool, cure: str) -> dict[int, str]:
    """Map each value that occurs in the masks at `paths` to the path of the first mask that has the value.

    Raises a `Refusal` with `cure` if a palette index has different colours in two masks, or if a grey mask has one
    value for a shade and a palette mask has another.
    """

    def scan() -> list[Any]:
        found: dict[int, str] = {}
        colours: dict[int, int] = {}
        greys: dict[int, int] = {}  # the value of each shade in the grey masks, by its packed colour
        for path in paths:
            heartbeat()
            values, palette = read(path, by_colour)
            for value in np.unique(values).tolist():
                found.setdefault(value, path)
                if not palette and 0 <= value < 256:
                    greys[int(_packed(np.full(3, value)))] = value
                if palette and value < len(palette) and colours.setdefault(value, palette[value]) != palette[value]:
                    return [[], f"index {value} has one colour in {found[value]}, and another in {path}"]
            if len(found) > 2**16:  # Files with so many values are photos and not masks. The caller refuses them.
                break
        for index, colour in colours.items():
            if (grey := greys.get(colour, index)) != index:
                return [[], f"one shade is index {index} in {found[index]}, and the grey level {grey} in {found[grey]}"]
        return [list(found.items()), ""]

    name = os.path.abspath(paths[0]), by_colour
    pairs, conflict = cache.cached_json("masks", name, cache.file_stamps(paths), scan)
    if conflict:
        raise Refusal(f"the masks have different palettes: {conflict}.", cure)
    return dict(pairs)


def _packed(channels: np.ndarray) -> np.ndarray:
    return -1 - channels.astype(np.int32) @ np.array([2**16, 2**8, 1], np.int32)


def _shown(value: int) -> str:
    return str(value if value >= 0 else list((-1 - value).to_bytes(3, "big")))
