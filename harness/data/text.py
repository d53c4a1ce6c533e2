"""`data=text`: documents packed into sequences for a causal language model."""

import bisect
import glob
import itertools
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from harness.data import tokenizers
from harness.data.formats import image_files, text_files, token_cache
from harness.errors import Refusal, listing

_TEXT = (".txt", ".text", ".md", ".jsonl", ".ndjson")
_TOKENS = (".bin", ".npy")
_VAL_NAMES = ("val", "valid", "validation")
IGNORE = -100


class Sequences(Dataset):
    """Consecutive windows of tokens, each with the same window one token on as its target."""

    is_random = False

    def __init__(self, arrays: list[np.ndarray], seq_len: int, split: str, vocab_size: int) -> None:
        if not isinstance(seq_len, int) or seq_len < 1:
            raise Refusal(f"data.seq_len must be a whole number, at least 1, but it is {seq_len!r}.")
        self._arrays, self._seq_len, self.vocab_size = arrays, seq_len, vocab_size
        self.decode: Callable[[list[int]], str] = lambda tokens: " ".join(map(str, tokens))
        self.notes: list[str] = []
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
    path: str,
    split: str,
    seq_len: int,
    tokenizer: str = "bytes",
    val_path: str | None = None,
    val_fraction: float = 0.02,
    text_field: str = "text",
    encoding: str | None = None,
    token_dtype: str | None = None,
    bos: bool | None = None,
) -> Sequences:
    """Read one split, tokenizing it unless that is cached. docs/data.md describes the arguments."""
    _require_split(split)
    coder = tokenizers.load(str(tokenizer), bos)
    files, notes = find_files(str(path), "data.path", _TEXT + _TOKENS)
    train_files, val_files = named_splits(files, Path(str(path)))
    if unused := sorted({*files} - {*train_files, *val_files}):
        notes.append(f"ignored {len(unused)} file(s) outside train and val in {path}: {listing(unused, 3)}")
    val_files = find_files(str(val_path), "data.val_path", _TEXT + _TOKENS)[0] if val_path else val_files
    held = {file.resolve() for file in val_files}
    train_files = [file for file in train_files if file.resolve() not in held]
    own = val_files if split == "val" and val_files else train_files
    if not own:
        raise Refusal("data.path and data.val_path name the same files.", "Leave val_path null to hold out a part.")
    ready = [file for file in [*train_files, *val_files] if file.suffix.lower() in _TOKENS]
    if ready and len(ready) < len(train_files) + len(val_files):
        raise Refusal(f"{path} mixes text with token files ({listing(ready, 2)}).", "Name one kind, with a pattern.")
    vocab_size = coder.vocab_size
    if ready:
        mapped = {file: token_cache.ready_made(file, token_dtype) for file in ready}
        arrays = [mapped[file] for file in own]
        vocab_size = max(token_cache.highest(file, tokens) + 1 for file, tokens in mapped.items())
        vocab_size = vocab_size if tokenizer == "bytes" else max(vocab_size, coder.vocab_size)
        notes.append(f"token files read as {arrays[0].dtype.name}, with ids below {vocab_size}")
    else:
        arrays = [token_cache.tokenize(own, coder, text_field, encoding)]
    dataset = Sequences(arrays if val_files else _part(arrays, split, val_fraction), seq_len, split, vocab_size)
    if not ready or tokenizer != "bytes":
        dataset.decode = coder.decode
    dataset.notes = notes if split == "train" else []
    if tokenizer != "bytes":
        dataset.preparation = tokenizers.preparation(str(tokenizer)) | {"bos": not ready and coder.start is not None}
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


def _part(arrays: list[np.ndarray], split: str, val_fraction: float) -> list[np.ndarray]:
    """The end of each array is for validation."""
    if not 0 < val_fraction <= 1:
        raise Refusal(f"with no data.val_path, data.val_fraction must be in (0, 1], but it is {val_fraction}.")
    cuts = [max(0, len(array) - max(2, round(len(array) * val_fraction))) for array in arrays]
    return [array[cut:] if split == "val" else array[:cut] for array, cut in zip(arrays, cuts, strict=True)]


def named_splits(files: list[Path], root: Path) -> tuple[list[Path], list[Path]]:
    """A folder with train.* or train/ beside val or test is split by those names. Any other is all for training."""
    names = {file: file.relative_to(root).parts[0].lower().split(".")[0] for file in files} if root.is_dir() else {}
    if "train" not in names.values() or not {*_VAL_NAMES, "test"} & set(names.values()):
        return files, []
    return [file for file in files if names[file] == "train"], [file for file in files if names[file] in _VAL_NAMES]


def find_files(location: str, key: str, suffixes: tuple[str, ...]) -> tuple[list[Path], list[str]]:
    """The files that a file, a folder or a pattern names, and notes on those that are passed over."""
    path = Path(location)
    if path.is_file():
        return [path], []
    if path.is_dir():
        everything = [Path(name) for name in image_files.walk(path)]
        files = [file for file in everything if text_files.suffix(file) in suffixes]
    else:
        everything = files = [
            Path(name) for name in sorted(glob.glob(location, recursive=True)) if Path(name).is_file()
        ]
    if not files:
        raise Refusal(f"{key} is {location}, but no such file, and no {listing(suffixes)} file in it, exists.")
    others = sorted(set(everything) - set(files))
    return files, [f"ignored {len(others)} file(s) of other types in {path}: {listing(others, 3)}"] if others else []
