"""Provides the tokens of `data=text` as memory-mapped arrays, from text files or from files of ready-made tokens.

Text is tokenized once into a cache archive, with all documents end to end. The archive also lists *units*, each with a
digest of its tokens. A unit is a run of tokens that goes to training or to validation as a whole. The document in a
record, such as a line of JSON Lines, is one unit. A plain text file may be the whole corpus, so it is cut into
*passages* of about 1,300 tokens, and each passage is a unit.
"""

import hashlib
import re
import struct
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.data.formats import records, text_files
from harness.data.formats.cache import Archive, ArchiveWriter, cached_json, file_stamps
from harness.data.holdout import Holdout, digest, of_one_class
from harness.data.tokenizers import Tokenizer
from harness.errors import Refusal, listing
from harness.liveness import heartbeat

_CHUNK_CHARACTERS = 2**18  # A longer document is tokenized in chunks of about this size, which bounds the memory.
# Chunks end between two words. Every usual tokenizer starts a new token there, so the cut changes no token.
_UP_TO_LAST_WORD_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)
_UNIT = np.dtype([("stop", "<i8"), ("digest", "<u8")])  # `stop` is the token offset at which the unit ends.
_MIN_PASSAGE_TOKENS, _MAX_PASSAGE_TOKENS = 256, 16384


class _Chunk(NamedTuple):
    """A part of a document's text that is short enough to tokenize at once."""

    text: str
    ends_document: bool
    is_record: bool  # A record's document is held out whole, whereas a text file is cut into passages.


class TokenizedCorpus:
    """The tokens of the documents in some files. The files are tokenized only if the cache lacks their tokens.

    Args:
        files: Text files, each of which is one document, or files of records.
        tokenizer: Encodes the text. Its start and end tokens, if it has any, are put around each document.
        field: The field of a record that holds its document.
        encoding: `data.encoding`.

    Attributes:
        tokens: All documents end to end, as one mapped array.
        notes: Messages for the user.
        fingerprint: A hash of all tokens.
    """

    def __init__(self, files: list[Path], tokenizer: Tokenizer, field: str, encoding: str | None) -> None:
        dtype = np.min_scalar_type(tokenizer.vocab_size - 1)

        def fill(writer: ArchiveWriter) -> dict[str, Any]:
            nulls = Counter[Path]()
            chunks = (chunk for path in files for chunk in _read_chunks(path, field, encoding, nulls))
            fingerprint = _write_tokens(chunks, tokenizer, dtype, writer)
            note = f"{nulls.total():,} record(s) whose text is null are left out, in {listing(nulls, 3)}"
            return {"notes": [note] if nulls else [], "fingerprint": fingerprint}

        self._cache_name = ([str(path.absolute()) for path in files], tokenizer.fingerprint, field, encoding)
        self._archive = Archive.cached("tokens", self._cache_name, file_stamps(files), fill)
        self.tokens = self._archive.array("body", dtype)
        self.notes, self.fingerprint = self._archive.metadata["notes"], self._archive.metadata["fingerprint"]

    def select(self, holdout: Holdout, split: str) -> "TokenRanges":
        """Return the tokens of the units that `holdout` puts in `split`.

        If all units have the same content, they cannot be divided by their digests, and the result is empty.
        """

        def fill(writer: ArchiveWriter) -> None:
            notes: list[str] = []
            masks = holdout.masks(lambda: of_one_class(units["digest"] for units in self._unit_blocks()), notes)
            if notes:  # `Holdout.masks` adds a note only if all digests are equal.
                return
            block_start = total = 0
            for units, is_held_out in zip(self._unit_blocks(), masks, strict=True):
                bounds = np.append(block_start, units["stop"])
                # Neighbouring units of the split are merged into one range. The mask changes at each range's edges.
                edges = np.flatnonzero(np.diff(is_held_out == (split == "val"), prepend=False, append=False))
                starts, stops = bounds[edges[::2]], bounds[edges[1::2]]
                writer.add("stops", stops.tobytes())
                writer.add("totals", (total + np.cumsum(stops - starts)).tobytes())
                total += int((stops - starts).sum())
                block_start = bounds[-1]

        archive = Archive.cached("splits", (self._cache_name, holdout, split), self._archive.path.name, fill)
        return TokenRanges(self.tokens, archive.array("stops", np.int64), archive.array("totals", np.int64))

    def _unit_blocks(self) -> Any:
        return self._archive.blocks("units", _UNIT)


class TokenRanges:
    """Some ranges of an array, which can be sliced as if they had been concatenated.

    Args:
        tokens: The whole array.
        stops: The offset in `tokens` at which each range ends.
        totals: The offset in the concatenation at which each range ends.
    """

    def __init__(self, tokens: np.ndarray, stops: np.ndarray, totals: np.ndarray) -> None:
        self._tokens, self._stops, self._totals = tokens, stops, totals

    def __len__(self) -> int:
        return int(self._totals[-1]) if len(self._totals) else 0

    def __getitem__(self, wanted: slice) -> np.ndarray:
        start, stop, _ = wanted.indices(len(self))
        number = int(self._totals.searchsorted(start, "right"))  # the index of the range that contains `start`
        parts = [self._tokens[:0]]
        while start < stop:
            end = min(stop, int(self._totals[number]))
            shift = int(self._stops[number] - self._totals[number])
            parts.append(self._tokens[start + shift : end + shift])
            start = end
            number += 1
        return np.concatenate(parts)


def map_token_file(path: Path, dtype: str | None) -> np.ndarray:
    """Map the ready-made tokens at `path`: a .npy array, or a flat file of little-endian uint16 or uint32.

    `dtype` is the type of a flat file's tokens, and None infers it. Raises `Refusal` if the file holds no such tokens.
    """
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
        raise Refusal(f"{path} has {size} bytes, which is not a whole number of tokens. It may be cut short.")
    if dtype is None:
        # If a uint32 file is read as uint16, every second value is the high half of a token. Those halves are all zero
        # for a vocabulary of up to 65,536, and otherwise far smaller than the low halves.
        halves = np.fromfile(path, "<u2", count=min(size // 2, 2**20))
        low, high = halves[::2].max(initial=0), halves[1::2].max(initial=0)
        dtype = "uint32" if size % 4 == 0 and (high == 0 or (high < 32 and low > 4096)) else "uint16"
    little_endian = np.dtype(dtype).newbyteorder("<")
    return np.memmap(path, little_endian, mode="r") if size else np.zeros(0, little_endian)  # mmap refuses 0 bytes.


def max_token(path: Path, tokens: np.ndarray) -> int:
    """Return the largest of `tokens`, which `map_token_file` has mapped from `path`. The result is cached."""

    def scan() -> int:
        # Only a mapped array has an `offset`. A .npy file in Fortran order is copied into memory when it is flattened.
        if getattr(tokens, "offset", None) is None:
            return int(tokens.max(initial=0))
        largest = 0
        for start in range(0, len(tokens), 2**22):
            # Read from the file, since a pass over the mapping would leave the whole file resident in the process.
            offset = getattr(tokens, "offset", 0) + start * tokens.itemsize
            block = np.fromfile(path, tokens.dtype, min(2**22, len(tokens) - start), offset=offset)
            largest = max(largest, int(block.max()))
            heartbeat()
        return largest

    return cached_json("highest", (str(path.absolute()), tokens.dtype.str), file_stamps([path]), scan)


def _write_tokens(chunks: Iterator[_Chunk], tokenizer: Tokenizer, dtype: np.dtype, writer: ArchiveWriter) -> str:
    """Tokenize the chunks, write their tokens and units to the archive, and return the fingerprint of the units."""
    start, end = (np.array([] if token is None else [token], dtype) for token in (tokenizer.start, tokenizer.end))
    fingerprint = hashlib.sha256()
    written = 0
    pending = start  # the current document's tokens that belong to no finished unit yet
    for batch in _batched(chunks):
        for tokens, chunk in zip(tokenizer.encode([chunk.text for chunk in batch]), batch, strict=True):
            ending = [end] if chunk.ends_document else []
            pending = np.concatenate([pending, tokens.astype(dtype, copy=False), *ending])
            unit_stops = [] if chunk.is_record else list(_passage_stops(pending))
            if chunk.ends_document:
                unit_stops.append(len(pending))
            unit_start = 0
            for unit_stop in unit_stops:
                content = pending[unit_start:unit_stop].tobytes()
                written += unit_stop - unit_start
                unit = struct.pack("<qQ", written, digest(content))
                writer.body.write(content)
                writer.add("units", unit)
                fingerprint.update(unit)
                unit_start = unit_stop
            pending = start if chunk.ends_document else pending[unit_start:]
        heartbeat()
    return fingerprint.hexdigest()


def _passage_stops(tokens: np.ndarray) -> Iterator[int]:
    """Yield the offsets at which passages end, not counting the end of `tokens`.

    This is content-defined chunking. A passage ends where a rolling hash of the last 16 tokens is among the highest
    1/1024 of all possible hashes, within the limits on a passage's length. So adding text to a file does not change the
    file's other passages.
    """
    hashes = tokens.astype(np.uint32)
    for step, factor in ((1, 0x9E3779B1), (2, 0x85EBCA77), (4, 0xC2B2AE3D), (8, 0x27D4EB2F)):
        hashes = hashes[step:] + hashes[:-step] * np.uint32(factor)
    candidates = np.flatnonzero((hashes + np.uint32(1)) * np.uint32(0x165667B1) >= 2**32 - 2**22) + 16
    stop = 0
    while True:
        index = candidates.searchsorted(stop + _MIN_PASSAGE_TOKENS)
        stop = min(int(candidates[index]) if index < len(candidates) else len(tokens), stop + _MAX_PASSAGE_TOKENS)
        if stop >= len(tokens):
            return
        yield stop


def _read_chunks(path: Path, field: str, encoding: str | None, nulls: Counter[Path]) -> Iterator[_Chunk]:
    """Yield the chunks of a file's documents. Records whose text is null are skipped, and counted in `nulls`."""
    if not records.holds_records(path):
        with text_files.open_text(path, encoding) as file:
            text = file.read(_CHUNK_CHARACTERS)
            while more := file.read(_CHUNK_CHARACTERS):
                head, text = _cut_between_words(text, more)
                yield _Chunk(head, ends_document=False, is_record=False)
            if text:
                yield _Chunk(text, ends_document=True, is_record=False)
        return
    for place, record in records.read(path, encoding, [field]):
        key = records.find_key(field, record)
        if not key:
            cause = f"{place}: no text under {field!r}. The keys there are: {listing(record)}."
            raise Refusal(cause, "Mend it, or set data.text_field.")
        text = record[key]
        if text is None:
            nulls[path] += 1
            continue
        if not isinstance(text, str):
            raise Refusal(f"{place}: {field!r} holds a {type(text).__name__}, not text.", "Set data.text_field.")
        while len(text) > _CHUNK_CHARACTERS:
            head, text = _cut_between_words(text[:_CHUNK_CHARACTERS], text[_CHUNK_CHARACTERS:])
            yield _Chunk(head, ends_document=False, is_record=True)
        if text:
            yield _Chunk(text, ends_document=True, is_record=True)


def _cut_between_words(text: str, following: str) -> tuple[str, str]:
    """Cut `text` at the last gap between words near its end. Return the head, and the rest joined to `following`."""
    match = _UP_TO_LAST_WORD_GAP.match(text, max(0, len(text) - 4096))
    cut = match.end() if match else len(text)
    return text[:cut], text[cut:] + following


def _batched(chunks: Iterator[_Chunk]) -> Iterator[list[_Chunk]]:
    """Group the chunks into batches of about a million characters, each for one call of the tokenizer."""
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        size += len(chunk.text) + 64  # The constant bounds the number of tiny documents in a batch.
        if size >= 4 * _CHUNK_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
