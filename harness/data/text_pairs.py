"""`data=text_pairs`: a table of source and target texts, for a sequence-to-sequence model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from harness.data import holdout, tokenizers
from harness.data.formats import locations, tables, text_files
from harness.data.formats.index import Entry, Findings, Index
from harness.data.formats.locations import Location
from harness.data.holdout import Holdout
from harness.data.text import IGNORE
from harness.data.text_table import files_of, padding_tokenizer, read_rows
from harness.errors import Refusal
from harness.pulse import heartbeat

_MEASURED = 2**15  # pairs that are tokenized at the start, to see how many are cut


class TextPairs(Dataset):
    """Tokenized a batch at a time, by `collate`. Pairs with None as their target are for prediction."""

    is_random = False

    def __init__(self, pairs: Any, tokenizer: str | None, prefix: str, limits: Any) -> None:
        self._pairs, self._tokenizer, self._prefix = pairs, padding_tokenizer(tokenizer, "text_pairs"), prefix
        if not all(isinstance(it, int) and it > 1 for it in limits):
            raise Refusal(f"data.max_length and data.max_target_length must be 2 or more, but they are {limits}.")
        self.limits = [min(it, self._tokenizer.model_max_length) for it in limits]
        self.vocab_size, self.preparation = len(self._tokenizer), tokenizers.preparation(str(tokenizer))
        self.notes: list[str] = []
        self.fingerprint = getattr(pairs, "fingerprint", None)

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> tuple[str, str | None]:
        source, target = self._pairs[index]
        return source, target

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
        """How many of the first pairs have a text that is cut."""
        count = 0
        for at in range(0, min(len(self), _MEASURED), 1024):
            sources, targets = zip(*map(self.__getitem__, range(len(self))[at : at + 1024]), strict=True)
            first = self._tokenizer([self._prefix + it for it in sources], verbose=False)["input_ids"]
            second = self._tokenizer(text_target=list(targets), verbose=False)["input_ids"]
            count += sum(len(a) > self.limits[0] or len(b) > self.limits[1] for a, b in zip(first, second, strict=True))
            heartbeat()
        return count


def text_pairs(
    train_path: Location | None,
    split: str,
    tokenizer: str | None,
    val_path: Location | None = None,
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
    files, notes, held = files_of(
        train_path, val_path, split, "text_pairs", None if val_path else Holdout(val_fraction)
    )

    def read(findings: Findings) -> Iterator[Entry]:
        for path in files:
            left_out = 0
            for texts in read_texts(path, [source_column, target_column], encoding, quoted):
                if all(it.strip() for it in texts):
                    yield Entry(texts, holdout.digest_of_texts(texts[0]))
                else:
                    left_out += 1
            findings.notes += [f"{left_out:,} rows of {path} are left out, as a text is empty"] if left_out else []

    index = Index(files, ("pairs", source_column, target_column, encoding, quoted), read)
    dataset = TextPairs(index.part(held, split, []), tokenizer, str(prefix or ""), (max_length, max_target_length))
    dataset.notes = notes + index.notes
    if overlong := dataset.count_overlong():
        among = f" of the first {_MEASURED:,}" if len(dataset) > _MEASURED else ""
        dataset.notes.append(
            f"{overlong:,}{among} {split} pairs are cut at data.max_length or data.max_target_length tokens"
        )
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
    files, notes = locations.find_files(path, "input", tables.SUFFIXES)
    with text_files.noting(notes):
        pairs = [(texts[0], None) for file in files for texts in read_texts(file, [source_column], encoding, quoted)]
    dataset = TextPairs(pairs, tokenizer, str(prefix or ""), (max_length, 2))
    dataset.notes = notes
    return dataset


def read_texts(path: Path, columns: list[str], encoding: str | None, quoted: bool | None) -> Iterator[list[str]]:
    """Each row's texts in these columns."""
    try:
        yield from (texts for _, texts in read_rows(path, columns, [], encoding, quoted))
    except Refusal as error:
        cure = error.cure.replace("text_column", "source_column").replace("label_column", "target_column")
        raise Refusal(error.cause, cure) from None
