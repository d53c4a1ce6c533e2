"""Reads the rows of Parquet and Arrow files through pyarrow, a few at a time, so that no file is loaded whole."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from harness.errors import Refusal, first_line
from harness.liveness import heartbeat

SUFFIXES = (".parquet", ".pq", ".arrow", ".feather")
_ROWS_AT_ONCE = 256


def rows(path: Path, choose_columns: Callable[[list[str]], list[str]]) -> Iterator[dict[str, Any]]:
    """Yield each row of the file at `path` as a dict.

    `choose_columns` is given the names of the file's columns, and returns the ones to read. Raises `Refusal` if the
    file is damaged or pyarrow is not installed.
    """
    with _open(path) as (schema, read_batches):
        for batch in read_batches(columns=choose_columns(schema.names)):
            for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                heartbeat()
                yield from batch.slice(start, _ROWS_AT_ONCE).to_pylist()


def class_names(path: Path) -> dict[str, list[str]]:
    """Return the class names of each column that the file at `path` declares as a Hugging Face `ClassLabel`."""
    with _open(path) as (schema, _):
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features") or {}
    # A column of lists declares its class names one level deeper, under the key "feature".
    items = {column: info.get("feature", info) for column, info in features.items() if isinstance(info, dict)}
    return {column: info["names"] for column, info in items.items() if isinstance(info, dict) and info.get("names")}


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, Callable[..., Iterator[Any]]]]:
    """Yield the file's schema, and a function that takes `columns` and iterates over the record batches."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise Refusal(f"reading {path} needs pyarrow.", "Install the parquet extra.") from None
    try:
        with pa.OSFile(str(path)) as file:
            magic = file.read(6)
            file.seek(0)
            if magic.startswith(b"PAR1") or path.suffix.lower() in (".parquet", ".pq"):
                table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                yield table.schema_arrow, partial(table.iter_batches, _ROWS_AT_ONCE, use_threads=False)
                return
            if magic == b"ARROW1":
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = reader = pa.ipc.open_stream(file)
            yield reader.schema, lambda columns: (batch.select(columns) for batch in batches)
    except OverflowError as error:
        raise Refusal(f"{path} has a value that Python cannot hold: {error}.", "Drop or mend that column.") from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = f"{path} is damaged, cut short, or not Parquet or Arrow: {first_line(error)}"
        raise Refusal(cause, "Fetch or write it again.") from None
