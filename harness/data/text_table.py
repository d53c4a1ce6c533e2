"""`data=text_table`: texts or text pairs, each with a label."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from harness.data import holdout, labels, tokenizers
from harness.data.formats import locations, records, tables
from harness.data.formats.index import Entry, Findings, Index
from harness.data.formats.locations import Location
from harness.data.holdout import Holdout
from harness.data.loading.splits import unknown_classes
from harness.errors import Refusal

_LISTED = 10**5  # up to so many samples, `targets` is a list, as in torchvision's datasets


class TextTable(Dataset):
    """Texts with class numbers. They are tokenized a batch at a time, by `collate`."""

    is_random = False

    def __init__(self, texts: Any, targets: Any, classes: list[str], tokenizer: Any, limit: int):
        self.texts, self.targets, self.classes = texts, targets, classes
        self.vocab_size, self.fingerprint = len(tokenizer), getattr(texts, "fingerprint", None)
        self.label_range = getattr(texts, "label_range", None)
        self.preparation: dict[str, Any] = {}
        self.notes: list[str] = []
        self._tokenizer, self._limit = tokenizer, min(limit, tokenizer.model_max_length)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> tuple[list[str], int]:
        return self.texts[index], int(self.targets[index])

    def sample_name(self, index: int) -> str:
        """The sample's texts, for the predictions file."""
        return " | ".join(self.texts[index])

    def collate(self, samples: list[tuple[list[str], int]]) -> tuple[dict[str, Tensor], Tensor]:
        """Pads to the longest text of the batch."""
        columns = [list(column) for column in zip(*(texts for texts, _ in samples), strict=True)]
        encoded = self._tokenizer(*columns, padding=True, truncation=True, max_length=self._limit, return_tensors="pt")
        return dict(encoded), torch.tensor([label for _, label in samples])


def text_table(
    train_path: Location | None,
    split: str,
    tokenizer: str | None,
    val_path: Location | None = None,
    text_column: str | list[str] = "text",
    label_column: str = "label",
    max_length: int = 256,
    val_fraction: float = 0.1,
    split_seed: int = 0,
    encoding: str | None = None,
    quoted: bool | None = None,
    classes: list[str] | None = None,
    split_by: str | None = None,
    odd_labels: str | None = None,
) -> TextTable:
    """Read one split. docs/data.md describes the arguments."""
    files, notes, held = files_of(
        train_path, val_path, split, "text_table", Holdout(val_fraction, split_seed, split_by) if not val_path else None
    )

    def read(findings: Findings) -> Iterator[Entry]:
        for texts, label in _labelled(files, text_column, str(label_column), encoding, quoted, odd_labels, findings):
            yield Entry(texts, holdout.digest_of_texts(*texts), label)

    index = Index(files, ("table", text_column, label_column, encoding, quoted, odd_labels), read)
    found = labels.in_order(index.counts, index.classes)
    unknown_classes(list(index.counts), classes := classes or found, locations.named(files))
    if len(classes) < 2:
        which = f"the label {found[0]!r}" if found else "no label"
        raise Refusal(f"every row of {locations.named(files)} has {which}.", "A classifier needs two classes or more.")
    part, coder = index.part(held, split, classes), padding_tokenizer(tokenizer)
    targets = part.targets.tolist() if len(part) <= _LISTED else part.targets
    dataset = TextTable(part, targets, classes, coder, max_length)
    dataset.preparation = tokenizers.preparation(str(tokenizer)) | {"pad_token": coder.pad_token_id}
    dataset.notes = notes + index.notes + part.notes
    if held and not holdout.by_position(split_by):
        dataset.preparation["split_by"] = "content"
        dataset.notes += holdout.notes_on(split, classes, part.counts)
    return dataset


def files_of(
    train_path: Location | None, val_path: Location | None, split: str, data: str, held: Holdout | None
) -> tuple[list[Path], list[str], Holdout | None]:
    """A table's files for one split, notes on them, and `held` unless the split has files of its own."""
    if split == "test":
        raise Refusal("a table has no test split.", "Name the test set's file as data.test.val_path=FILE.")
    if not (path := val_path if split == "val" and val_path else train_path):
        raise Refusal(f"data={data} needs a file.", "Set data.train_path=FILE.")
    if held is None:
        return *locations.find_files(path, f"data.{split}_path", tables.SUFFIXES), None
    try:
        files = locations.split_files(path, None, tables.SUFFIXES)
    except Refusal as error:
        raise Refusal(error.cause.replace("data.path", "data.train_path"), error.cure) from None
    return files.of(split), files.notes, None if files.val else held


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
) -> Iterator[tables.Row]:
    """Each row's place and cells: its one or two texts, exactly as typed, and then those of the other columns."""
    columns = [str(name) for name in (text_column if isinstance(text_column, list) else [text_column])]
    if len(columns) not in (1, 2):
        raise Refusal("data.text_column must name one column, or two for text pairs, as in [premise,hypothesis].")
    empty, has_rows = dict(enumerate(columns)), False
    for place, cells in tables.read_columns(path, [*columns, *others], encoding, quoted):
        empty, has_rows = {at: name for at, name in empty.items() if not cells[at].strip()}, True
        yield place, [cell.encode(errors="replace").decode() for cell in cells]
    if not has_rows and path.suffix.lower() not in locations.SHARDS:  # the tools that write shards leave empty ones
        raise Refusal(f"{path} has no rows.")
    for name in empty.values() if has_rows else ():
        raise Refusal(f"{path}: the column {name!r} is empty in every row.", "Set data.text_column to another.")


def read_labelled(
    path: Path, text_column: str | list[str], label_column: str, encoding: str | None = None, quoted: bool | None = None
) -> tuple[list[list[str]], list[str]]:
    """Each row's one or two texts, exactly as typed, and its label."""
    rows = list(_labelled([path], text_column, label_column, encoding, quoted, None, Findings()))
    return [texts for texts, _ in rows], [label for _, label in rows]


def _labelled(
    files: list[Path],
    text_column: str | list[str],
    label_column: str,
    encoding: str | None,
    quoted: bool | None,
    odd_labels: str | None,
    findings: Findings,
) -> Iterator[tuple[list[str], str]]:
    reader, empty = labels.Labels(label_column, odd_labels), 0
    for path in files:
        findings.state_classes(names := records.class_names(path, label_column))
        rows = read_rows(path, text_column, [label_column], encoding, quoted)
        for place, cells in rows if records.holds_records(path) else reader.without_totals(list(rows)):
            if (label := reader.read(cells[-1], place, names)) is not None:
                empty += not "".join(cells[:-1]).strip()
                yield cells[:-1], label
    findings.notes += reader.notes
    findings.notes += [f"{empty:,} row(s) of {locations.named(files)} have a label but no text"] if empty else []
