"""Reads *records*, which are dicts of named fields, from JSON, Parquet, Arrow and tar files through one interface.

Each record comes with its *place*: a text such as "a.jsonl, line 3", which error messages use to point to the record.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from harness.data.formats import arrow_files, tar_files, text_files
from harness.data.formats.text_files import normalize_name
from harness.errors import Refusal, did_you_mean, listing

SUFFIXES = (".jsonl", ".ndjson", ".json", *arrow_files.SUFFIXES, *tar_files.SUFFIXES)


def holds_records(path: Path) -> bool:
    """Return whether `path` has the suffix of a file of records."""
    return text_files.suffix(path) in SUFFIXES


def read(path: Path, encoding: str | None, fields: list[str] | None = None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place and the content of each record in the file at `path`, whose texts are in `encoding`.

    `fields` names the fields that the caller needs. If a Parquet or Arrow file has all of these fields, its other
    columns are not read.
    """

    def choose_columns(columns: list[str]) -> list[str]:
        wanted = [column for column in columns if normalize_name(column) in map(normalize_name, fields or ())]
        return wanted if fields and len(wanted) >= len(fields) else columns

    suffix = text_files.suffix(path)
    if suffix in arrow_files.SUFFIXES:
        for number, row in enumerate(arrow_files.rows(path, choose_columns), start=1):
            yield f"{path}, row {number}", row
    elif suffix in tar_files.SUFFIXES:
        for sample in tar_files.samples(path, encoding):
            yield f"{path}, sample {sample['__key__']}", sample
    else:
        yield from text_files.json_records(path, encoding)


def class_names(path: Path, field: str) -> list[str] | None:
    """Return the class names that the file at `path` declares for the numbers in `field`, if it declares any."""
    declared = arrow_files.class_names(path) if text_files.suffix(path) in arrow_files.SUFFIXES else {}
    key = find_key(field, declared)
    return declared[key] if key else None


def find_key(field: str, keys: Iterable[str]) -> str | None:
    """Return the one of `keys` that matches `field`, or None if there is no match.

    An exact match wins. Otherwise a key matches if it is the only one that differs from `field` just in letter case or
    spacing.
    """
    if field in keys:
        return field
    matches = [key for key in keys if normalize_name(key) == normalize_name(field)]
    return matches[0] if len(matches) == 1 else None


def require_field(record: dict[str, Any], field: str, place: str, cure: str) -> Any:
    """Return the value of `field` in `record`. If it is missing, raise a `Refusal` with `place` and `cure`."""
    key = find_key(field, record)
    if key is None:
        raise missing_column(field, record, place, cure)
    return record[key]


def missing_column(column: str, present: Iterable[str], place: str, cure: str) -> Refusal:
    """Return the error for a missing `column`. Its message has the `place`, the `present` columns and the `cure`."""
    shown = [name[:40] for name in present]
    cause = f"{place}: no column {column!r}. The columns are: {listing(shown, 30)}."
    return Refusal(cause, f"{did_you_mean(column, shown)} {cure}".strip())
