"""`data=text_pairs`: a table of source and target texts, for a sequence-to-sequence model."""

import hashlib
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from harness.data import tokenizers
from harness.data.text import IGNORE
from harness.data.text_table import padding_tokenizer, read_rows
from harness.errors import Refusal
from harness.pulse import heartbeat


class TextPairs(Dataset):
    """Tokenized a batch at a time, by `collate`. Pairs with None as their target are for prediction."""

    is_random = False

    def __init__(self, pairs: list[tuple[str, str | None]], tokenizer: str | None, prefix: str, limits: Any) -> None:
        self._pairs, self._tokenizer, self._prefix = pairs, padding_tokenizer(tokenizer, "text_pairs"), prefix
        if not all(isinstance(it, int) and it > 1 for it in limits):
            raise Refusal(f"data.max_length and data.max_target_length must be 2 or more, but they are {limits}.")
        self.limits = [min(it, self._tokenizer.model_max_length) for it in limits]
        self.vocab_size, self.preparation = len(self._tokenizer), tokenizers.preparation(str(tokenizer))
        self.notes: list[str] = []

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> tuple[str, str | None]:
        return self._pairs[index]

    def sample_name(self, index: int) -> str:
        """The source text, for the predictions file."""
        return self._pairs[index][0]

    def text_of(self, tokens: list[int]) -> str:
        """What the model has generated, for the predictions file."""
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def collate(self, samples: list[tuple[str, str | None]]) -> dict[str, Tensor]:
        """Pads to the longest source and the longest target of the batch."""
        options = {"padding": True, "truncation": True, "return_tensors": "pt", "return_token_type_ids": False}
        batch = dict(self._tokenizer([self._prefix + it for it, _ in samples], max_length=self.limits[0], **options))
        if samples[0][1] is not None:
            wanted = self._tokenizer(text_target=[it for _, it in samples], max_length=self.limits[1], **options)
            batch["labels"] = wanted["input_ids"].masked_fill(wanted["attention_mask"] == 0, IGNORE)
        return batch

    def count_overlong(self) -> int:
        """How many pairs have a text that is cut."""
        count = 0
        for at in range(0, len(self), 1024):
            sources, targets = zip(*self._pairs[at : at + 1024], strict=True)
            first = self._tokenizer([self._prefix + it for it in sources], verbose=False)["input_ids"]
            second = self._tokenizer(text_target=list(targets), verbose=False)["input_ids"]
            count += sum(len(a) > self.limits[0] or len(b) > self.limits[1] for a, b in zip(first, second, strict=True))
            heartbeat()
        return count


def text_pairs(
    train_path: str | None,
    split: str,
    tokenizer: str | None,
    val_path: str | None = None,
    source_column: str = "source",
    target_column: str = "target",
    prefix: str = "",
    max_length: int = 256,
    max_target_length: int = 128,
    val_fraction: float = 0.1,
    encoding: str | None = None,
    quoted: bool | None = None,
) -> TextPairs:
    """Read one split. docs/fine-tuning.md describes the arguments."""
    if split == "test":
        raise Refusal("a table has no test split.", "Name the test set's file as data.test.val_path=FILE.")
    if not (path := val_path if split == "val" and val_path else train_path):
        raise Refusal("data=text_pairs needs a file.", "Set data.train_path=FILE.")
    rows = read_texts(Path(str(path)), [source_column, target_column], encoding, quoted)
    pairs: list[Any] = [tuple(texts) for texts in rows if all(it.strip() for it in texts)]
    notes = [f"{len(rows) - len(pairs):,} rows of {path} are left out, as a text is empty"] * (len(pairs) < len(rows))
    if not val_path:
        if not 0 < val_fraction < 1:
            raise Refusal(f"with no data.val_path, data.val_fraction must be in (0, 1), but it is {val_fraction}.")
        draws = [int.from_bytes(hashlib.sha256(source.encode()).digest()[:6], "little") / 2**48 for source, _ in pairs]
        limit = max(val_fraction, min(draws, default=0))
        pairs = [pair for pair, draw in zip(pairs, draws, strict=True) if (draw <= limit) == (split == "val")]
    dataset = TextPairs(pairs, tokenizer, str(prefix or ""), (max_length, max_target_length))
    if overlong := dataset.count_overlong():
        notes.append(f"{overlong:,} {split} pairs are cut at data.max_length or data.max_target_length tokens")
    dataset.notes = notes
    return dataset


def sources(
    path: str,
    tokenizer: str | None,
    source_column: str = "source",
    prefix: str = "",
    max_length: int = 256,
    encoding: str | None = None,
    quoted: bool | None = None,
) -> TextPairs:
    """A table's source texts alone, for `harness predict`."""
    rows = read_texts(Path(path), [source_column], encoding, quoted)
    return TextPairs([(texts[0], None) for texts in rows], tokenizer, str(prefix or ""), (max_length, 2))


def read_texts(path: Path, columns: list[str], encoding: str | None, quoted: bool | None) -> list[list[str]]:
    """Each row's texts in these columns."""
    try:
        return [texts for _, texts, _ in read_rows(path, columns, [], encoding, quoted)]
    except Refusal as error:
        cure = error.cure.replace("text_column", "source_column").replace("label_column", "target_column")
        raise Refusal(error.cause, cure) from None
