"""Reading named columns from CSV and TSV as people really save them, or from a file of records."""

import contextlib
import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from harness.compat.limits import csv_field_limit
from harness.data.formats import records, text_files
from harness.data.formats.text_files import plain_name
from harness.errors import Refusal, did_you_mean, listing

Row = tuple[str, list[str]]  # its place, for messages, and its cells
SUFFIXES = (".csv", ".tsv", *records.SUFFIXES)
_CURE = "Set data.text_column and data.label_column."
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100  # lines


def read_columns(path: Path, columns: list[str], encoding: str | None, quoted: bool | None) -> Iterable[Row]:
    """Each row's cells in these columns. CSV and TSV come as a list; other files are read as the rows are taken."""
    if records.holds_records(path):
        return _record_rows(path, columns, encoding)
    with text_files.open_text(path, encoding) as file:
        lines = list(text_files.lines(file, path))
    if lines and lines[-1].strip() == "\x1a":
        lines.pop()
    with csv_field_limit(text_files.MAX_RECORD):
        return _delimited_rows(path, lines, columns, quoted)


def first_present(path: Path, choices: list[list[str]], encoding: str | None) -> list[str] | None:
    """The first of these sets of columns that a CSV or TSV file has."""
    with text_files.open_text(path, encoding) as file:
        lines = list(itertools.islice(text_files.lines(file, path), _HEADER_WITHIN + 5))
    for columns in choices:
        with contextlib.suppress(Refusal):
            _find_header(path, lines, columns)
            return columns
    return None


def _delimited_rows(path: Path, lines: list[str], columns: list[str], quoted: bool | None) -> list[Row]:
    start, dialect = _find_header(path, lines, columns)
    if quoted is not None or dialect["delimiter"] != "\t":
        return list(_rows(path, lines, start, columns, dialect, quoted is not False))
    # Spreadsheets quote TSV cells; most corpora do not, and a quotation mark in them is text.
    readings, errors = [], []
    for quoting in (True, False):
        try:
            readings.append(list(_rows(path, lines, start, columns, dialect, quoting)))
        except Refusal as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    if len(readings[0]) != len(readings[-1]):
        starts = {place for place, _ in readings[0]}
        place = next(place for place, _ in readings[-1] if place not in starts)
        raise Refusal(
            f"{place}: this is a row if quotation marks are text, and part of a quoted cell if not.",
            "Set data.quoted=false or true.",
        )
    return readings[0]


def _find_header(path: Path, lines: list[str], columns: list[str]) -> tuple[int, dict[str, Any]]:
    """The first line that, under some delimiter, has all the columns. Titles above it are passed over."""
    wanted = {plain_name(column) for column in columns}
    best: tuple[tuple[int, int], int, list[str]] = ((0, 0), 0, [])
    for (index, line), delimiter in itertools.product(enumerate(lines[:_HEADER_WITHIN]), _DELIMITERS):
        try:
            cells = next(csv.reader(lines[index : index + 5], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            continue
        found = wanted & set(map(plain_name, cells))
        if found == wanted:
            spaced = line.count(delimiter + " ") == line.count(delimiter)
            return index, {"delimiter": delimiter, "skipinitialspace": spaced}
        if (score := (len(found), min(2, sum(map(bool, cells))))) > best[0]:
            best = (score, index, [cell.strip() for cell in cells if cell.strip()])
    if not best[2]:
        raise Refusal(f"{path} is empty.")
    raise _no_column(path, best[1] + 1, columns, best[2])


def _no_column(path: Path, line: int, columns: list[str], present: list[str]) -> Refusal:
    missing = next(column for column in columns if plain_name(column) not in map(plain_name, present))
    shown = [name[:40] for name in present]
    return Refusal(
        f"{path}, line {line}: no column {missing!r}. The columns are: {listing(shown, 30)}.",
        f"{did_you_mean(missing, shown)} {_CURE}".strip(),
    )


def _places(path: Path, line: int, columns: list[str], header: list[str]) -> list[int]:
    places = []
    for column in columns:
        alike = [place for place, name in enumerate(header) if plain_name(name) == plain_name(column)]
        alike = [place for place in alike if header[place] == column] or alike
        if not alike:
            raise _no_column(path, line, columns, header)
        if len(alike) > 1:
            raise Refusal(f"{path}, line {line}: {len(alike)} columns are called {column!r}.", "Rename all but one.")
        places += alike
    return places


def _rows(
    path: Path, lines: list[str], start: int, columns: list[str], dialect: dict[str, Any], quoted: bool
) -> Iterator[Row]:
    reader = csv.reader(lines[start:], strict=True, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, **dialect)
    line = start + 1
    try:
        header = next(reader)
        places = _places(path, line, columns, header)
        width = max(place for place, name in enumerate(header) if name.strip()) + 1
        line, usual = start + reader.line_num + 1, 0
        for cells in reader:
            if any(cell.strip() for cell in cells) and [cell.lstrip("\ufeff") for cell in cells] != header:
                usual = usual or max(len(header), len(cells))  # some programs end every row with a delimiter
                if not max(places) < len(cells) <= usual or any(cell.strip() for cell in cells[width:]):
                    raise Refusal(
                        f"{path}, line {line}: {len(cells)} cell(s), but the header has {width}.",
                        f"A cell that holds {dialect['delimiter']!r} or a line break must be in double quotes.",
                    )
                yield f"{path}, line {line}", [cells[place] for place in places]
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise Refusal(
            f"{path}, line {line}: {error}.", "Close the quoted cell that starts there, and double any quote in it."
        ) from None


def _record_rows(path: Path, columns: list[str], encoding: str | None) -> Iterator[Row]:
    """A null is an empty cell."""
    for place, record in records.read(path, encoding, columns):
        cells = [records.value(record, column, place, _CURE) for column in columns]
        if any(isinstance(cell, list | dict | bytes) for cell in cells):
            raise Refusal(f"{place}: a list, an object or bytes, where one text or one label belongs.")
        yield place, ["" if it is None else json.dumps(it) if isinstance(it, int | float) else str(it) for it in cells]
