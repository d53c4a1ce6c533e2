"""Formats numbers and tables as text, and writes CSV files that are safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from harness.errors import Refusal
from harness.files import atomic_write


def format_number(value: object) -> str:
    """Format `value` for a table. A float gets four digits, or no decimals if it is large or whole. None is a dash."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e4 or value.is_integer() else f"{value:.4g}"
    return "-" if value is None else str(value)


def names_of(classes: Sequence[str], count: int) -> list[str]:
    """Return a name for each of `count` classes. If `classes` has too few names, indices fill the rest."""
    return [*classes[:count], *map(str, range(len(classes), count))]


def format_metrics(metrics: Mapping[str, float]) -> str:
    """Format the names and values of `metrics` on one line."""
    return "  ".join(f"{name} {format_number(value)}" for name, value in metrics.items())


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` in aligned columns below `header`. Control characters in a cell become spaces."""
    table = Table(*(Column(Text(name)) for name in header), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(re.sub(r"[\x00-\x1f\x7f]+", " ", cell)) for cell in row))
    output = io.StringIO()
    Console(file=output, width=10_000, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


@contextmanager
def output_file(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Open a file that replaces `path` if the block succeeds. `mode` and `options` are as for `open`.

    Raises:
        Refusal: The file cannot be written.
    """
    try:
        with atomic_write(path) as temporary, temporary.open(mode, **options) as file:
            yield file
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}.", "Name another file.") from None


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write `header` and `rows` to the CSV file `path`, in UTF-8 with the byte-order mark that Excel needs."""
    with output_file(path, "w", newline="", encoding="utf-8-sig", errors="replace") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_escape_formula, header))
        writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula. A number such as -1 is left as is."""
    if not isinstance(cell, str) or re.fullmatch(r"[+-][0-9]+(\.[0-9]+)?", cell):
        return cell
    return "'" + cell if re.match(r"[\t\r\n]|\s*[=+\-@＝＋－＠]", cell) else cell
