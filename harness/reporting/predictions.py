"""Writes the predictions file of `harness predict` and `harness eval`, with one row per sample.

The file's suffix chooses its format: `.jsonl` or `.ndjson` for JSON lines, `.pt` or `.pth` for a torch file, and
`.json` for a detector's results in COCO's format. Any other file is written as CSV.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint import inputs
from harness.errors import Refusal
from harness.files import cache_folder, strict_json
from harness.reporting.tables import output_file, write_csv
from harness.tasks.accumulator import CLASS_PROBABILITY, METRIC_ONLY, Batch

_CLASS_COLUMNS = ("label", "prediction")  # the columns in which an integer is a class index


def require_writable(path: Path, *settings: Any) -> None:
    """Check, before the job does any work, that it may write its predictions to `path`.

    Raises:
        Refusal: The `settings` name the file as an input, or the file exists and is not known to hold earlier
            predictions, or its folder cannot be written to.
    """
    inputs.require_safe_output(path, *settings)
    if path.is_file() and path.stat().st_size and not _marker_of(path).exists():
        raise Refusal(f"{path} exists, and is not known to hold predictions.", "Remove it, or name another file.")
    nearest = next(parent for parent in path.absolute().parents if parent.exists())
    if path.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise Refusal(f"cannot write {path}.", "Name a file in a folder that you may write to.")


def _marker_of(path: Path) -> Path:
    """Return the path of the marker file, in the cache folder, that says that `path` may be overwritten.

    `write` creates the marker. The marker's name depends on the size and the modification time of `path`, so no marker
    is found once someone has changed the file. The file's content could not prove that it holds predictions, since a
    user's data may have the same columns.
    """
    status = path.stat()
    identity = repr((str(path.resolve()), status.st_size, status.st_mtime_ns))
    return cache_folder() / "own" / hashlib.sha256(identity.encode()).hexdigest()


def write(
    path: Path,
    batches: Iterable[Batch],
    classes: list[str] | None,
    dataset: Any,
    category_ids: dict[str, int] | None = None,
) -> int:
    """Write a predictions file, and return its number of rows.

    Args:
        path: The file to replace.
        batches: The samples' indices and columns, in order. Text formats are written as the batches arrive.
        classes: The class names, which replace class indices in text formats.
        dataset: The samples' dataset. Its optional method `sample_name` names each sample, and its optional method
            `text_of` decodes generated tokens.
        category_ids: For a detector's predictions, each class's id by its name. The dataset's own ids take precedence.
            A class whose id the dataset uses for another class is given by its name.
    """
    suffix = path.suffix.lower()
    is_torch = suffix in (".pt", ".pth")
    count = 0

    def rows() -> Iterator[dict[str, Any]]:
        nonlocal count
        for indices, columns in batches:
            count += len(indices)
            for place, index in enumerate(indices):
                row: dict[str, Any] = {"index": index}
                if hasattr(dataset, "sample_name"):
                    row["sample"] = dataset.sample_name(index)
                for key, values in columns.items():
                    if key not in METRIC_ONLY:
                        row.setdefault(key, values[place] if is_torch else _as_plain(key, values[place], classes or []))
                if hasattr(dataset, "text_of") and not isinstance(row.get("generated", ""), str):
                    row["generated"] = dataset.text_of(row["generated"])
                yield row

    if is_torch:
        with output_file(path, "wb") as file:
            torch.save(_as_columns(list(rows())), file)
    elif suffix == ".json" and category_ids is not None:
        own = getattr(dataset, "preparation", {}).get("category_ids", {})
        ids = {name: number for name, number in category_ids.items() if number not in own.values()} | own
        with output_file(path, "w") as file:
            file.write(f"[{','.join(strict_json(found) for row in rows() for found in _coco_results(row, ids))}]\n")
    elif suffix == ".json":
        with output_file(path, "w") as file:
            file.write(f"[{','.join(map(strict_json, rows()))}]\n")
    elif suffix in (".jsonl", ".ndjson"):
        with output_file(path, "w") as file:
            file.writelines(strict_json(row) + "\n" for row in rows())
    else:
        cells = map(_as_cells, rows())
        first = next(cells)  # its keys are the header
        write_csv(path, list(first), ([row.get(key, "") for key in first] for row in chain([first], cells)))
    with suppress(OSError):  # without the marker, a later job merely refuses to replace the file
        marker = _marker_of(path)
        marker.parent.mkdir(parents=True, exist_ok=True)
        marker.touch()
    return count


def _coco_results(row: dict[str, Any], category_ids: dict[str, int]) -> Iterator[dict[str, Any]]:
    """Yield COCO's entry for each box that was found in one image.

    If a box's class is not in `category_ids`, the entry's `category_id` is the class's name. If the class has no name
    either, the `category_id` is the class's index plus 1.
    """
    for (left, top, right, bottom), score, name in zip(row["boxes"], row["scores"], row["prediction"], strict=True):
        yield {
            "image_id": row.get("image_id", row["index"]),
            "category_id": category_ids.get(name, name + 1 if isinstance(name, int) else name),
            "bbox": [left, top, right - left, bottom - top],
            "score": score,
        } | ({"file_name": row["sample"]} if "sample" in row else {})


def _as_plain(key: str, value: Any, classes: list[str]) -> Any:
    """Convert one sample's value in the column `key` to plain Python, with class names in place of class indices."""
    value = value.tolist() if hasattr(value, "tolist") else value

    def class_name(label: Any) -> Any:
        return classes[label] if type(label) is int and 0 <= label < len(classes) else label

    if key in _CLASS_COLUMNS:
        return list(map(class_name, value)) if isinstance(value, list) else class_name(value)
    if key == CLASS_PROBABILITY and isinstance(value, list) and len(set(classes)) == len(value):
        return dict(zip(classes, value, strict=True))
    return value


def _as_cells(row: dict[str, Any]) -> dict[str, Any]:
    """Flatten a row for CSV: a dict gets a column for each key, and a list becomes JSON in one cell."""
    cells: dict[str, Any] = {}
    for key, value in row.items():
        cells |= {f"{key}/{name}": cell for name, cell in value.items()} if isinstance(value, dict) else {key: value}
    return {
        key: json.dumps(cell, ensure_ascii=False) if isinstance(cell, list) else cell for key, cell in cells.items()
    }


def _as_columns(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Transpose the rows for a torch file. A column of tensors of one shape is stacked. Other columns are lists."""
    columns = {}
    for key in rows[0]:
        values = [row[key] for row in rows]
        is_uniform = isinstance(values[0], Tensor) and len({value.shape for value in values}) == 1
        columns[key] = torch.stack(values) if is_uniform else values
    return columns
