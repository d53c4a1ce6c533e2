"""`data=text`: documents packed into sequences for a causal language model."""

import bisect
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from harness.data import holdout, tokenizers
from harness.data.formats import locations, token_cache
from harness.data.formats.locations import Location
from harness.data.holdout import Holdout
from harness.errors import Refusal, listing

_TOKENS = (".bin", ".npy")
_FIRST_SUFFIXES = (
    ".txt",
    ".text",
    ".md",
    ".jsonl",
    ".ndjson",
    *_TOKENS,
)  # all that the first release took from a folder
SUFFIXES = (*_FIRST_SUFFIXES, ".json", *locations.SHARDS)
IGNORE = -100


class Sequences(Dataset):
    """Consecutive windows of tokens, each with the same window one token on as its target."""

    is_random = False

    def __init__(self, arrays: list[Any], seq_len: int, split: str, vocab_size: int) -> None:
        if not isinstance(seq_len, int) or seq_len < 1:
            raise Refusal(f"data.seq_len must be a whole number, at least 1, but it is {seq_len!r}.")
        self._arrays, self._seq_len, self.vocab_size = arrays, seq_len, vocab_size
        self.decode: Callable[[list[int]], str] = lambda tokens: " ".join(map(str, tokens))
        self.notes: list[str] = []
        self.fingerprint: str | None = None
        self.tokens_per_sample = seq_len
        self.preparation: dict[str, object] = {}
        spare = seq_len - 1 if split == "val" else 0  # validation pads its last window, so that every token counts
        self._ends = list(itertools.accumulate(max(0, len(array) - 1 + spare) // seq_len for array in arrays))
        if not len(self):
            raise Refusal(
                f"the {split} text has {sum(map(len, arrays))} tokens, too few for one sequence of {seq_len}.",
                "Use more text, or a smaller data.seq_len.",
            )

    def __len__(self) -> int:
        return self._ends[-1]

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        which = bisect.bisect_right(self._ends, index)
        start = (index - (self._ends[which - 1] if which else 0)) * self._seq_len
        window = torch.from_numpy(np.array(self._arrays[which][start : start + self._seq_len + 1], np.int64))
        if len(window) > self._seq_len:
            return window[:-1], window[1:]
        short = (0, self._seq_len + 1 - len(window))
        return torch.nn.functional.pad(window[:-1], short), torch.nn.functional.pad(window[1:], short, value=IGNORE)


def text(
    path: Location,
    split: str,
    seq_len: int,
    tokenizer: str = "bytes",
    val_path: Location | None = None,
    val_fraction: float = 0.02,
    text_field: str = "text",
    encoding: str | None = None,
    token_dtype: str | None = None,
    bos: bool | None = None,
    split_by: str | None = None,
    split_seed: int = 0,
) -> Sequences:
    """Read one split, tokenizing it unless that is cached. docs/data.md describes the arguments."""
    _require_split(split)
    coder, is_old = tokenizers.load(str(tokenizer), bos), holdout.by_position(split_by)
    files = locations.split_files(path, val_path, _FIRST_SUFFIXES if is_old else SUFFIXES, is_old)
    own, notes, vocab_size = files.of(split), list(files.notes) if split == "train" else [], coder.vocab_size
    ready = [file for file in [*files.train, *files.val] if file.suffix.lower() in _TOKENS]
    if ready and len(ready) < len(files.train) + len(files.val):
        raise Refusal(f"{path} mixes text with token files ({listing(ready, 2)}).", "Name one kind, with a pattern.")
    by_content = None
    if ready:
        mapped = {file: token_cache.ready_made(file, token_dtype) for file in ready}
        arrays, fingerprint = [mapped[file] for file in own], " ".join(_glimpse(mapped[file]) for file in own)
        vocab_size = max(token_cache.highest(file, tokens) + 1 for file, tokens in mapped.items())
        vocab_size = vocab_size if tokenizer == "bytes" else max(vocab_size, coder.vocab_size)
        notes += [f"token files read as {arrays[0].dtype.name}, with ids below {vocab_size}"] * (split == "train")
    else:
        corpus = token_cache.Tokenized(own, coder, text_field, encoding)
        arrays, fingerprint, notes = [corpus.tokens], corpus.fingerprint, notes + corpus.notes
        if not (files.val or is_old or val_fraction == 1):
            by_content = _by_content(corpus, Holdout(val_fraction, split_seed), split, notes)
    parts = [by_content] if by_content else arrays if files.val else _part(arrays, split, val_fraction)
    dataset = Sequences(parts, seq_len, split, vocab_size)
    dataset.notes, dataset.fingerprint = notes, f"{fingerprint} {sum(map(len, parts))}"
    if not ready or tokenizer != "bytes":
        dataset.decode = coder.decode
    if tokenizer != "bytes":
        dataset.preparation = tokenizers.preparation(str(tokenizer)) | {"bos": not ready and coder.start is not None}
    dataset.preparation |= {"split_by": "content"} if by_content else {}
    return dataset


def python_manual(split: str, seq_len: int) -> Sequences:
    """The language reference that ships with Python for `help()`, as bytes."""
    _require_split(split)
    from pydoc_data.topics import topics

    coder = tokenizers.Bytes()
    tokens = coder.encode(["\n".join(dict.fromkeys(topics.values()))])
    dataset = Sequences(_part(tokens, split, 0.05), seq_len, split, coder.vocab_size)
    dataset.decode = coder.decode
    return dataset


def _require_split(split: str) -> None:
    if split not in ("train", "val"):
        raise Refusal(f"a text has no split {split}.", "Name the test set's own files as data.test.path=PATH.")


def _by_content(corpus: token_cache.Tokenized, held: Holdout, split: str, notes: list[str]) -> Any:
    """The split's documents and passages; or None if they are too few or too alike to give about the share wanted."""
    val = corpus.part(held, "val")
    if 2 <= len(val) <= len(corpus.tokens) * min(max(0.2, 2.5 * held.fraction), (1 + held.fraction) / 2):
        return val if split == "val" else corpus.part(held, "train")
    notes.append("the text is too short or too uniform to be split by content, so its end is held out")
    return None


def _glimpse(tokens: np.ndarray) -> str:
    """A digest of some stretches of a file of tokens."""
    starts = range(0, len(tokens), max(1024, len(tokens) // 16))
    return str(holdout.digest(b"".join(tokens[at : at + 1024].tobytes() for at in starts)))


def _part(arrays: list[np.ndarray], split: str, val_fraction: float) -> list[np.ndarray]:
    """The end of each array is for validation."""
    if not 0 < val_fraction <= 1:
        raise Refusal(f"with no data.val_path, data.val_fraction must be in (0, 1], but it is {val_fraction}.")
    cuts = [max(0, len(array) - max(2, round(len(array) * val_fraction))) for array in arrays]
    return [array[cut:] if split == "val" else array[:cut] for array, cut in zip(arrays, cuts, strict=True)]
