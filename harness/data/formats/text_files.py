"""Opens text and JSON files, which may be gzipped, and may have any encoding and any line endings."""

import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from harness.errors import Refusal, first_line
from harness.files import encoding_of

MAX_RECORD = 64 * 2**20  # the most characters in a line of JSON Lines, an item of a JSON list or a row of a table
_BLANK = re.compile(r"[\s\ufeff\x1a]*")
_CONTROL_CODES = re.compile(r"[\x00-\x08\x0e-\x19]")  # UTF-16 that is decoded as UTF-8 is full of these.
_SET_ENCODING = "Set data.encoding to the one that it was saved in, such as cp1252 or utf-16-le."


def suffix(path: Path) -> str:
    """Return the extension of `path` in lower case, ignoring a final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def normalize_name(column: str) -> str:
    """Return the name `column` in a form that ignores letter case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", str(column)).casefold()


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open the text file at `path`, which may be gzipped. Every line ending is read as a newline.

    A byte-order mark decides the file's encoding. A file without one is decoded with `encoding`, or as UTF-8 if that is
    None. Raises `Refusal` if the file is unreadable or is not text. An error in decoding or decompressing the file
    inside the `with` block becomes a `Refusal` too.
    """
    try:
        with _open_bytes(path) as raw:
            start = raw.read(4096)
            encoding = encoding_of(start, encoding)
            _require_text(start, path, encoding)
            raw.seek(0)
            yield io.TextIOWrapper(raw, encoding)
    except LookupError as error:
        if type(error) is not LookupError:  # a KeyError or an IndexError from the caller's block
            raise
        raise Refusal(f"data.encoding is {encoding}, which is not a known encoding.", "Try utf-8 or cp1252.") from None
    except UnicodeError:
        raise Refusal(f"{path}, line {_first_bad_line(path, encoding)}: not valid {encoding}.", _SET_ENCODING) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise Refusal(f"{path} is a damaged or incomplete gzip file: {first_line(error)}") from None


def lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield the lines of `file`. Raises `Refusal`, naming `path`, at a line that is longer than `MAX_RECORD`."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD + 1), ""), start=1):
        if len(line) > MAX_RECORD:
            raise Refusal(f"{path}, line {number}: longer than the limit of {MAX_RECORD:,} characters.", "Split it.")
        yield line


def json_records(path: Path, encoding: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place and the content of each object in the file at `path`, which is JSON Lines or one JSON list.

    The place is a text for messages, such as "a.jsonl, line 3". `encoding` is as for `open_text`. Raises `Refusal` at
    invalid JSON, and at a record that is not an object.
    """
    with open_text(path, encoding) as file:
        is_list = file.read(4096).lstrip("\ufeff \n\t").startswith("[")
        file.seek(0)
        parse = _list_items if is_list else _json_lines
        for place, record in parse(file, path):
            if not isinstance(record, dict):
                raise Refusal(f"{place}: not a JSON object.", "Write each record as {...}.")
            yield place, record


def _json_lines(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(lines(file, path), start=1):
        # Files that were joined with cat have byte-order marks inside, and DOS ends a file with \x1a.
        if line := line.strip().strip("\ufeff\x1a"):
            place = f"{path}, line {number}"
            try:
                yield place, json.loads(line)
            except (ValueError, RecursionError) as error:
                cure = "Write one object on each line, or one list of objects."
                raise Refusal(f"{place}: not JSON ({error}).", cure) from None


def _list_items(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the place and the value of each item of one JSON list, holding only a window of the file in memory."""
    decode = json.JSONDecoder().raw_decode
    window, cursor = "", 0

    def read_more() -> bool:
        """Drop the window's parsed part, and append more of the file. Return False at the end of the file.

        Each call reads at least as much text as the window still has unparsed. So the window doubles while an item
        does not fit in it, and a long item needs only a few attempts to parse.
        """
        nonlocal window, cursor
        more = file.read(max(2**16, len(window) - cursor))
        window, cursor = window[cursor:] + more, 0
        return bool(more)

    def peek() -> str:
        """Move the cursor past any blanks, and return the character there, or "" at the end of the file."""
        nonlocal cursor
        while True:
            cursor = _BLANK.match(window, cursor).end()  # type: ignore[union-attr]
            if cursor < len(window) or not read_more():
                return window[cursor : cursor + 1]

    cure = "Write one list of objects, or one object on each line."
    number = 0
    while peek() == ("," if number else "["):
        cursor += 1
        number += 1
        if peek() == "]" and number == 1:  # an empty list
            break
        while True:
            try:
                item, cursor = decode(window, cursor)
                break
            except (ValueError, RecursionError) as error:  # The item may be valid, and only reach beyond the window.
                cause = f"{path}, item {number}: not JSON ({getattr(error, 'msg', error)})"
                if len(window) - cursor > MAX_RECORD:
                    raise Refusal(f"{cause}, or longer than the limit of {MAX_RECORD:,} characters.", cure) from None
                if not read_more():
                    raise Refusal(f"{cause}.", cure) from None
        yield f"{path}, item {number}", item
    is_closed = peek() == "]"
    cursor += 1
    if not is_closed or peek():
        raise Refusal(
            f"{path} is not JSON: after item {number}, the list is malformed or is followed by more text.", cure
        )


def _open_bytes(path: Path) -> BinaryIO:
    """Open a file for reading bytes, and decompress it if its content is gzipped, whatever its name is."""
    try:
        with path.open("rb") as file:
            is_gzipped = file.read(2) == b"\x1f\x8b"
        return gzip.open(path) if is_gzipped else path.open("rb")  # type: ignore[return-value]
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}.") from None


def _require_text(start: bytes, path: Path, encoding: str) -> None:
    """Refuse a file whose first bytes, `start`, show a binary format or the wrong encoding."""
    if start.startswith(b"PAR1"):
        raise Refusal(f"{path} is a Parquet file.", "End its name with .parquet.")
    if start[:4] in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF"):
        raise Refusal(f"{path} is a spreadsheet, an archive or a document, not text.", "Save it as CSV or plain text.")
    text = start.decode(encoding, "replace")
    if len(_CONTROL_CODES.findall(text)) > max(3, len(text) // 8):
        raise Refusal(f"{path}, from line 1: as {encoding}, it has NULs or control codes throughout.", _SET_ENCODING)


def _first_bad_line(path: Path, encoding: str | None) -> int:
    """Return the number of the first line that does not decode.

    The file is read once with bad bytes replaced, and once with them left out. The first line to differ is the bad one.
    """
    replaced, ignored = (io.TextIOWrapper(_open_bytes(path), encoding, errors) for errors in ("replace", "ignore"))
    with replaced, ignored, suppress(UnicodeError):  # UTF-16 with no byte-order mark fails under any error handler.
        pairs = itertools.zip_longest(lines(replaced, path), lines(ignored, path))
        for number, (first, second) in enumerate(pairs, start=1):
            if first != second:
                return number
    return 1
