"""Rows as aligned text, or as a CSV file that is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from harness.errors import Refusal
from harness.files import replacing


def number(value: object) -> str:
    """A value as a table shows it."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e4 or value.is_integer() else f"{value:.4g}"
    return "-" if value is None else str(value)


def metrics_line(metrics: Mapping[str, float]) -> str:
    """Names and values on one line."""
    return "  ".join(f"{name} {number(value)}" for name, value in metrics.items())


def as_text(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The rows in aligned columns."""
    cells = [[re.sub(r"[\x00-\x1f\x7f]+", " ", cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """UTF-8 with the mark that Excel wants. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def inert(cell: object) -> object:
        return "'" + cell if isinstance(cell, str) and re.match(r"[\t\r\n]|\s*[=+\-@＝＋－＠]", cell) else cell

    try:
        with replacing(path) as aside, aside.open("w", newline="", encoding="utf-8-sig", errors="replace") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(map(inert, header))
            writer.writerows(map(inert, row) for row in rows)
    except OSError as error:
        raise Refusal(f"cannot write {path}: {error.strerror}.", "Name another file.") from None
