"""Opening text as people save it: gzipped or not, in any usual encoding, with any line ending."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from harness import charsets
from harness.errors import Refusal, first_line

MAX_RECORD = 64 * 2**20  # characters in one line of JSON Lines or one row of a table
_BLANK = re.compile(r"[\s\ufeff\x1a]*")

_listeners: list[dict[Path, str]] = []


def suffix(path: Path) -> str:
    """The extension in lower case, under any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def noting(notes: list[str]) -> Iterator[None]:
    """Add to the notes each encoding that is guessed inside the block."""
    guesses: dict[Path, str] = {}
    _listeners.append(guesses)
    try:
        yield
    finally:
        _listeners.pop()
    notes += [f"{path} {doubt}; if that is wrong, set data.encoding" for path, doubt in list(guesses.items())[:5]]
    if len(guesses) > 5:
        notes.append(f"the encodings of {len(guesses) - 5:,} more file(s) are guesses too")


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """All line endings read as a newline. Of several encodings, joined by commas, the first that fits is used."""
    try:
        with _open_bytes(path) as raw:
            encoding = _chosen(raw, path, encoding)
            raw.seek(0)
            yield io.TextIOWrapper(raw, encoding, newline=None)
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        raise Refusal(f"data.encoding is {encoding}, which is no encoding.", "Try utf-8 or cp1252.") from None
    except UnicodeError as error:
        raise Refusal(f"{path} is not valid {encoding}: {first_line(error)}.", "Set data.encoding.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Refusal(f"{path} is a damaged or incomplete gzip file: {first_line(error)}") from None


def lines(file: TextIO, path: Path) -> Iterator[str]:
    """The file's lines, refusing one that is too long to hold."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), start=1):
        if len(line) > MAX_RECORD:
            raise Refusal(f"{path}, line {number}: longer than the limit of {MAX_RECORD:,} characters.", "Split it.")
        yield line


def json_records(path: Path, encoding: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each object of JSON Lines or of one JSON list, after its place for messages."""
    with open_text(path, encoding) as file:
        is_list = file.read(4096).lstrip("\ufeff \n\t").startswith("[")
        file.seek(0)
        for place, record in _items(file, path) if is_list else _json_lines(file, path):
            if not isinstance(record, dict):
                raise Refusal(f"{place}: not a JSON object.", "Write each record as {...}.")
            yield place, record


def _json_lines(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines(file, path), start=1):
        if line := line.strip().strip("\ufeff\x1a"):  # files that were joined with cat, or ended by DOS
            try:
                yield f"{path}, line {number}", json.loads(line)
            except (ValueError, RecursionError) as error:
                raise Refusal(
                    f"{path}, line {number}: not JSON ({error}).", "Write an object a line, or one list of objects."
                ) from None


def _items(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    """The items of one JSON list. Only a stretch of the file is in memory at a time."""
    decode, text, at = json.JSONDecoder().raw_decode, "", 0

    def read_more() -> bool:
        nonlocal text, at
        text, at = text[at:] + (more := file.read(max(2**16, len(text) - at))), 0
        return bool(more)

    def next_sign() -> str:
        nonlocal at
        while (at := _BLANK.match(text, at).end()) == len(text) and read_more():  # type: ignore[union-attr]
            pass
        return text[at : at + 1]

    cure, number = "Write one list of objects, or an object a line.", 0
    while next_sign() == ("," if number else "["):
        at, number = at + 1, number + 1
        if next_sign() == "]" and number == 1:
            break
        while True:
            try:
                item, at = decode(text, at)
                break
            except (ValueError, RecursionError) as error:  # the item may only be cut short by the end of the stretch
                is_too_long = len(text) - at > MAX_RECORD
                if is_too_long or not read_more():
                    cause = f"not JSON ({getattr(error, 'msg', error)})"
                    cause += f", or longer than the limit of {MAX_RECORD:,} characters" * is_too_long
                    raise Refusal(f"{path}, item {number}: {cause}.", cure) from None
        yield f"{path}, item {number}", item
    is_closed, at = next_sign() == "]", at + 1
    if not is_closed or next_sign():
        raise Refusal(f"{path} is not JSON: after item {number}, the list does not go on or end as one does.", cure)


def plain_name(column: str) -> str:
    """A column's name without the differences that people do not mean."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", str(column)).casefold()


def _open_bytes(path: Path) -> BinaryIO:
    try:
        with path.open("rb") as file:
            zipped = file.read(2) == b"\x1f\x8b"
        return gzip.open(path) if zipped else path.open("rb")  # type: ignore[return-value]
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}.") from None


def _chosen(raw: BinaryIO, path: Path, given: str | None) -> str:
    if given and "," not in given:
        return given
    if (start := raw.read(4)) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"%PDF"):
        if start == b"PAR1":
            raise Refusal(f"{path} is a Parquet file.", "End its name with .parquet.")
        raise Refusal(f"{path} is a spreadsheet, an archive or a document, not text.", "Save it as CSV or plain text.")
    raw.seek(0)
    try:
        found = charsets.detect(raw, given.split(",") if given else None)
    except charsets.Undecodable as error:
        raise Refusal(f"{path}, {error}.", "Mend that line, or set data.encoding.") from None
    for guesses in _listeners if found.doubt else ():
        guesses[path] = found.doubt
    return found.name
