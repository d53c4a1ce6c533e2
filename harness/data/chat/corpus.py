"""Tokenizes conversations once, into a cache file that all ranks and jobs memory-map, and packs them into rows.

A *sequence* is one tokenized conversation. A *sample* is one sequence, or two for a preference pair: the chosen and the
rejected one. A *row* is one item of a dataset: one sample, or several if they are packed.
"""

import bisect
import hashlib
import json
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from harness.data.chat import records
from harness.data.chat.completeness import what_is_dropped
from harness.data.chat.masking import MaskedTokens, Masker
from harness.data.formats.cache import Archive, ArchiveWriter, file_stamps
from harness.data.holdout import Holdout, digest, of_one_class
from harness.data.tokenizers import Coverage
from harness.errors import Refusal
from harness.liveness import heartbeat

_TRAINED_BIT = np.uint32(2**31)  # This bit is set in each stored token that the loss covers.


class Corpus:
    """The tokenized conversations of some files.

    Args:
        files: The files of conversations.
        masker: Tokenizes a conversation, and finds the tokens to train on.
        seq_len: The largest number of tokens in a sequence. A longer sequence is cut, or is left out if the cut would
            remove all tokens that the loss covers.
        encoding: `data.encoding`.
        settings: Everything else that the tokens depend on, as part of the cache key.

    Attributes:
        lengths: Each sequence's number of tokens, as an array of samples x `width`.
        width: The number of sequences in a sample: 1, or 2 for preference pairs.
        counts: How many of the files' records had each outcome, as in {"all": 10, "whole": 7, "cut": 2, "empty": 1}.
            "whole" and "cut" records are kept, the latter with a reply cut short. "too long" and "empty" ones are not.
        stop_tokens: The tokens with which the conversations' last replies end.
        dropped: The chat template or the tokenizer may drop some of a conversation's content. This is a sentence that
            describes the first such case, or None.
        longest: The number of tokens in the longest sequence before it is cut.
        fingerprint: A hash of all tokens and masks.
    """

    def __init__(self, files: list[Path], masker: Masker, seq_len: int, encoding: str | None, settings: object) -> None:
        self._cache_name = ([str(path.absolute()) for path in files], masker.template, seq_len, encoding, settings)
        fill = partial(_write_tokens, files, masker, seq_len, encoding)
        self._archive = archive = Archive.cached("chats", self._cache_name, file_stamps(files), fill)
        metadata = archive.metadata
        self.width = metadata["width"] or 1
        self.lengths = archive.array("lengths", np.int32).reshape(-1, self.width)
        self._tokens, self._starts = archive.array("body", np.uint32), archive.array("starts", np.int64)
        self.counts = Counter(metadata["counts"])
        self.stop_tokens, self.dropped = metadata["stop_tokens"], metadata["dropped"]
        self.longest, self.fingerprint = metadata["longest"], metadata["fingerprint"]

    def select(self, holdout: Holdout | None, split: str, row_length: int | None) -> "Rows":
        """Return the samples that `holdout` puts in `split`, or all samples if `holdout` is None.

        The samples are packed into rows of up to `row_length` tokens. If `row_length` is None, each sample is a row of
        its own.
        """

        def fill(writer: ArchiveWriter) -> dict[str, Any]:
            numbers = np.arange(len(self.lengths))
            notes: list[str] = []
            if holdout:
                masks = holdout.masks(lambda: of_one_class(self._archive.blocks("digests", np.uint64)), notes)
                numbers = numbers[np.concatenate(list(masks)) == (split == "val")]
            lengths = self.lengths[numbers].astype(np.int64) - 1  # The last token is only a target, not an input.
            row_bounds = np.arange(len(numbers) + 1)
            if row_length:
                rows = packed(dict(zip(numbers.tolist(), lengths[:, 0].tolist(), strict=True)), row_length)
                numbers = np.array([number for row in rows for number in row], np.int64)
                row_bounds = np.cumsum([0, *map(len, rows)])
            writer.add("numbers", numbers.tobytes())
            writer.add("bounds", row_bounds.tobytes())
            return {"tokens": int(lengths.sum()), "longest": int(lengths.max(initial=0)), "notes": notes}

        name = (self._cache_name, holdout, holdout and split, row_length)
        return Rows(Archive.cached("splits", name, self._archive.path.name, fill))

    def sequence(self, sample: int, side: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the token ids of the sample with the number `sample`, and a mask of the tokens that the loss covers.

        For a preference pair, `side` is 0 for the chosen sequence and 1 for the rejected one.
        """
        stored = self._tokens[self._starts[sample * self.width + side] :][: self.lengths[sample, side]]
        return (stored & ~_TRAINED_BIT).astype(np.int64), stored >= _TRAINED_BIT


class Rows:
    """The rows of one split, as stored in `archive`. Each row is a list of sample numbers.

    Attributes:
        numbers: The sample numbers of all rows, end to end.
        tokens: The number of input tokens in all rows together.
        longest: The number of input tokens in the longest sequence.
        notes: Messages for the user on how the samples were held out.
    """

    def __init__(self, archive: Archive) -> None:
        self.numbers, self._bounds = archive.array("numbers", np.int64), archive.array("bounds", np.int64)
        self.tokens, self.longest = archive.metadata["tokens"], archive.metadata["longest"]
        self.notes: list[str] = archive.metadata.get("notes", [])

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __getitem__(self, index: int) -> list[int]:
        return self.numbers[self._bounds[index] : self._bounds[index + 1]].tolist()

    def longest_row(self, lengths: np.ndarray) -> int:
        """Return the index of the row with the most input tokens, given the `lengths` of all samples of the corpus."""
        return int(np.add.reduceat(lengths[self.numbers].astype(np.int64) - 1, self._bounds[:-1]).argmax())


def packed(lengths: dict[int, int], capacity: int) -> list[list[int]]:
    """Pack the keys of `lengths` into rows, so that the lengths in each row add up to at most `capacity`.

    This is best-fit decreasing: each item, the longest first, goes into the row where it leaves the least space.
    """
    rows: list[list[int]] = []
    rows_by_space: dict[int, list[list[int]]] = defaultdict(list)
    spaces: list[int] = []  # the keys of `rows_by_space` that have rows, in ascending order
    for number in sorted(lengths, key=lengths.__getitem__, reverse=True):
        index = bisect.bisect_left(spaces, lengths[number])
        if index < len(spaces):
            space = spaces[index]
            row = rows_by_space[space].pop()
            if not rows_by_space[space]:
                del spaces[index]
        else:
            space, row = capacity, []
            rows.append(row)
        row.append(number)
        space -= lengths[number]
        if not rows_by_space[space]:
            bisect.insort(spaces, space)
        rows_by_space[space].append(row)
    return rows


def _write_tokens(files: list[Path], masker: Masker, seq_len: int, encoding: str | None, writer: ArchiveWriter) -> Any:
    """Tokenize the files' records into an archive, and return the archive's metadata."""
    counts = Counter[str]()
    fingerprint = hashlib.sha256()
    coverage = Coverage(masker.tokenizer)
    width = longest = 0
    dropped = None
    for place, conversations in (record for path in files for record in records.read(path, encoding)):
        heartbeat()
        width = width or len(conversations)
        if len(conversations) != width:
            raise Refusal(f"{place}: the data mixes conversations with preference pairs.", "Keep them in two files.")
        counts["all"] += 1
        if conversations[0].is_empty or not conversations[-1].trained:
            counts["empty"] += 1
            continue
        with records.refusals_at(place):
            samples = _tokenize(conversations, masker)
        for side, conversation in enumerate(conversations):
            sequences = [sample[side] for sample in samples]
            longest = max(longest, *(len(sequence.ids) for sequence in sequences))
            if not dropped and (sentence := what_is_dropped(conversation, sequences, coverage)):
                dropped = f"{place}: {sentence}"
        kept = [sample for sample in samples if all(_has_target(sequence, seq_len) for sequence in sample)]
        if kept:
            is_cut = any(stop > seq_len for sample in samples for _, spans in sample for _, stop in spans)
            counts["cut" if is_cut else "whole"] += 1
        else:
            counts["too long"] += 1
        # All samples of one record get the same digest, so they are either all trained on or all held out.
        content = json.dumps([conversation.messages for conversation in conversations], sort_keys=True, default=str)
        for sample in kept:
            writer.add("digests", digest(content.encode()).to_bytes(8, "little"))
            for ids, spans in sample:
                stored = np.array(ids[:seq_len], np.uint32)
                for start, stop in spans:
                    stored[start:stop] |= _TRAINED_BIT
                writer.add("starts", (writer.body.tell() // stored.itemsize).to_bytes(8, "little"))
                writer.add("lengths", len(stored).to_bytes(4, "little"))
                writer.body.write(stored.tobytes())
                fingerprint.update(stored.tobytes())
    metadata = {"counts": counts, "width": width, "dropped": dropped, "longest": longest}
    return metadata | {"fingerprint": fingerprint.hexdigest(), "stop_tokens": sorted(masker.stop_tokens)}


def _tokenize(conversations: list[records.Conversation], masker: Masker) -> list[list[MaskedTokens]]:
    """Return the samples of one record, each as its one or two sequences."""
    if len(conversations) == 1:
        return [[sequence] for sequence in masker.sequences(conversations[0])]
    pair = list(map(masker.completion, conversations))
    # The tokenizer may merge the end of the prompt with the start of one reply. That reply then begins one token
    # earlier than the other. The loss must start at the same position in both sequences, so take the earlier start.
    start = min(spans[0][0] for _, spans in pair)
    return [[MaskedTokens(ids, [(start, spans[0][1])]) for ids, spans in pair]]


def _has_target(sequence: MaskedTokens, seq_len: int) -> bool:
    """Return whether a trained token is left once the sequence is cut. The very first token is never a target."""
    return max(1, sequence.spans[0][0]) < min(seq_len, len(sequence.ids))
