"""Conversations, tokenized once into a file that all ranks and jobs map."""

import bisect
import hashlib
import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from harness.data.chat import records
from harness.data.chat.masking import Masker, Tokens
from harness.data.formats import cache, text_files
from harness.data.formats.cache import Archive, Writer
from harness.data.holdout import Holdout, digest, of_one_class
from harness.errors import Refusal
from harness.pulse import heartbeat

_TRAINED = np.uint32(2**31)  # the bit of a stored token that says so


class Corpus:
    """Each sample is `width` sequences: one conversation, or a chosen and a rejected one.

    `key` is what else the tokens depend on.
    """

    def __init__(self, files: list[Path], masker: Masker, seq_len: int, encoding: str | None, key: object) -> None:
        def fill(writer: Writer) -> dict[str, Any]:
            notes: list[str] = []
            with text_files.noting(notes):
                return _write_tokens(files, masker, seq_len, encoding, writer) | {"notes": notes}

        self._name = ([str(it.absolute()) for it in files], masker.template, seq_len, encoding, key)
        self._archive = archive = Archive.cached("chats", self._name, cache.stamps(files), fill)
        self._tokens, self._starts = archive.array("body", np.uint32), archive.array("starts", np.int64)
        self.lengths, self.width = archive.array("lengths", np.int32), int(archive.facts["width"])
        self.samples = len(self.lengths) // max(1, self.width)
        self.counts: Counter[str] = Counter(archive.facts["counts"])
        self.stop_tokens: list[int] = archive.facts["stop_tokens"]
        self.notes: list[str] = archive.facts["notes"]
        self.fingerprint: str = archive.facts["fingerprint"]

    def rows(self, held: Holdout | None, split: str, room: int | None) -> "Rows":
        """The samples of one split, or all: one a row, or packed into rows of `room` tokens."""

        def fill(writer: Writer) -> dict[str, Any]:
            marks = held.marks(lambda: of_one_class(self._archive.blocks("digests", np.uint64)), []) if held else [None]
            numbers = (
                np.flatnonzero(np.concatenate(list(marks)) == (split == "val")) if held else np.arange(self.samples)
            )
            lengths = self.lengths.reshape(self.samples, -1)[numbers].astype(np.int64) - 1
            sizes = np.ones(len(numbers), np.int64)
            if room:
                rows = packed(dict(zip(numbers.tolist(), lengths[:, 0].tolist(), strict=True)), room)
                numbers, sizes = np.array([it for row in rows for it in row]), np.array(list(map(len, rows)))
            writer.add("numbers", numbers.astype(np.int64).tobytes())
            writer.add("bounds", np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64).tobytes())
            return {"tokens": int(lengths.sum()), "longest": int(lengths.max(initial=0))}

        return Rows(Archive.cached("splits", (self._name, held, held and split, room), self._archive.path.name, fill))

    def sequence(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Its ids, and whether each is trained."""
        stored = self._tokens[self._starts[number] :][: self.lengths[number]]
        return (stored & ~_TRAINED).astype(np.int64), stored >= _TRAINED


class Rows:
    """Each row's sample numbers. `tokens` counts those of all rows, and `longest` those of the longest sequence."""

    def __init__(self, archive: Archive) -> None:
        self.numbers, self._bounds = archive.array("numbers", np.int64), archive.array("bounds", np.int64)
        self.tokens, self.longest = archive.facts["tokens"], archive.facts["longest"]

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> list[int]:
        return self.numbers[self._bounds[index] : self._bounds[index + 1]].tolist()


def packed(lengths: dict[int, int], room: int) -> list[list[int]]:
    """Rows of numbers whose lengths fit the room. Each, the longest first, goes where it leaves the least free."""
    rows: list[list[int]] = []
    by_free: dict[int, list[list[int]]] = defaultdict(list)
    frees: list[int] = []  # the keys that have rows, in order
    for number in sorted(lengths, key=lambda it: -lengths[it]):
        at = bisect.bisect_left(frees, lengths[number])
        if at < len(frees):
            free, row = frees[at], by_free[frees[at]].pop()
            if not by_free[free]:
                del frees[at]
        else:
            free, row = room, []
            rows.append(row)
        row.append(number)
        if not by_free[free := free - lengths[number]]:
            bisect.insort(frees, free)
        by_free[free].append(row)
    return rows


def _write_tokens(files: list[Path], masker: Masker, seq_len: int, encoding: str | None, writer: Writer) -> Any:
    counts, width, whole = Counter[str](), 0, hashlib.sha256()
    for place, conversations in (record for path in files for record in records.read(path, encoding)):
        heartbeat()
        if (width := width or len(conversations)) != len(conversations):
            raise Refusal(f"{place}: the data mixes conversations with preference pairs.", "Keep them in two files.")
        counts["all"] += 1
        if conversations[0].is_empty or not conversations[-1].trained:
            counts["empty"] += 1
            continue
        try:
            samples = (
                [[it] for it in masker.sequences(conversations[0])] if width == 1 else [_pair(conversations, masker)]
            )
        except Refusal as error:
            raise Refusal(f"{place}: {error.cause}", error.cure) from None
        kept = [
            sample for sample in samples if all(max(1, it.spans[0][0]) < min(seq_len, len(it.ids)) for it in sample)
        ]
        is_cut = any(stop > seq_len for sample in samples for it in sample for _, stop in it.spans)
        counts["too long" if not kept else "cut" if is_cut else "whole"] += 1
        text = json.dumps([it.messages for it in conversations], sort_keys=True, default=str)
        for sample in kept:
            writer.add("digests", digest(text.encode()).to_bytes(8, "little"))
            for ids, spans in sample:
                stored = np.array(ids[:seq_len], np.uint32)
                for start, stop in spans:
                    stored[start:stop] |= _TRAINED
                writer.add("starts", (writer.body.tell() // 4).to_bytes(8, "little"))
                writer.add("lengths", len(stored).to_bytes(4, "little"))
                writer.body.write(stored.tobytes())
                whole.update(stored.tobytes())
    return {
        "fingerprint": whole.hexdigest(),
        "counts": counts,
        "width": width,
        "stop_tokens": sorted(masker.stop_tokens),
    }


def _pair(conversations: list[records.Conversation], masker: Masker) -> list[Tokens]:
    """Both replies start at one place, also where the prompt's last token has merged with the first of one."""
    both = [masker.completion(it) for it in conversations]
    start = min(it.spans[0][0] for it in both)
    return [Tokens(it.ids, [(start, it.spans[0][1])]) for it in both]
