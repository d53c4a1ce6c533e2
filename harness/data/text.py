"""`data=text`: documents, joined end to end and cut into sequences of one length, for a causal language model."""

import bisect
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import Dataset

from harness.data import holdout, tokenizers
from harness.data.formats import locations, token_cache
from harness.data.formats.locations import Location
from harness.data.holdout import Holdout
from harness.errors import Refusal, listing

_TOKEN_SUFFIXES = (".bin", ".npy")
# With `split_by=position`, only files with these suffixes are taken from a folder. Do not add a suffix. A resumed run
# might then read more files than before, which would move the boundary between its training and validation text.
_BY_POSITION_SUFFIXES = (".txt", ".text", ".md", ".jsonl", ".ndjson", *_TOKEN_SUFFIXES)
SUFFIXES = (*_BY_POSITION_SUFFIXES, ".json", *locations.SHARD_SUFFIXES)
IGNORE = -100  # the target that the loss ignores


class TokenWindows(Dataset):
    """Consecutive windows of tokens. A sample is a pair of a window and its targets, the next token at each position.

    Args:
        arrays: Sliceable arrays of tokens. No window spans two arrays.
        seq_len: The length of a window.
        split: For "val", an incomplete window at an array's end is padded, so that every token counts. For any other
            split, that window is dropped.
        vocab_size: The number of distinct tokens that the model must know.

    Attributes:
        vocabulary: The tokenizer that made the tokens, if it is known.

    Raises:
        Refusal: `seq_len` is invalid, or the arrays are too short for one window.
    """

    is_random = False

    def __init__(self, arrays: list[Any], seq_len: int, split: str, vocab_size: int) -> None:
        if not isinstance(seq_len, int) or seq_len < 1:
            raise Refusal(f"data.seq_len must be a whole number, at least 1, but it is {seq_len!r}.")
        self._arrays, self.tokens_per_sample, self.vocab_size = arrays, seq_len, vocab_size
        self.vocabulary: tokenizers.Tokenizer | None = None
        self.notes: list[str] = []
        self.fingerprint: str | None = None
        self.preparation: dict[str, object] = {}
        max_padding = seq_len - 1 if split == "val" else 0
        window_counts = (max(0, len(array) - 1 + max_padding) // seq_len for array in arrays)
        self._cumulative_counts = list(itertools.accumulate(window_counts))
        if not len(self):
            cause = f"the {split} text has {sum(map(len, arrays))} tokens, too few for one sequence of {seq_len}."
            raise Refusal(cause, "Use more text, or a smaller data.seq_len.")

    def __len__(self) -> int:
        return self._cumulative_counts[-1]

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        seq_len = self.tokens_per_sample
        number = bisect.bisect_right(self._cumulative_counts, index)  # the number of the array with this window
        start = (index - (self._cumulative_counts[number - 1] if number else 0)) * seq_len
        window = torch.from_numpy(np.array(self._arrays[number][start : start + seq_len + 1], np.int64))
        if len(window) > seq_len:
            return window[:-1], window[1:]
        padding = (0, seq_len + 1 - len(window))
        return pad(window[:-1], padding), pad(window[1:], padding, value=IGNORE)

    def decode(self, tokens: list[int]) -> str:
        """Return the text of `tokens`, or their numbers if the tokenizer is unknown."""
        return self.vocabulary.decode(tokens) if self.vocabulary else " ".join(map(str, tokens))

    @property
    def token_bytes(self) -> np.ndarray | None:
        """Each token's length in bytes, if the tokenizer is known."""
        return self.vocabulary.token_bytes if self.vocabulary else None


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
) -> TokenWindows:
    """Return one split of a corpus, which is tokenized unless the cache has its tokens. See also docs/data.md.

    Args:
        path: Text files, files of records, or .bin and .npy files of ready-made tokens.
        split: "train" or "val".
        seq_len: The number of tokens in a sample.
        tokenizer: "bytes", or the hub name or folder of a Hugging Face tokenizer.
        val_path: The validation files. By default they are the files named val in the folder `path`. If there are none,
            a part of the text is held out.
        val_fraction: The share of the text that is held out if there are no validation files.
        text_field: The field of a record that holds its document.
        encoding: The encoding of files that have no byte-order mark. None is UTF-8.
        token_dtype: The type of the tokens in .bin files. None infers it.
        bos: Whether each document starts with a BOS token. None adds one if the tokenizer normally does.
        split_by: "content", the default, holds out documents and passages by their hashes. "position" holds out the end
            of the text, as is always done for ready-made tokens.
        split_seed: Seeds which documents and passages are held out.

    Raises:
        Refusal: A setting or a file is invalid, the files mix text with tokens, or the text is too short.
    """
    holdout.require_split(split, "a text has")
    if bos and tokenizer == "bytes":
        raise Refusal("data.bos is true, but bytes have no BOS token.", "Leave data.bos null.")
    loaded_tokenizer = tokenizers.Bytes() if tokenizer == "bytes" else tokenizers.HubTokenizer(str(tokenizer), bos)
    by_position = holdout.is_by_position(split_by)
    suffixes = _BY_POSITION_SUFFIXES if by_position else SUFFIXES
    all_files = locations.split_files(path, val_path, suffixes, exact_names=by_position)
    files = all_files.of(split, val_fraction)
    notes = all_files.notes if split == "train" else []
    token_files = [file for file in all_files.train + all_files.val if file.suffix.lower() in _TOKEN_SUFFIXES]
    held_by_content = None
    if token_files:
        if len(token_files) < len(all_files.train + all_files.val):
            cure = "Set data.path to a pattern that matches only one kind of file, such as corpus/*.txt."
            raise Refusal(f"{path} mixes text with token files ({listing(token_files, 2)}).", cure)
        mapped = {file: token_cache.map_token_file(file, token_dtype) for file in token_files}
        arrays: list[Any] = [mapped[file] for file in files]
        fingerprint = " ".join(map(_sampled_digest, arrays))
        vocab_size = max(token_cache.max_token(file, tokens) + 1 for file, tokens in mapped.items())
        if tokenizer != "bytes":
            vocab_size = max(vocab_size, loaded_tokenizer.vocab_size)
        if split == "train":
            notes.append(f"token files read as {arrays[0].dtype.name}, with ids below {vocab_size}")
    else:
        corpus = token_cache.TokenizedCorpus(files, loaded_tokenizer, text_field, encoding)
        arrays, fingerprint, vocab_size = [corpus.tokens], corpus.fingerprint, loaded_tokenizer.vocab_size
        notes += corpus.notes
        if not (all_files.val or by_position or val_fraction == 1):
            held_by_content = _split_by_content(corpus, Holdout(val_fraction, split_seed), split, notes)
    if held_by_content:
        arrays = [held_by_content]
    elif not all_files.val:
        arrays = _split_by_position(arrays, split, val_fraction)
    dataset = TokenWindows(arrays, seq_len, split, vocab_size)
    dataset.notes = notes
    dataset.fingerprint = f"{fingerprint} {sum(map(len, arrays))}"
    # "bytes" is the default tokenizer. For token files it only means that the user has not said what made the tokens.
    if not token_files or tokenizer != "bytes":
        dataset.vocabulary = loaded_tokenizer
    if tokenizer != "bytes":
        adds_bos = not token_files and loaded_tokenizer.start is not None
        dataset.preparation = tokenizers.preparation(str(tokenizer)) | {"bos": adds_bos}
    if held_by_content:
        dataset.preparation["split_by"] = "content"
    return dataset


def python_manual(split: str, seq_len: int) -> TokenWindows:
    """Return a `split` of the language reference that Python ships for `help()`, in samples of `seq_len` bytes."""
    holdout.require_split(split, "a text has")
    from pydoc_data.topics import topics

    tokenizer = tokenizers.Bytes()
    arrays = tokenizer.encode(["\n".join(dict.fromkeys(topics.values()))])
    dataset = TokenWindows(_split_by_position(arrays, split, 0.05), seq_len, split, tokenizer.vocab_size)
    dataset.vocabulary = tokenizer
    return dataset


def _split_by_content(corpus: token_cache.TokenizedCorpus, rule: Holdout, split: str, notes: list[str]) -> Any:
    """Return the split's tokens, or None if the held-out part would be empty or far larger than was asked for."""
    val = corpus.select(rule, "val")
    max_share = min(max(0.2, 2.5 * rule.fraction), (1 + rule.fraction) / 2)
    if 2 <= len(val) <= len(corpus.tokens) * max_share:
        return val if split == "val" else corpus.select(rule, "train")
    notes.append("the text is too short or too uniform to be split by content, so its end is held out")
    return None


def _split_by_position(arrays: list[np.ndarray], split: str, val_fraction: float) -> list[np.ndarray]:
    """Return the split's part of each array. The end of each array, at least two tokens, is for validation."""
    if not 0 < val_fraction <= 1:
        raise Refusal(f"with no data.val_path, data.val_fraction must be in (0, 1], but it is {val_fraction}.")
    cuts = [max(0, len(array) - max(2, round(len(array) * val_fraction))) for array in arrays]
    return [array[cut:] if split == "val" else array[:cut] for array, cut in zip(arrays, cuts, strict=True)]


def _sampled_digest(tokens: np.ndarray) -> str:
    """Return a digest of about 16 evenly spaced runs of 1,024 tokens, so that a large file need not be read whole."""
    starts = range(0, len(tokens), max(1024, len(tokens) // 16))
    return str(holdout.digest(b"".join(tokens[start : start + 1024].tobytes() for start in starts)))
