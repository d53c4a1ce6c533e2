"""Reads named columns from a table: a CSV or TSV file, or any file that the module `records` reads.

In a CSV or TSV file, the reader detects the delimiter. It skips titles above the header, empty rows and repetitions of
the header.
"""

import contextlib
import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from harness.data.formats import records, text_files
from harness.data.formats.text_files import normalize_name
from harness.errors import Refusal

Row = tuple[str, list[str]]  # the row's place in the file, for messages, and its cells
SUFFIXES = (".csv", ".tsv", *records.SUFFIXES)
_CURE = "Set data.text_column and data.label_column."
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 100
_MAX_HEADER_LINES = 5  # A quoted name may contain line breaks.


def read_columns(path: Path, columns: list[str], encoding: str | None, quoted: bool | None) -> Iterable[Row]:
    """Return the rows of a table. A CSV or TSV file is read whole, and a file of records lazily.

    Args:
        path: The table's file.
        columns: The names of the columns to return, in this order. They match in any letter case and spacing.
        encoding: `data.encoding`.
        quoted: Whether quotation marks enclose cells. None means true for a CSV file. For a TSV file, None makes the
            reader try both ways.

    Raises:
        Refusal: A column is missing, a row is malformed, or the quoting of a TSV file is ambiguous.
    """
    if records.holds_records(path):
        return _record_rows(path, columns, encoding)
    with text_files.open_text(path, encoding) as file:
        lines = list(text_files.lines(file, path))
    if lines and lines[-1].strip() == "\x1a":  # the end-of-file mark of DOS
        lines.pop()
    previous_limit = csv.field_size_limit(text_files.MAX_RECORD)
    try:
        return _delimited_rows(path, lines, columns, quoted)
    finally:
        csv.field_size_limit(previous_limit)  # The limit is process-wide, and so applies to the user's code too.


def read_as_records(
    path: Path, columns: list[str], optional_columns: Iterable[str], encoding: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place of each row in the CSV or TSV file at `path`, and a dict of the row's cells by column.

    The dict has all `columns`, and each of the `optional_columns` that the file has. `encoding` is `data.encoding`.
    """
    for name in optional_columns:
        columns = first_present(path, [[*columns, name]], encoding) or columns
    for place, cells in read_columns(path, columns, encoding, None):
        yield place, dict(zip(columns, cells, strict=True))


def first_present(path: Path, choices: list[list[str]], encoding: str | None) -> list[str] | None:
    """Return the first list of columns in `choices` that the CSV or TSV file at `path` has in full, or None.

    `encoding` is `data.encoding`.
    """
    with text_files.open_text(path, encoding) as file:
        lines = list(itertools.islice(text_files.lines(file, path), _HEADER_SEARCH_LINES + _MAX_HEADER_LINES))
    for columns in choices:
        with contextlib.suppress(Refusal):
            _find_header(path, lines, columns)
            return columns
    return None


def _delimited_rows(path: Path, lines: list[str], columns: list[str], quoted: bool | None) -> list[Row]:
    start, dialect = _find_header(path, lines, columns)
    if quoted is not None or dialect["delimiter"] != "\t":
        return list(_parse_rows(path, lines, start, columns, dialect, quoted is not False))
    # Spreadsheets put TSV cells in quotation marks, whereas in most corpora a quotation mark is ordinary text. So the
    # file is parsed in both ways, and is refused if both succeed but give different numbers of rows.
    readings, errors = [], []
    for quoting in (True, False):
        try:
            readings.append(list(_parse_rows(path, lines, start, columns, dialect, quoting)))
        except Refusal as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    if len(readings[0]) != len(readings[-1]):
        quoted_rows = dict(readings[0])
        place = next(place for place, _ in readings[-1] if place not in quoted_rows)
        cause = f"{place}: this line is a new row if quotation marks are plain text, and otherwise is inside a cell."
        raise Refusal(cause, "Set data.quoted=false or true.")
    return readings[0]


def _find_header(path: Path, lines: list[str], columns: list[str]) -> tuple[int, dict[str, Any]]:
    """Return the index of the header in `lines`, and the options with which `csv.reader` parses the file.

    The header is the first line that has all `columns` when it is split at one of the usual delimiters. If there is no
    such line, the error shows the line that looks most like a header.
    """
    wanted = set(map(normalize_name, columns))
    best_score, best_index, best_cells = (0, 0), 0, []
    # A header of one column fits every delimiter, so the one that the file's name promises is tried first.
    delimiters = "\t" + _DELIMITERS if text_files.suffix(path) == ".tsv" else _DELIMITERS
    for (index, line), delimiter in itertools.product(enumerate(lines[:_HEADER_SEARCH_LINES]), delimiters):
        reader = csv.reader(lines[index : index + _MAX_HEADER_LINES], delimiter=delimiter, skipinitialspace=True)
        try:
            cells = next(reader, [])
        except csv.Error:
            continue
        found = wanted & set(map(normalize_name, cells))
        if found == wanted:
            is_spaced = line.count(delimiter + " ") == line.count(delimiter)
            return index, {"delimiter": delimiter, "skipinitialspace": is_spaced}
        # A line with several cells ranks above a title, which has one.
        score = (len(found), min(2, sum(map(bool, cells))))
        if score > best_score:
            best_score, best_index, best_cells = score, index, [cell.strip() for cell in cells if cell.strip()]
    if not best_cells:
        raise Refusal(f"{path} is empty.")
    missing = next(column for column in columns if normalize_name(column) not in map(normalize_name, best_cells))
    raise records.missing_column(missing, best_cells, f"{path}, line {best_index + 1}", _CURE)


def _column_index(column: str, header: list[str], place: str) -> int:
    """Return the position of `column` in `header`. An exact match wins over one in another case or spacing."""
    matches = [index for index, name in enumerate(header) if normalize_name(name) == normalize_name(column)]
    matches = [index for index in matches if header[index] == column] or matches
    if not matches:
        raise records.missing_column(column, header, place, _CURE)
    if len(matches) > 1:
        raise Refusal(f"{place}: {len(matches)} columns are called {column!r}.", "Rename all but one.")
    return matches[0]


def _parse_rows(
    path: Path, lines: list[str], start: int, columns: list[str], dialect: dict[str, Any], quoted: bool
) -> Iterator[Row]:
    """Yield the rows below the header, which begins at `lines[start]`."""
    reader = csv.reader(lines[start:], strict=True, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, **dialect)
    line = start + 1  # the number of the line on which the row that is being read begins
    try:
        header = next(reader)
        indices = [_column_index(column, header, f"{path}, line {line}") for column in columns]
        width = max(index for index, name in enumerate(header) if name.strip()) + 1
        max_cells = 0
        line = start + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells)) and [cell.lstrip("\ufeff") for cell in cells] != header:
                # Some programs put a delimiter at the end of every row except the header, which adds an empty cell. So
                # a row may have as many cells as the header or as the first row, whichever has more.
                max_cells = max_cells or max(len(header), len(cells))
                if not max(indices) < len(cells) <= max_cells or any(map(str.strip, cells[width:])):
                    cure = f"A cell that holds {dialect['delimiter']!r} or a line break must be in double quotes."
                    raise Refusal(f"{path}, line {line}: {len(cells)} cell(s), but the header has {width}.", cure)
                yield f"{path}, line {line}", [cells[index] for index in indices]
            line = start + reader.line_num + 1
    except csv.Error as error:
        cure = "Close the quoted cell that starts there, and double any quote in it."
        raise Refusal(f"{path}, line {line}: {error}.", cure) from None


def _record_rows(path: Path, columns: list[str], encoding: str | None) -> Iterator[Row]:
    for place, record in records.read(path, encoding, columns):
        values = [records.require_field(record, column, place, _CURE) for column in columns]
        yield place, [_as_cell(value, place) for value in values]


def _as_cell(value: Any, place: str) -> str:
    if isinstance(value, list | dict | bytes):
        raise Refusal(f"{place}: a field holds a list, an object or bytes, but must hold one text or one label.")
    if value is None:
        return ""
    return json.dumps(value) if isinstance(value, int | float) else str(value)
