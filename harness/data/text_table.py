"""`data=text_table`: a table of texts, or of pairs of texts, each with a label, for a text classifier.

The other datasets that are tables, such as `text_pairs` and `squad`, also use this module's functions for finding and
reading tables.
"""

import heapq
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from harness.data import holdout, labels, tokenizers
from harness.data.formats import locations, records, tables
from harness.data.formats.index import IndexedSample, IndexReport, SampleIndex
from harness.data.formats.locations import Location
from harness.data.holdout import Holdout
from harness.data.loading.splits import require_known_classes
from harness.errors import Refusal

# A table of up to this many rows has its `targets` as a list, as torchvision's datasets do, and is searched for its
# longest texts. For a larger table, the list would take too much memory, and the search too much time.
_SMALL_TABLE_ROWS = 10**5


class TextTable(Dataset):
    """Texts with their class numbers. `collate` tokenizes them a batch at a time.

    Args:
        texts: For each sample, a list of its one or two texts.
        targets: Each sample's class number.
        classes: The class names, in the order of their numbers.
        tokenizer: A Hugging Face tokenizer that can pad.
        max_length: The most tokens in a sample. Longer ones are cut.
        notes: Messages for the user.
    """

    is_random = False

    def __init__(self, texts: Any, targets: Any, classes: list[str], tokenizer: Any, max_length: int, notes: list[str]):
        self.texts, self.targets, self.classes, self.notes = texts, targets, classes, notes
        self.fingerprint, self.label_range = getattr(texts, "fingerprint", None), getattr(texts, "label_range", None)
        self._tokenizer, self.vocab_size = tokenizer, len(tokenizer)
        self._max_length = min(max_length, tokenizer.model_max_length)
        self.collate_settings = {"max_length": self._max_length}
        self.preparation: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> tuple[list[str], int]:
        return self.texts[index], int(self.targets[index])

    def sample_name(self, index: int) -> str:
        """Return the texts of the sample at `index`, for the predictions file."""
        return " | ".join(self.texts[index])

    def largest_sample(self) -> tuple[list[str], int]:
        """Return a sample made of each column's longest text, for an estimate of memory."""
        return longest_texts(self.texts, self._tokenizer, [self._max_length] * 2), int(self.targets[0])

    def collate(self, samples: list[tuple[list[str], int]]) -> tuple[dict[str, Tensor], Tensor]:
        """Tokenize `samples`, padded to the longest, and return the model's keyword arguments and the labels."""
        texts, targets = zip(*samples, strict=True)
        columns = map(list, zip(*texts, strict=True))
        options = {"padding": True, "truncation": True, "max_length": self._max_length, "return_tensors": "pt"}
        return dict(self._tokenizer(*columns, **options)), torch.tensor(targets)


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
    """Return one split of a table of labelled texts. See also docs/data.md.

    Args:
        train_path: The training tables: CSV, TSV, JSON, JSON Lines, Parquet, Arrow or tar files.
        split: "train" or "val".
        tokenizer: The hub name or folder of a Hugging Face tokenizer.
        val_path: The validation tables. By default they are the files named val in the folder `train_path`. If there
            are none, a part of the rows is held out.
        text_column: The column with the text, or the two columns with a pair of texts.
        label_column: The column with the label.
        max_length: The most tokens in a sample. Longer ones are cut.
        val_fraction: The share of the rows that is held out if there are no validation files.
        split_seed: Seeds which rows are held out.
        encoding: The encoding of files that have no byte-order mark. None is UTF-8.
        quoted: Whether quotation marks enclose cells. None means true for a CSV file. For a TSV file, None makes the
            reader try both ways.
        classes: The training data's class names. By default they are this table's labels.
        split_by: Whether rows are held out by their "content", which is the default, or by "position".
        odd_labels: What to do with a label such as NA, or with a row of totals; see `labels.LabelReader`.

    Raises:
        Refusal: A setting or a table is invalid, a label is not among `classes`, or there are fewer than two classes.
    """
    files, notes, rule = table_files("text_table", train_path, val_path, split, val_fraction, split_seed, split_by)
    settings = (text_column, label_column, encoding, quoted, odd_labels)
    index = SampleIndex(files, ("table", *settings), partial(labelled_samples, files, *settings))
    found = labels.in_order(index.counts, index.classes)
    classes = classes or found
    where = locations.describe(files)
    require_known_classes(index.counts, classes, where)
    if len(classes) < 2:
        label = f"the label {found[0]!r}" if found else "no label"
        raise Refusal(f"every row of {where} has {label}.", "A classifier needs two classes or more.")
    samples = index.select(rule, split, classes)
    padder = tokenizers.load_padding_tokenizer(tokenizer, "text_table")
    targets = samples.targets.tolist() if len(samples) <= _SMALL_TABLE_ROWS else samples.targets
    dataset = TextTable(samples, targets, classes, padder, max_length, notes + index.notes + samples.notes)
    dataset.preparation = tokenizers.preparation(str(tokenizer))
    dataset.preparation.update(pad_token=padder.pad_token_id, padding_side=padder.padding_side)
    if rule and rule.by != "position":
        dataset.preparation["split_by"] = "content"
        dataset.notes += holdout.notes_on_empty_classes(split, classes, samples.counts)
    return dataset


def table_files(
    kind: str,
    train_path: Location | None,
    val_path: Location | None,
    split: str,
    *holdout_arguments: Any,
    suffixes: tuple[str, ...] = tables.SUFFIXES,
) -> tuple[list[Path], list[str], Holdout | None]:
    """Return the files to read for `split`, notes on those files, and the rule for holding out rows.

    The rule is None if validation has files of its own. `kind` names the kind of data in messages, as in "squad".
    `train_path` and `val_path` are the settings of those names, and `holdout_arguments` are the fields of the
    `Holdout`. `suffixes` are the file types to take from a folder. Raises `Refusal` if the split has no files.
    """
    rule = None if val_path else Holdout(*holdout_arguments)
    if split == "test":
        raise Refusal("a table has no test split.", "Name the test set's file as data.test.val_path=FILE.")
    holdout.require_split(split, "a table has")
    path = val_path if split == "val" and val_path else train_path
    if not path:
        raise Refusal(f"data={kind} needs a file.", "Set data.train_path=FILE.")
    if path == val_path:
        return *locations.find_files(path, f"data.{split}_path", suffixes), None
    try:
        files = locations.split_files(path, val_path, suffixes)
    except Refusal as error:
        raise Refusal(error.cause.replace("data.path", "data.train_path"), error.cure) from None
    return files.of(split, rule and rule.fraction), files.notes, None if files.val else rule


def longest_texts(rows: Any, tokenizer: Any, max_lengths: list[int]) -> list[str]:
    """Return, for each column of `rows`, the text for which `tokenizer` gives the most tokens.

    Only a column's 256 longest texts in bytes are tokenized. If the table is too large to search, the result is made-up
    texts that are long enough to reach the columns' `max_lengths`.
    """
    if len(rows) > _SMALL_TABLE_ROWS:
        return ["a " * length for length in max_lengths[: len(rows[0])]]
    columns = zip(*rows, strict=True)
    candidates = (heapq.nlargest(256, column, key=lambda text: len(text.encode())) for column in columns)
    return [max(texts, key=lambda text: len(tokenizer(text, verbose=False)["input_ids"])) for texts in candidates]


def read_rows(
    path: Path, text_column: str | list[str], other_columns: list[str], encoding: str | None, quoted: bool | None
) -> Iterator[tables.Row]:
    """Yield each row of the table at `path`, as a text that locates the row for messages, and the row's cells.

    The cells are the one or two texts of `text_column`, exactly as typed, and then those of `other_columns`. `encoding`
    and `quoted` are as for `text_table`. Raises `Refusal` if the table has no rows, or a text column is all empty.
    """
    columns = list(map(str, text_column)) if isinstance(text_column, list) else [str(text_column)]
    if len(columns) not in (1, 2):
        raise Refusal("data.text_column must name one column, or two for text pairs, as in [premise,hypothesis].")
    empty_columns = list(range(len(columns)))
    has_rows = False
    for place, cells in tables.read_columns(path, columns + other_columns, encoding, quoted):
        has_rows = True
        empty_columns = [index for index in empty_columns if not cells[index].strip()]
        yield place, list(map(tokenizers.without_surrogates, cells))
    # A Parquet, Arrow or tar file may be empty, since the tools that write datasets in shards can leave empty ones.
    if not has_rows and path.suffix.lower() not in locations.SHARD_SUFFIXES:
        raise Refusal(f"{path} has no rows.")
    if has_rows and empty_columns:
        column = columns[empty_columns[0]]
        raise Refusal(f"{path}: the column {column!r} is empty in every row.", "Set data.text_column to another.")


def labelled_samples(
    files: list[Path],
    text_column: str | list[str],
    label_column: str,
    encoding: str | None,
    quoted: bool | None,
    odd_labels: str | None,
    report: IndexReport,
) -> Iterator[IndexedSample]:
    """Yield the rows of `files` as samples for a `SampleIndex`, and fill in the index's `report`.

    A row whose label is not a class is refused or dropped; see `labels.LabelReader`. `text_column`, `label_column`,
    `encoding`, `quoted` and `odd_labels` are as for `text_table`.
    """
    label_column = str(label_column)  # YAML reads a column called 1 as a number.
    reader = labels.LabelReader(label_column, odd_labels)
    empty_count = 0
    for path in files:
        declared_classes = records.class_names(path, label_column)
        report.add_classes(declared_classes)
        rows: Any = read_rows(path, text_column, [label_column], encoding, quoted)
        if not records.holds_records(path):  # Only a spreadsheet has rows of totals.
            rows = reader.without_totals(list(rows))
        for place, (*texts, cell) in rows:
            if (label := reader.read(cell, place, declared_classes)) is not None:
                empty_count += not "".join(texts).strip()
                yield IndexedSample(texts, holdout.digest_of_texts(*texts), label)
    report.notes += reader.notes
    if empty_count:
        report.notes.append(f"{empty_count:,} row(s) of {locations.describe(files)} have a label but no text")
