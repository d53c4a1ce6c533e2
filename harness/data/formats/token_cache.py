"""From text files, or ready-made token files, to memory-mapped tokens."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from harness.data.formats import cache, text_files
from harness.data.tokenizers import Bytes, Pretrained
from harness.errors import Refusal, listing
from harness.pulse import heartbeat

_PIECE = 2**18  # characters tokenized at once
_BETWEEN_WORDS = re.compile(r".*\w(?= \w)", re.DOTALL)  # where every usual tokenizer splits anyway


def tokenize(files: list[Path], tokenizer: Bytes | Pretrained, field: str, encoding: str | None) -> np.ndarray:
    """The documents end to end, each between the tokenizer's start and end tokens, where it has them."""
    dtype = np.min_scalar_type(tokenizer.vocab_size - 1)
    start, end = (np.array([] if it is None else [it], dtype).tobytes() for it in (tokenizer.start, tokenizer.end))

    def write(out: Path) -> None:
        begins = True
        with out.open("wb") as sink:
            for group in _grouped(piece for path in files for piece in _pieces(path, field, encoding)):
                for tokens, (_, ends) in zip(tokenizer.encode([text for text, _ in group]), group, strict=True):
                    body = tokens.astype(dtype, copy=False).tobytes()
                    sink.write((start if begins else b"") + body + (end if ends else b""))
                    begins = ends
                heartbeat()

    name = ([str(path.absolute()) for path in files], tokenizer.fingerprint, field, encoding)
    return _mapped(cache.cached("tokens", name, cache.stamps(files), write), dtype)


def ready_made(path: Path, dtype: str | None) -> np.ndarray:
    """A flat file of little-endian uint16 or uint32 tokens, or a .npy array."""
    if path.suffix.lower() == ".npy":
        try:
            tokens = np.load(path, mmap_mode="r").reshape(-1)
        except (ValueError, EOFError):
            raise Refusal(f"{path} is not a NumPy array of tokens.") from None
        if tokens.dtype.kind not in "iu":
            raise Refusal(f"{path} holds {tokens.dtype} values, but tokens are whole numbers.")
        return tokens
    if dtype not in (None, "uint16", "uint32"):
        raise Refusal(f"data.token_dtype must be uint16, uint32 or null, but it is {dtype}.")
    size = path.stat().st_size
    if size % np.dtype(dtype or "uint16").itemsize:
        raise Refusal(f"{path} has {size} bytes, which is no whole number of tokens. It may be cut short.")
    if dtype is None:
        # Read as uint16, a uint32 file has a high half after each token: zero, or small beside a large vocabulary.
        halves = np.fromfile(path, "<u2", count=min(size // 2, 2**20))
        low, high = halves[::2].max(initial=0), halves[1::2].max(initial=0)
        dtype = "uint32" if size % 4 == 0 and (high == 0 or (high < 32 and low > 4096)) else "uint16"
    return _mapped(path, np.dtype(dtype).newbyteorder("<"))


def highest(path: Path, tokens: np.ndarray) -> int:
    """The largest token of a ready-made file. It is read in pieces, and the answer is cached."""

    def scan(out: Path) -> None:
        top, offset = 0, getattr(tokens, "offset", 0)
        for start in range(0, len(tokens), 2**22):
            piece = np.fromfile(
                path, tokens.dtype, min(2**22, len(tokens) - start), offset=offset + start * tokens.itemsize
            )
            top = max(top, int(piece.max()))
            heartbeat()
        out.write_text(str(top))

    return int(
        cache.cached("highest", (str(path.absolute()), tokens.dtype.str), cache.stamps([path]), scan).read_text()
    )


def _mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.memmap(path, dtype, mode="r") if path.stat().st_size else np.zeros(0, dtype)


def _pieces(path: Path, field: str, encoding: str | None) -> Iterator[tuple[str, bool]]:
    """Bounded pieces of text, each with whether it ends a document."""
    if text_files.is_json_lines(path):
        for number, record in text_files.json_records(path, encoding):
            named = [it for key, it in record.items() if text_files.plain_name(key) == text_files.plain_name(field)]
            text = record.get(field, named[0] if len(named) == 1 else None)
            if not isinstance(text, str):
                raise Refusal(
                    f"{path}, line {number}: no text under {field!r}. The keys there are: {listing(record)}.",
                    "Mend the line, or set data.text_field.",
                )
            while len(text) > _PIECE:
                piece, text = _cut(text[:_PIECE], text[_PIECE:])
                yield piece, False
            if text:
                yield text, True
        return
    with text_files.open_text(path, encoding) as file:
        text = file.read(_PIECE)
        while more := file.read(_PIECE):
            piece, text = _cut(text, more)
            yield piece, False
        if text:
            yield text, True


def _cut(text: str, following: str) -> tuple[str, str]:
    tail = max(0, len(text) - 4096)
    match = _BETWEEN_WORDS.match(text, tail)
    at = match.end() if match else len(text)
    return text[:at], text[at:] + following


def _grouped(pieces: Iterator[tuple[str, bool]]) -> Iterator[list[tuple[str, bool]]]:
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        size += len(piece[0]) + 64
        if size >= 4 * _PIECE:
            yield group
            group, size = [], 0
    if group:
        yield group
