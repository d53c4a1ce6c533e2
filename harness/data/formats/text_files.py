"""Opening text as people save it: gzipped or not, in any usual encoding, with any line ending."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from harness.errors import Refusal, first_line
from harness.pulse import heartbeat

MAX_RECORD = 64 * 2**20  # characters in one line of JSON Lines or one row of a table
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UTF8_LETTER = re.compile(rb"[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|(?:[\xc6-\xdf][\x80-\xbf]){2}")
_NOT_WESTERN = re.compile(rb"[\x81\x8d\x8f\x90\x9d]|[\xc0-\xff]{4}")


def suffix(path: Path) -> str:
    """The extension in lower case, under any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_json_lines(path: Path) -> bool:
    """Whether the name says that the file has one JSON object a line."""
    return suffix(path) in (".jsonl", ".ndjson", ".json")


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """All line endings read as a newline."""
    try:
        with _open_bytes(path) as raw:
            encoding = encoding or _detect(raw, path)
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


def json_records(path: Path, encoding: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object, with its line number."""
    with open_text(path, encoding) as file:
        for number, line in enumerate(lines(file, path), start=1):
            line = line.strip().strip("\ufeff\x1a")  # files that were joined with cat, or ended by DOS
            if not line:
                continue
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise Refusal(f"{path}, line {number}: not JSON ({error}).", "Each line must be one object.") from None
            if not isinstance(record, dict):
                raise Refusal(f"{path}, line {number}: not a JSON object.", "Write one {...} on each line.")
            yield number, record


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


def _detect(raw: BinaryIO, path: Path) -> str:
    head = raw.read(4096)
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1", b"%PDF")):
        raise Refusal(f"{path} is a spreadsheet, an archive or a document, not text.", "Save it as CSV or plain text.")
    for half, name in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if half.count(0) > len(half) // 2:
            return name
    raw.seek(0)
    decoder, line, bad_line, western = codecs.getincrementaldecoder("utf-8")(), 1, None, True
    while True:
        block = raw.read(2**20)
        heartbeat()
        try:
            decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            bad_line = bad_line or line + block.count(b"\n", 0, error.start)
            decoder.reset()
        if not block:
            break
        western = western and (block.isascii() or not (_UTF8_LETTER.search(block) or _NOT_WESTERN.search(block)))
        line += block.count(b"\n")
    if bad_line is None or western:
        return "cp1252" if bad_line else "utf-8"
    raise Refusal(
        f"{path}, line {bad_line}: not UTF-8, and the file is not Windows-1252 either.",
        "Mend that line, or set data.encoding (for example cp1251 or shift_jis).",
    )
