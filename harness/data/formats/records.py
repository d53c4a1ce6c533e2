"""Records with named fields, alike from JSON, Parquet, Arrow and tar files."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from harness.data.formats import arrow_files, tar_files, text_files
from harness.data.formats.text_files import plain_name
from harness.errors import Refusal, did_you_mean, listing

SUFFIXES = (".jsonl", ".ndjson", ".json", *arrow_files.SUFFIXES, *tar_files.SUFFIXES)


def holds_records(path: Path) -> bool:
    """Whether the name says that it is such a file."""
    return text_files.suffix(path) in SUFFIXES


def read(path: Path, encoding: str | None, fields: list[str] | None = None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record, after its place for messages. If a file has all these `fields`, it need not read the others."""

    def choose(columns: list[str]) -> list[str]:
        wanted = [it for it in columns if plain_name(it) in map(plain_name, fields or ())]
        return wanted if fields and len(wanted) >= len(fields) else columns

    kind = text_files.suffix(path)
    if kind in arrow_files.SUFFIXES:
        yield from ((f"{path}, row {at}", row) for at, row in enumerate(arrow_files.rows(path, choose), start=1))
    elif kind in tar_files.SUFFIXES:
        yield from ((f"{path}, sample {it['__key__']}", it) for it in tar_files.samples(path, encoding))
    else:
        yield from text_files.json_records(path, encoding)


def class_names(path: Path, field: str) -> list[str] | None:
    """The names that the file itself gives to the numbers in this field."""
    named = arrow_files.class_names(path) if text_files.suffix(path) in arrow_files.SUFFIXES else {}
    return named[key] if (key := key_for(field, named)) else None


def key_for(field: str, keys: Iterable[str]) -> str | None:
    """The key of this name; or else the only one that differs from it just in letter case or spacing."""
    if field in keys:
        return field
    alike = [key for key in keys if plain_name(key) == plain_name(field)]
    return alike[0] if len(alike) == 1 else None


def value(record: dict[str, Any], field: str, place: str, cure: str) -> Any:
    """A field that the record must have."""
    if (key := key_for(field, record)) is None:
        shown = [name[:40] for name in record]
        raise Refusal(
            f"{place}: no column {field!r}. The columns are: {listing(shown, 30)}.",
            f"{did_you_mean(field, shown)} {cure}".strip(),
        )
    return record[key]
