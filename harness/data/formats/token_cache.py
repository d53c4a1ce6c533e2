"""From text files, or ready-made token files, to memory-mapped tokens."""

import hashlib
import re
import struct
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.data.formats import cache, records, text_files
from harness.data.formats.cache import Archive, Writer
from harness.data.holdout import Holdout, digest, of_one_class
from harness.data.tokenizers import Bytes, Pretrained
from harness.errors import Refusal, listing
from harness.pulse import heartbeat

_PIECE = 2**18  # characters tokenized at once
_BETWEEN_WORDS = re.compile(r".*\w(?= \w)", re.DOTALL)  # where every usual tokenizer splits anyway
UNIT = np.dtype([("stop", "<i8"), ("digest", "<u8")])  # a record's document, or a passage of a text file
_SHORTEST, _LONGEST = 256, 16384  # tokens in a passage


class Piece(NamedTuple):
    """A bounded piece of a document's text."""

    text: str
    ends: bool  # its document
    is_record: bool  # and so held out whole, unlike a file


class Tokenized:
    """The documents end to end, each between the tokenizer's start and end tokens, where it has them."""

    def __init__(self, files: list[Path], tokenizer: Bytes | Pretrained, field: str, encoding: str | None) -> None:
        self._name = ([str(path.absolute()) for path in files], tokenizer.fingerprint, field, encoding)
        dtype = np.min_scalar_type(tokenizer.vocab_size - 1)

        def fill(writer: Writer) -> dict[str, Any]:
            notes, nulls = list[str](), Counter[Path]()
            with text_files.noting(notes):
                pieces = (piece for path in files for piece in _pieces(path, field, encoding, nulls))
                fingerprint = _write_tokens(pieces, tokenizer, dtype, writer)
            if nulls:
                notes.append(f"{nulls.total():,} record(s) whose text is null are left out, in {listing(nulls, 3)}")
            return {"notes": notes, "fingerprint": fingerprint}

        self._archive = Archive.cached("tokens", self._name, cache.stamps(files), fill)
        self.tokens = self._archive.array("body", dtype)
        self.notes: list[str] = self._archive.facts["notes"]
        self.fingerprint: str = self._archive.facts["fingerprint"]

    def part(self, holdout: Holdout, split: str) -> "Stretches":
        """The tokens of the documents and passages that fall in this split."""

        def fill(writer: Writer) -> dict[str, Any]:
            start, total, notes = 0, 0, list[str]()
            marks = holdout.marks(
                lambda: of_one_class(it["digest"] for it in self._archive.blocks("units", UNIT)), notes
            )
            if notes:  # it is one passage, over and over
                return {}
            for units, is_held in zip(self._archive.blocks("units", UNIT), marks, strict=True):
                bounds = np.concatenate([[start], units["stop"]])
                edges = np.flatnonzero(np.diff(np.concatenate([[False], is_held == (split == "val"), [False]])))
                starts, stops = bounds[edges[::2]], bounds[edges[1::2]]  # of each run of neighbours
                writer.add("stops", stops.tobytes())
                writer.add("totals", (total + np.cumsum(stops - starts)).tobytes())
                start, total = bounds[-1], total + int((stops - starts).sum())
            return {}

        archive = Archive.cached("splits", (self._name, holdout, split), self._archive.path.name, fill)
        return Stretches(self.tokens, archive.array("stops", np.int64), archive.array("totals", np.int64))


class Stretches:
    """Parts of an array, which slice as one. Each ends at its `stops` there, and at its `totals` here."""

    def __init__(self, tokens: np.ndarray, stops: np.ndarray, totals: np.ndarray) -> None:
        self._tokens, self._stops, self._totals = tokens, stops, totals

    def __len__(self) -> int:
        return int(self._totals[-1]) if len(self._totals) else 0

    def __getitem__(self, wanted: slice) -> np.ndarray:
        start, stop, _ = wanted.indices(len(self))
        which, parts = int(self._totals.searchsorted(start, "right")), [self._tokens[:0]]
        while start < stop:
            end, shift = min(stop, int(self._totals[which])), int(self._stops[which] - self._totals[which])
            parts.append(self._tokens[start + shift : end + shift])
            start, which = end, which + 1
        return np.concatenate(parts)


def _write_tokens(pieces: Iterator[Piece], tokenizer: Bytes | Pretrained, dtype: np.dtype, writer: Writer) -> str:
    """Returns the fingerprint."""
    start, end = (np.array([] if it is None else [it], dtype) for it in (tokenizer.start, tokenizer.end))
    whole, begins, written, pending = hashlib.sha256(), True, 0, start[:0]
    for group in _grouped(pieces):
        for tokens, piece in zip(tokenizer.encode([piece.text for piece in group]), group, strict=True):
            own = [start if begins else pending, tokens.astype(dtype, copy=False), *([end] if piece.ends else [])]
            pending, begins, taken = np.concatenate(own), piece.ends, 0
            for cut in [*([] if piece.is_record else _cuts(pending)), *([len(pending)] if piece.ends else [])]:
                content, written, taken = pending[taken:cut].tobytes(), written + cut - taken, cut
                writer.body.write(content)
                writer.add("units", unit := struct.pack("<qQ", written, digest(content)))
                whole.update(unit)
            pending = pending[taken:]
        heartbeat()
    return whole.hexdigest()


def _cuts(tokens: np.ndarray) -> Iterator[int]:
    """Where passages end: about every thousand tokens, at places that depend only on the 16 tokens before them.

    So text that is added to a file leaves its other passages as they were.
    """
    mixed = tokens.astype(np.uint32)
    for step, factor in ((1, 0x9E3779B1), (2, 0x85EBCA77), (4, 0xC2B2AE3D), (8, 0x27D4EB2F)):
        mixed = mixed[step:] + mixed[:-step] * np.uint32(factor)
    places, start = np.flatnonzero((mixed + np.uint32(1)) * np.uint32(0x165667B1) >= 2**32 - 2**22) + 16, 0
    while True:
        at = int(places.searchsorted(start + _SHORTEST))
        start = min(int(places[at]) if at < len(places) else len(tokens), start + _LONGEST)
        if start >= len(tokens):
            return
        yield start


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


def _pieces(path: Path, field: str, encoding: str | None, nulls: Counter[Path]) -> Iterator[Piece]:
    if records.holds_records(path):
        for place, record in records.read(path, encoding, [field]):
            text = record[key] if (key := records.key_for(field, record)) else None
            if key and text is None:
                nulls[path] += 1
                continue
            if key and not isinstance(text, str):
                raise Refusal(f"{place}: {field!r} holds a {type(text).__name__}, not text.", "Set data.text_field.")
            if not isinstance(text, str):
                raise Refusal(
                    f"{place}: no text under {field!r}. The keys there are: {listing(record)}.",
                    "Mend it, or set data.text_field.",
                )
            while len(text) > _PIECE:
                piece, text = _cut(text[:_PIECE], text[_PIECE:])
                yield Piece(piece, False, True)
            if text:
                yield Piece(text, True, True)
        return
    with text_files.open_text(path, encoding) as file:
        text = file.read(_PIECE)
        while more := file.read(_PIECE):
            piece, text = _cut(text, more)
            yield Piece(piece, False, False)
        if text:
            yield Piece(text, True, False)


def _cut(text: str, following: str) -> tuple[str, str]:
    tail = max(0, len(text) - 4096)
    match = _BETWEEN_WORDS.match(text, tail)
    at = match.end() if match else len(text)
    return text[:at], text[at:] + following


def _grouped(pieces: Iterator[Piece]) -> Iterator[list[Piece]]:
    group, size = [], 0
    for piece in pieces:
        group.append(piece)
        size += len(piece.text) + 64
        if size >= 4 * _PIECE:
            yield group
            group, size = [], 0
    if group:
        yield group
