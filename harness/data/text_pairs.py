"""`data=text_pairs`: a table of source and target texts, for a sequence-to-sequence model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from harness.data import holdout, tokenizers
from harness.data.formats.cache import cached_json
from harness.data.formats.index import IndexedSample, IndexReport, SampleIndex
from harness.data.formats.locations import Location
from harness.data.text import IGNORE
from harness.data.text_table import longest_texts, read_rows, table_files
from harness.errors import BlockingNote, Refusal
from harness.liveness import heartbeat

_DEFAULT_TARGET_LENGTH = 128  # tokens, unless data.max_target_length is set
_SURVEYED_PAIRS = 2**15  # This many pairs are tokenized at the start, to find texts that would be cut.


class TextPairs(Dataset):
    """Pairs of a source and a target text, which `collate` tokenizes a batch at a time.

    Args:
        pairs: A sequence of (source, target). For prediction, every target is None.
        tokenizer: The hub name or folder of a Hugging Face tokenizer.
        prefix: A text to put before each source, such as "summarize: ".
        max_lengths: The most tokens of a source and of a target. Longer texts are cut.
        notes: Messages for the user.

    Raises:
        Refusal: The tokenizer cannot be loaded, or a length is below 2.
    """

    is_random = False

    def __init__(self, pairs: Any, tokenizer: str | None, prefix: Any, max_lengths: Any, notes: list[str]) -> None:
        self._pairs, self._prefix, self.notes = pairs, str(prefix or ""), notes
        self._tokenizer = tokenizers.load_padding_tokenizer(tokenizer, "text_pairs")
        if not all(isinstance(length, int) and length > 1 for length in max_lengths):
            raise Refusal(f"data.max_length and data.max_target_length must be 2 or more, but they are {max_lengths}.")
        self.max_source, self.max_target = (min(length, self._tokenizer.model_max_length) for length in max_lengths)
        self.collate_settings = {"max_length": self.max_source, "max_target_length": self.max_target}
        self.vocab_size = len(self._tokenizer)
        self.preparation = tokenizers.preparation(str(tokenizer)) | {"padding_side": self._tokenizer.padding_side}
        self.fingerprint = getattr(pairs, "fingerprint", None)

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> tuple[str, str | None]:
        # The prefix is added here and not in `collate`, since a mixture uses one source's `collate` for all sources.
        source, target = self._pairs[index]
        return self._prefix + source, target

    def sample_name(self, index: int) -> str:
        """Return the source text at `index`, for the predictions file."""
        return self._pairs[index][0]

    def reference(self, index: int) -> str:
        """Return the uncut target text at `index`. Metrics compare a generated text with it."""
        return self._pairs[index][1]

    def text_of(self, tokens: list[int]) -> str:
        """Decode the `tokens` that the model has generated, for the predictions file."""
        return self._tokenizer.decode(tokens, skip_special_tokens=True)

    def collate(self, samples: list[tuple[str, str | None]]) -> dict[str, Tensor]:
        """Tokenize `samples` into the model's keyword arguments, padded to the longest source and target."""
        sources, targets = zip(*samples, strict=True)
        options = {"padding": True, "truncation": True, "return_tensors": "pt", "return_token_type_ids": False}
        batch = dict(self._tokenizer(list(sources), max_length=self.max_source, **options))
        if targets[0] is not None:
            encoded = self._tokenizer(text_target=list(targets), max_length=self.max_target, **options)
            batch["labels"] = encoded["input_ids"].masked_fill(encoded["attention_mask"] == 0, IGNORE)
        return batch

    def largest_sample(self) -> tuple[str, ...]:
        """Return the longest source paired with the longest target, for an estimate of memory."""
        source, target = longest_texts(self._pairs, self._tokenizer, [self.max_source, self.max_target])
        return self._prefix + source, target

    def survey(self, split: str, may_cut_targets: bool) -> None:
        """Tokenize the first pairs, and add notes on the texts of `split` that are cut or that the tokenizer changes.

        If `may_cut_targets` is false, the targets of all pairs are measured, and a `BlockingNote` is added if any
        target would be cut.

        This method also records the first target's first token in `preparation`. An export uses that token to check
        whether the model's `forced_bos_token_id` still applies.
        """
        coverage = tokenizers.Coverage(self._tokenizer)
        cut_count = longest_target = 0
        loss = None
        for start in range(0, min(len(self), _SURVEYED_PAIRS), 1024):
            sources, targets = zip(*map(self.__getitem__, range(len(self))[start : start + 1024]), strict=True)
            source_rows = self._tokenizer(list(sources), verbose=False)["input_ids"]
            target_rows = self._tokenizer(text_target=list(targets), verbose=False)["input_ids"]
            self.preparation.setdefault("first_target_token", next(iter(target_rows[0]), None))
            for target, source_ids, target_ids in zip(targets, source_rows, target_rows, strict=True):
                cut_count += len(source_ids) > self.max_source or len(target_ids) > self.max_target
                longest_target = max(longest_target, len(target_ids))
                if not loss and (loss := coverage.what_is_lost(target, target_ids)):
                    cause = f"the tokenizer drops {loss} of the target {target[:60]!r}."
                    self.notes.append(
                        BlockingNote(cause, "Add what is dropped to the tokenizer, or take it out of the data.")
                    )
            heartbeat()
        if len(self) > _SURVEYED_PAIRS and not may_cut_targets:
            name = self.fingerprint, split, self.preparation["tokenizer"], self.vocab_size
            longest_target = cached_json("longest-target", name, None, self._longest_target)
        if longest_target > self.max_target and not may_cut_targets:
            cure = f"Set data.max_target_length={longest_target} to keep it whole, or a lower value to cut it."
            self.notes.append(BlockingNote(f"a {split} target has {longest_target} tokens, and would be cut.", cure))
        if cut_count:
            among = f" of the first {_SURVEYED_PAIRS:,}" if len(self) > _SURVEYED_PAIRS else ""
            limits = "data.max_length or data.max_target_length"
            self.notes.append(f"{cut_count:,}{among} {split} pairs are cut at {limits} tokens")

    def _longest_target(self) -> int:
        """Tokenize all targets, and return the number of tokens in the longest."""
        longest = 0
        for start in range(0, len(self), 1024):
            targets = list(map(self.reference, range(len(self))[start : start + 1024]))
            longest = max(longest, *map(len, self._tokenizer(text_target=targets, verbose=False)["input_ids"]))
            heartbeat()
        return longest


def text_pairs(
    train_path: Location | None,
    split: str,
    tokenizer: str | None,
    val_path: Location | None = None,
    source_column: str = "source",
    target_column: str = "target",
    prefix: str = "",
    max_length: int = 256,
    max_target_length: int | None = None,
    val_fraction: float = 0.1,
    encoding: str | None = None,
    quoted: bool | None = None,
) -> TextPairs:
    """Return one split of a table of text pairs. Rows with an empty text are left out. See also docs/fine-tuning.md.

    `train_path`, `split`, `tokenizer`, `val_path`, `encoding` and `quoted` are as for `text_table`.

    Args:
        source_column: The column with the model's input.
        target_column: The column with the text that the model is to generate.
        prefix: A text to put before each source.
        max_length: The most tokens of a source. Longer ones are cut.
        max_target_length: The most tokens of a target. Longer ones are cut. None means 128, and the run then stops if
            a target would be cut.
        val_fraction: The share of the rows that is held out if there are no validation files. A hash of a row's source
            text decides whether the row is held out.
    """
    files, notes, rule = table_files("text_pairs", train_path, val_path, split, val_fraction)

    def read(report: IndexReport) -> Iterator[IndexedSample]:
        for path in files:
            empty_count = 0
            for texts in read_texts(path, [source_column, target_column], encoding, quoted):
                if all(map(str.strip, texts)):
                    yield IndexedSample(texts, holdout.digest_of_texts(texts[0]))
                else:
                    empty_count += 1
            if empty_count:
                report.notes.append(f"{empty_count:,} rows of {path} are left out, as a text is empty")

    index = SampleIndex(files, ("pairs", source_column, target_column, encoding, quoted), read)
    max_lengths = max_length, _DEFAULT_TARGET_LENGTH if max_target_length is None else max_target_length
    pairs = index.select(rule, split, [])
    dataset = TextPairs(pairs, tokenizer, prefix, max_lengths, notes + index.notes + pairs.notes)
    dataset.survey(split, may_cut_targets=max_target_length is not None)
    dataset.preparation["max_target_length"] = dataset.max_target
    return dataset


def read_texts(path: Path, columns: list[str], encoding: str | None, quoted: bool | None) -> Iterator[list[str]]:
    """Yield the texts in `columns` for each row of the table at `path`. `encoding` and `quoted` are as for `read_rows`.

    Raises `Refusal` as `read_rows` does, but the message names the column settings of `text_pairs`.
    """
    try:
        yield from (texts for _, texts in read_rows(path, columns, [], encoding, quoted))
    except Refusal as error:
        cure = error.cure.replace("text_column", "source_column").replace("label_column", "target_column")
        raise Refusal(error.cause, cure) from None
