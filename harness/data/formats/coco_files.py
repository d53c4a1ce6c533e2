"""Reads and checks annotations in COCO's format. Each error names the file, and the id of the faulty entry."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.errors import BlockingNote, Refusal, first_line
from harness.liveness import heartbeat

_BOX_CURE = "A bbox is [left, top, width, height], in pixels."


class CocoImage(NamedTuple):
    """An entry of "images". `size` is the width and the height, or None if the entry gives none."""

    id: int | str
    file_name: str
    size: tuple[int, int] | None


class CocoFile(NamedTuple):
    """The content of one annotation file.

    Attributes:
        images: The images, in the file's order.
        category_ids: The id of each category by its name, in the order of the ids.
        objects: A row for each annotation, sorted by image. The columns are the box's left, top, width and height; the
            area; `iscrowd`; and the label, which is the category's position in `category_ids`, counted from 1.
        bounds: The rows of image `i` are `objects[bounds[i]:bounds[i + 1]]`.
        notes: Messages for the user.
    """

    images: list[CocoImage]
    category_ids: dict[str, int]
    objects: np.ndarray
    bounds: np.ndarray
    notes: list[str]


def read(path: Path) -> CocoFile:
    """Read the file at `path`. It may lack "annotations" and "categories", as the file of a test set does.

    Raises:
        Refusal: The file cannot be read, or an entry is malformed.
    """
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}.", "Name a JSON file of annotations.") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid JSON in UTF-8: {first_line(error)}.", "Export it again.") from None
    if not (isinstance(content, dict) and content.get("images")):
        raise Refusal(f"{path} lists no images.", 'COCO\'s format has "images", "annotations" and "categories".')
    images = [_image(entry, place) for entry, place in _entries(content, "images", "image", path)]
    category_ids = _categories(content, path)
    image_numbers = {image.id: number for number, image in enumerate(images)}
    labels = {category_id: label for label, category_id in enumerate(category_ids.values(), start=1)}
    rows = []
    for entry, place in _entries(content, "annotations", "annotation", path):
        for key, known in (("image_id", image_numbers), ("category_id", labels)):
            if not (_is_id(entry.get(key)) and entry[key] in known):
                raise Refusal(
                    f"{place} has the {key} {entry.get(key)!r}, which the file does not list.", "Mend or remove it."
                )
        number = image_numbers[entry["image_id"]]
        rows.append([*_object(entry, place, images[number]), labels[entry["category_id"]], number])
    table = np.array(rows, np.float64).reshape(-1, 8)
    table = table[table[:, -1].argsort(kind="stable")]
    bounds = np.searchsorted(table[:, -1], np.arange(len(images) + 1))
    return CocoFile(images, category_ids, table[:, :-1], bounds, _notes(table, images, path))


def _entries(content: dict[str, Any], key: str, noun: str, path: Path) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each entry of the list `content[key]`, with a text such as "a.json: image 7" that names it in messages.

    Refuses an entry whose id is missing or is not unique.
    """
    entries, seen = content.get(key) or [], set()
    if not isinstance(entries, list):
        raise Refusal(f'"{key}" in {path} is not a list.', "Export the file in COCO's format.")
    for number, entry in enumerate(entries, start=1):
        heartbeat()
        if not (isinstance(entry, dict) and _is_id(entry.get("id"))):
            raise Refusal(f'{path}: entry {number} of "{key}" has no id.', "Give each a whole number of its own.")
        if entry["id"] in seen:
            raise Refusal(f'{path}: two entries of "{key}" have the id {entry["id"]!r}.', "Give each a unique id.")
        seen.add(entry["id"])
        yield entry, f"{path}: {noun} {entry['id']!r}"


def _image(entry: dict[str, Any], place: str) -> CocoImage:
    name, size = entry.get("file_name"), (entry.get("width"), entry.get("height"))
    if not (isinstance(name, str) and name):
        raise Refusal(f"{place} has no file_name.", "Give its path relative to the folder of the images.")
    if any(size) and not all(_is_number(side) and side >= 1 for side in size):  # type: ignore[operator]
        raise Refusal(f"{place} has the width and height {size}.", "Give both as numbers of pixels.")
    known_size = (int(entry["width"]), int(entry["height"])) if any(size) else None
    return CocoImage(entry["id"], name.replace("\\", "/"), known_size)


def _categories(content: dict[str, Any], path: Path) -> dict[str, int]:
    """Return each category's id by its name.

    Roboflow's exports can give one name to two categories. The later one gets its id appended, as in "car (2)".
    """
    entries = [entry for entry, _ in _entries(content, "categories", "category", path)]
    category_ids: dict[str, int] = {}
    for entry in sorted(entries, key=lambda entry: (isinstance(entry["id"], str), entry["id"])):
        name = str(entry["id"] if entry.get("name") in (None, "") else entry["name"])
        category_ids[f"{name} ({entry['id']})" if name in category_ids else name] = entry["id"]
    return category_ids


def _object(entry: dict[str, Any], place: str, image: CocoImage) -> list[float]:
    """Return an annotation's box, its area and whether it is a crowd."""
    box, area, is_crowd = entry.get("bbox"), entry.get("area"), entry.get("iscrowd") or 0
    if not (isinstance(box, list) and len(box) == 4 and all(map(_is_number, box)) and min(box[2:]) >= 0):
        raise Refusal(f"{place} has the bbox {str(box)[:80]}.", _BOX_CURE)
    left, top, width, height = box
    if image.size and (left > image.size[0] or top > image.size[1] or left + width < 0 or top + height < 0):
        raise Refusal(f"{place} has the bbox {box}, outside its image of {image.size[0]} x {image.size[1]}.", _BOX_CURE)
    if is_crowd not in (0, 1) or not (area is None or (_is_number(area) and area >= 0)):
        raise Refusal(
            f"{place} has the area {area!r} and iscrowd {is_crowd!r}.",
            "Give the area in pixels, and iscrowd as 0 or 1.",
        )
    return [*box, width * height if area is None else area, is_crowd]


def _notes(table: np.ndarray, images: list[CocoImage], path: Path) -> list[str]:
    """Return notes on boxes with no area, and a `BlockingNote` if the boxes do not seem to be in COCO's format."""
    boxes = table[:, :4]
    sizes = np.array([image.size or (math.inf, math.inf) for image in images])[table[:, -1].astype(int)]
    reach_outside = (boxes[:, :2] + boxes[:, 2:] > sizes * 1.05).any(1)
    are_corners = (boxes[:, 2:] > boxes[:, :2]).all() and reach_outside.sum() > len(boxes) / 5
    notes: list[str] = []
    if len(boxes) and (boxes.max() <= 1 or are_corners):
        what = "two corners each" if are_corners else "fractions of the image"
        notes.append(BlockingNote(f"the boxes of {path} seem to be {what}.", _BOX_CURE))
    if flat := int((boxes[:, 2:].min(1, initial=1) == 0).sum()):
        notes.append(f"{flat} box(es) of {path} have no area. They count in the mAP, but cannot be trained on")
    return notes


def _is_id(value: Any) -> bool:
    return isinstance(value, str) or (_is_number(value) and value == int(value))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 2**63
