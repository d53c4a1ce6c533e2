"""Reading the rows of Parquet and Arrow files, a few at a time, through pyarrow."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.errors import Refusal, first_line
from harness.pulse import heartbeat

SUFFIXES = (".parquet", ".pq", ".arrow", ".feather")
_ROWS_AT_ONCE = 256


def rows(path: Path, choose: Callable[[list[str]], list[str]]) -> Iterator[dict[str, Any]]:
    """Each row, with the columns that `choose` takes from those that the file has."""
    with _opened(path) as (schema, batches):
        for batch in batches(choose(schema.names)):
            for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                heartbeat()
                yield from batch.slice(start, _ROWS_AT_ONCE).to_pylist()


def class_names(path: Path) -> dict[str, list[str]]:
    """By column, the names behind the numbers of Hugging Face's ClassLabel."""
    with _opened(path) as (schema, _):
        stated = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = stated.get("info", {}).get("features") or {}
    return {name: it["names"] for name, it in features.items() if isinstance(it, dict) and it.get("names")}


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Callable[[list[str]], Iterator[Any]]]]:
    """The schema, and a function from columns to the record batches."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise Refusal(f"reading {path} needs pyarrow.", "Install the parquet extra.") from None
    try:
        with pa.OSFile(str(path)) as file:
            start = file.read(6)
            file.seek(0)
            if start.startswith(b"PAR1") or path.suffix.lower() in (".parquet", ".pq"):
                table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                yield table.schema_arrow, lambda it: table.iter_batches(_ROWS_AT_ONCE, columns=it, use_threads=False)
            else:
                reader = pa.ipc.open_file(file) if start == b"ARROW1" else pa.ipc.open_stream(file)
                batches = map(reader.get_batch, range(reader.num_record_batches)) if start == b"ARROW1" else reader
                yield reader.schema, lambda it: (batch.select(it) for batch in batches)
    except OverflowError as error:
        raise Refusal(f"{path} has a value that Python cannot hold: {error}.", "Drop or mend that column.") from None
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise Refusal(
            f"{path} is damaged, cut short, or not Parquet or Arrow: {first_line(error)}", "Fetch or write it again."
        ) from None
