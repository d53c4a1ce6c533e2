"""Each sample's prediction, as a row of a CSV file, a line of JSON, or in a torch file."""

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint import inputs
from harness.errors import Refusal
from harness.files import replacing, strict_json
from harness.reporting.tables import write_csv
from harness.tasks.tally import BY_CLASS, UNLISTED

Batch = tuple[Sequence[int], dict[str, Any]]  # samples' indices, and columns with a row for each
_CLASS_COLUMNS = ("label", "prediction")  # in which whole numbers are classes


def require_writable(path: Path, *settings: Any) -> None:
    """Refuse a file that could not be written at the end, that the settings name, or that holds anything else."""
    inputs.require_none(path, *settings)
    if path.is_file() and path.stat().st_size and not _holds_predictions(path):
        raise Refusal(f"{path} exists, and does not hold predictions.", "Remove it, or name another file.")
    nearest = next(it for it in path.absolute().parents if it.exists())
    if path.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise Refusal(f"cannot write {path}.", "Name a file in a folder that you may write to.")


def _holds_predictions(path: Path) -> bool:
    """A dataset may read any file, whatever the settings say. So only what `write` has written is replaced."""
    try:
        if path.suffix.lower() in (".pt", ".pth"):
            return next(iter(torch.load(path, "cpu", mmap=True))) == "index"
        with path.open(encoding="utf-8-sig") as file:
            return file.read(16).startswith(("index,", '"index",', '{"index": '))
    except Exception:  # whatever it is, it is something else
        return False


def write(path: Path, batches: Iterable[Batch], classes: list[str] | None, dataset: Any) -> int:
    """In the format of the file's suffix, by default CSV. Returns the number of rows."""
    counter = itertools.count()
    is_torch = path.suffix.lower() in (".pt", ".pth")
    rows = (row for row, _ in zip(_rows(batches, classes, dataset, is_torch), counter, strict=False))
    if is_torch or path.suffix.lower() in (".jsonl", ".ndjson"):
        try:
            with replacing(path) as aside, aside.open("wb") as file:
                if is_torch:
                    torch.save(_columns(list(rows)), file)
                file.writelines((strict_json(row) + "\n").encode() for row in rows)
        except OSError as error:
            raise Refusal(f"cannot write {path}: {error.strerror}.", "Name another file.") from None
    else:
        cells = map(_cells, rows)
        first = next(cells)
        write_csv(path, list(first), ([row.get(key, "") for key in first] for row in itertools.chain([first], cells)))
    return next(counter)


def _rows(batches: Iterable[Batch], classes: list[str] | None, dataset: Any, as_tensors: bool) -> Iterator[Any]:
    for indices, columns in batches:
        for place, index in enumerate(indices):
            row = {"index": index} | ({"sample": dataset.sample_name(index)} if hasattr(dataset, "sample_name") else {})
            for key, values in ((key, it) for key, it in columns.items() if key != UNLISTED):
                row.setdefault(key, values[place] if as_tensors else _plain(key, values[place], classes or []))
            if "generated" in row and hasattr(dataset, "text_of"):
                row["generated"] = dataset.text_of(row["generated"])
            yield row


def _plain(key: str, value: Any, classes: list[str]) -> Any:
    """With class names for class numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value

    def named(it: Any) -> Any:
        return classes[it] if type(it) is int and 0 <= it < len(classes) else it

    if key in _CLASS_COLUMNS:
        return list(map(named, value)) if isinstance(value, list) else named(value)
    if key == BY_CLASS and isinstance(value, list) and len(set(classes)) == len(value):
        return dict(zip(classes, value, strict=True))
    return value


def _cells(row: dict[str, Any]) -> dict[str, Any]:
    """A mapping gets a column for each key, and a list is JSON in one cell."""
    cells: dict[str, Any] = {}
    for key, value in row.items():
        cells |= {f"{key}/{name}": it for name, it in value.items()} if isinstance(value, dict) else {key: value}
    return {key: json.dumps(it, ensure_ascii=False) if isinstance(it, list) else it for key, it in cells.items()}


def _columns(rows: list[dict[str, Any]]) -> dict[str, Any]:
    """Tensors of one shape are stacked."""
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    alike = [key for key, it in columns.items() if isinstance(it[0], Tensor) and len({row.shape for row in it}) == 1]
    return columns | {key: torch.stack(columns[key]) for key in alike}
