"""Conversations, tokenized once into a file that all ranks and jobs map."""

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from harness.data.chat import records
from harness.data.chat.masking import Masker, Tokens
from harness.data.formats import cache
from harness.errors import Refusal
from harness.pulse import heartbeat

_TRAINED = np.uint32(2**31)  # the bit of a stored token that says so


class Corpus:
    """Each sample is `width` sequences: one conversation, or a chosen and a rejected one.

    The file has the tokens, then JSON with the rest, and then that JSON's length. `key` is what else they depend on.
    """

    def __init__(self, files: list[Path], masker: Masker, seq_len: int, encoding: str | None, key: object) -> None:
        def write(out: Path) -> None:
            with out.open("wb") as sink:
                facts = json.dumps(_write_tokens(files, masker, seq_len, encoding, sink)).encode()
                sink.write(facts + len(facts).to_bytes(8, "little"))

        name = ([str(it.absolute()) for it in files], masker.template, seq_len, encoding, key)
        content = np.memmap(cache.cached("chats", name, cache.stamps(files), write), np.uint8, mode="r")
        end = len(content) - 8 - int.from_bytes(content[-8:].tobytes(), "little")
        facts = json.loads(content[end:-8].tobytes())
        self._tokens, self._starts = content[:end].view(np.uint32), np.cumsum([0, *facts["lengths"]])
        self.lengths = np.diff(self._starts)
        self.width: int = facts["width"]
        self.draws = np.array(facts["draws"])  # for each sample a number in [0, 1) that follows from its text
        self.counts: Counter[str] = Counter(facts["counts"])
        self.stop_tokens: list[int] = facts["stop_tokens"]

    def sequence(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Its ids, and whether each is trained."""
        stored = np.asarray(self._tokens[self._starts[number] : self._starts[number + 1]])
        return (stored & ~_TRAINED).astype(np.int64), stored >= _TRAINED


def _write_tokens(files: list[Path], masker: Masker, seq_len: int, encoding: str | None, sink: BinaryIO) -> Any:
    lengths, draws, counts, width = [], [], Counter[str](), 0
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
        text = json.dumps([it.messages for it in conversations], sort_keys=True)
        for sample in kept:
            draws.append(int.from_bytes(hashlib.sha256(text.encode()).digest()[:6], "little") / 2**48)
            for ids, spans in sample:
                stored = np.array(ids[:seq_len], np.uint32)
                for start, stop in spans:
                    stored[start:stop] |= _TRAINED
                sink.write(stored.tobytes())
                lengths.append(len(stored))
    return {
        "lengths": lengths,
        "draws": draws,
        "counts": counts,
        "width": width,
        "stop_tokens": sorted(masker.stop_tokens),
    }


def _pair(conversations: list[records.Conversation], masker: Masker) -> list[Tokens]:
    """Both replies start at one place, also where the prompt's last token has merged with the first of one."""
    both = [masker.completion(it) for it in conversations]
    start = min(it.spans[0][0] for it in both)
    return [Tokens(it.ids, [(start, it.spans[0][1])]) for it in both]
