"""Which encoding a file of text has. Does not import torch."""

import codecs
import re
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from harness.pulse import heartbeat

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_EVIDENCE = 2**17  # bytes of lines that are not ASCII, from which a guess is made


class Detected(NamedTuple):
    """An encoding. `doubt` is empty if it is certain, and otherwise a sentence that reports the guess."""

    name: str
    doubt: str = ""


class Undecodable(ValueError):
    """No encoding fits. The message starts with the line's number."""


def detect(raw: BinaryIO, candidates: list[str] | None = None) -> Detected:
    """A byte-order mark or valid UTF-8 settles it. Anything else is a guess: the first candidate that fits, if any."""
    head = raw.read(4096)
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return Detected(name)
    for half, name in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if half.count(0) > len(half) // 2:  # valid UTF-8 too, but with a zero beside each letter
            return Detected(name, f"has no byte-order mark, and is read as {name}")
    if is_valid(raw, "utf-8"):
        return Detected("utf-8")
    if name := next((it for it in candidates or () if is_valid(raw, it)), ""):
        return Detected(name, f"is not UTF-8, and is read as {name}")
    evidence, first_bad, letters = bytearray(), 0, [0, 0]  # those outside ASCII: in lines that are UTF-8, and not
    for number, line in _lines_beyond_ascii(raw):
        try:
            letters[0] += len(re.findall(r"[^\x00-\x7f]", line.decode()))
        except UnicodeDecodeError:
            first_bad = first_bad or number
            letters[1] += len(re.findall(rb"[\x80-\xff]", line))
            evidence += line
        if len(evidence) > _EVIDENCE:
            break
    import chardet

    guess = chardet.detect(bytes(evidence), prefer_superset=True, encoding_era=chardet.EncodingEra.MODERN_WEB)
    name = codecs.lookup(guess["encoding"]).name if guess["encoding"] else ""
    # Lines of another encoding are valid UTF-8 only by chance, and rarely. More of them mean a mixed or damaged file.
    if not name or name.startswith("utf") or letters[0] * 50 > letters[1] or not is_valid(raw, name):
        raise Undecodable(f"line {first_bad}: not UTF-8, and no other encoding fits the whole file")
    words = dict.fromkeys(re.findall(r"\S{0,12}[^\x00-\x7f]\S{0,12}", evidence[:2000].decode(name, "replace")))
    return Detected(name, f"is not UTF-8, and is read as {name}, a guess that gives {' '.join(list(words)[:4])!r}")


def is_valid(raw: BinaryIO, name: str) -> bool:
    """Whether the whole file decodes."""
    raw.seek(0)
    decoder = codecs.getincrementaldecoder(name)()
    try:
        while block := raw.read(2**20):
            decoder.decode(block)
            heartbeat()
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True


def _lines_beyond_ascii(raw: BinaryIO) -> Iterator[tuple[int, bytes]]:
    raw.seek(0)
    for number, line in enumerate(iter(lambda: raw.readline(2**26), b""), start=1):
        heartbeat()
        if not line.isascii():
            yield number, line
