"""`data=text_table`: texts or text pairs, each with a label."""

import re
import unicodedata
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from harness.data import tokenizers
from harness.data.formats import tables
from harness.data.loading.order import held_out
from harness.data.loading.splits import unknown_classes
from harness.errors import Refusal

_WHOLE_NUMBER = re.compile(r"(-?\d+)([.,]0+)?")


class TextTable(Dataset):
    """Texts with class numbers. They are tokenized a batch at a time, by `collate`."""

    is_random = False

    def __init__(self, texts: list[list[str]], labels: list[str], classes: list[str], tokenizer: Any, limit: int):
        numbers = {name: number for number, name in enumerate(classes)}
        self.texts, self.targets, self.classes = texts, [numbers[label] for label in labels], classes
        self.vocab_size = len(tokenizer)
        self.preparation: dict[str, Any] = {}
        self._tokenizer, self._limit = tokenizer, min(limit, tokenizer.model_max_length)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> tuple[list[str], int]:
        return self.texts[index], self.targets[index]

    def sample_name(self, index: int) -> str:
        """The sample's texts, for the predictions file."""
        return " | ".join(self.texts[index])

    def collate(self, samples: list[tuple[list[str], int]]) -> tuple[dict[str, Tensor], Tensor]:
        """Pads to the longest text of the batch."""
        columns = [list(column) for column in zip(*(texts for texts, _ in samples), strict=True)]
        encoded = self._tokenizer(*columns, padding=True, truncation=True, max_length=self._limit, return_tensors="pt")
        return dict(encoded), torch.tensor([label for _, label in samples])


def text_table(
    train_path: str | None,
    split: str,
    tokenizer: str | None,
    val_path: str | None = None,
    text_column: str | list[str] = "text",
    label_column: str = "label",
    max_length: int = 256,
    val_fraction: float = 0.1,
    split_seed: int = 0,
    encoding: str | None = None,
    quoted: bool | None = None,
    classes: list[str] | None = None,
) -> TextTable:
    """Read one split. docs/data.md describes the arguments."""
    if split == "test":
        raise Refusal("a table has no test split.", "Name the test set's file as data.test.val_path=FILE.")
    path = val_path if split == "val" and val_path else train_path
    if not path:
        raise Refusal("data=text_table needs a file.", "Set data.train_path=FILE.")
    texts, labels = read_labelled(Path(str(path)), text_column, label_column, encoding, quoted)
    found = sorted(set(labels), key=lambda name: (0, int(name), "") if _WHOLE_NUMBER.fullmatch(name) else (1, 0, name))
    unknown_classes(found, classes or found, path)
    if not val_path:
        if not 0 < val_fraction < 1:
            raise Refusal(f"with no data.val_path, data.val_fraction must be in (0, 1), but it is {val_fraction}.")
        marks = held_out(labels, val_fraction, split_seed)
        kept = [row for row, mark in enumerate(marks) if mark == (split == "val")]
        texts, labels = [texts[row] for row in kept], [labels[row] for row in kept]
    if len(classes or found) < 2:
        raise Refusal(f"every row of {path} has the label {found[0]!r}.", "A classifier needs two classes or more.")
    coder = padding_tokenizer(tokenizer)
    dataset = TextTable(texts, labels, classes or found, coder, max_length)
    dataset.preparation = tokenizers.preparation(str(tokenizer)) | {"pad_token": coder.pad_token_id}
    return dataset


def padding_tokenizer(name: str | None, data: str = "text_table") -> Any:
    """A Hugging Face tokenizer. One with no padding token pads with its end token."""
    if name in (None, "bytes"):
        raise Refusal(f"data={data} needs a Hugging Face tokenizer.", "Set data.tokenizer to a hub name or a folder.")
    coder = tokenizers.load_pretrained(str(name))
    if coder.pad_token is None:
        coder.pad_token = coder.eos_token
    return coder


def read_rows(
    path: Path, text_column: str | list[str], others: list[str], encoding: str | None, quoted: bool | None
) -> list[tuple[int, list[str], list[str]]]:
    """Each row's line, its one or two texts, exactly as typed, and its cells in the other columns."""
    columns = [str(name) for name in (text_column if isinstance(text_column, list) else [text_column])]
    if len(columns) not in (1, 2):
        raise Refusal("data.text_column must name one column, or two for text pairs, as in [premise,hypothesis].")
    rows = [
        (line, [text.encode(errors="replace").decode() for text in cells[: len(columns)]], cells[len(columns) :])
        for line, cells in tables.read_columns(path, [*columns, *others], encoding, quoted)
    ]
    if not rows:
        raise Refusal(f"{path} has no rows.")
    for place, name in enumerate(columns):
        if not any(texts[place].strip() for _, texts, _ in rows):
            raise Refusal(f"{path}: the column {name!r} is empty in every row.", "Set data.text_column to another.")
    return rows


def read_labelled(
    path: Path, text_column: str | list[str], label_column: str, encoding: str | None = None, quoted: bool | None = None
) -> tuple[list[list[str]], list[str]]:
    """Each row's one or two texts, exactly as typed, and its label."""
    texts, labels = [], []
    spellings: dict[str, tuple[str, int]] = {}
    for line, own, (typed,) in read_rows(path, text_column, [str(label_column)], encoding, quoted):
        label = unicodedata.normalize("NFC", typed.strip())
        label = number[1] if (number := _WHOLE_NUMBER.fullmatch(label)) else label
        if not label:
            raise Refusal(
                f"{path}, line {line}: the {label_column!r} cell is empty.", "Give the row a label or remove it."
            )
        first, first_line = spellings.setdefault(label.casefold() if len(label) > 1 else label, (label, line))
        if first != label:
            raise Refusal(
                f"{path}, line {line}: the label {label!r} is {first!r} on line {first_line}.", "Spell it one way."
            )
        texts.append(own)
        labels.append(label)
    return texts, labels
