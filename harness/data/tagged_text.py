"""`data=tagged_text`: sentences in which each word has a tag, for `task=token_classification`."""

import bisect
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset

from harness.data import holdout, labels, tokenizers
from harness.data.formats import conll_files, locations, records, text_files
from harness.data.formats.index import IndexedSample, IndexReport, SampleIndex
from harness.data.formats.locations import Location
from harness.data.loading.splits import require_known_classes
from harness.data.text import IGNORE
from harness.data.text_table import table_files
from harness.errors import Refusal

ENTITY_TAG = re.compile(r"([BIESLU])-(.+)")  # as in B-PER: the word's position in its entity, and the entity's type
_SUFFIXES = (*conll_files.SUFFIXES, *records.SUFFIXES)
_WORD_FIELDS, _TAG_FIELDS = ("tokens", "words"), ("ner_tags", "tags", "labels")
Column = str | int | None


class Sentence(NamedTuple):
    """A sentence as it was read. `places` has each word's file and line, for messages."""

    words: list[str]
    tags: list[str]
    places: list[str]


class TaggedText(Dataset):
    """Sentences, each as its words and their tags. A word's tag is the target of its first token.

    Args:
        sentences: A sequence of (words, tags). For prediction, the tags are empty.
        classes: The tags, in the order of their numbers.
        tokenizer: A Hugging Face tokenizer that can pad, and gives offsets.
        notes: Messages for the user.
    """

    is_random = False

    def __init__(self, sentences: Any, classes: list[str] | None, tokenizer: Any, notes: list[str]) -> None:
        self._sentences, self._tokenizer, self.classes, self.notes = sentences, tokenizer, classes, notes
        self._numbers = {tag: number for number, tag in enumerate(classes or [])}
        self.vocab_size, self.fingerprint = len(tokenizer), getattr(sentences, "fingerprint", None)
        self.preparation: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._sentences)

    def __getitem__(self, index: int) -> tuple[list[str], list[int]]:
        words, tags = self._sentences[index]
        return words, [self._numbers[tag] for tag in tags]

    def sample_name(self, index: int) -> str:
        """Return the words of the sentence at `index`, for the predictions file."""
        return " ".join(self._sentences[index][0])

    def collate(self, samples: list[tuple[list[str], list[int]]]) -> dict[str, Any]:
        """Tokenize `samples` into the model's keyword arguments.

        For prediction there are no tags, and the first token of each word gets the label 0.
        """
        encoded = self._tokenizer([" ".join(words) for words, _ in samples], padding=True, return_tensors="pt")
        targets = torch.full_like(encoded["input_ids"], IGNORE)
        for row, (words, tags), encoding in zip(targets, samples, encoded.encodings, strict=True):
            row[_first_tokens(words, encoding)] = torch.tensor(tags or [0])
        return dict(encoded) | {"labels": targets}


def tagged_text(
    train_path: Location | None,
    split: str,
    tokenizer: str | None,
    val_path: Location | None = None,
    words_column: Column = None,
    tags_column: Column = None,
    tag_names: list[str] | None = None,
    val_fraction: float = 0.1,
    encoding: str | None = None,
    classes: list[str] | None = None,
) -> TaggedText:
    """Return one split of tagged sentences, from CoNLL files or from records. See also docs/text-and-speech.md.

    `train_path`, `split`, `tokenizer`, `val_path`, `val_fraction`, `encoding` and `classes` are as for `text_table`.

    Args:
        words_column: The name of the records' field with the words. For a CoNLL file, it is the number of the words'
            column, counted from 1.
        tags_column: The field or the column with the tags. In a CoNLL file the default is the last column.
        tag_names: The tags' names in the order of their numbers, for files that give the tags as numbers.

    Raises:
        Refusal: The tags do not match the words, a tag is malformed, or a sentence is too long for the model.
    """
    files, notes, rule = table_files("tagged_text", train_path, val_path, split, val_fraction, suffixes=_SUFFIXES)
    loaded = tokenizers.load_tokenizer_with_offsets(tokenizer, "tagged_text")

    def read(report: IndexReport) -> Iterator[IndexedSample]:
        first_places: dict[str, str] = {}
        report.add_classes(tag_names)
        for path in files:
            reader = _of_records if records.holds_records(path) else _of_conll
            for sentence in reader(path, words_column, tags_column, tag_names, encoding):
                _require_tokens(sentence, loaded)
                for tag, place in zip(sentence.tags, sentence.places, strict=True):
                    first_places.setdefault(tag, place)
                yield IndexedSample(sentence[:2], holdout.digest_of_texts(*sentence.words))
        _require_one_scheme(first_places)
        report.add_classes(labels.in_order(first_places, None))

    settings = words_column, tags_column, tag_names, encoding, tokenizers.HubTokenizer(str(tokenizer)).fingerprint
    index = SampleIndex(files, ("tagged", *settings), read)
    if not len(index):
        raise Refusal(f"{locations.describe(files)} has no sentence.")
    require_known_classes(index.classes, classes or index.classes, locations.describe(files))
    sentences = index.select(rule, split, [])
    dataset = TaggedText(sentences, classes or index.classes, loaded, notes + sentences.notes)
    dataset.preparation = tokenizers.preparation(str(tokenizer))
    return dataset


def unlabelled(
    path: str, tokenizer: str | None, words_column: Column = None, encoding: str | None = None
) -> TaggedText:
    """Return the sentences at `path` without tags, for `harness predict`. A .txt file has a sentence on each line.

    `tokenizer`, `words_column` and `encoding` are as for `tagged_text`.
    """
    files, notes = locations.find_files(path, "input", _SUFFIXES)
    loaded = tokenizers.load_tokenizer_with_offsets(tokenizer, "tagged_text")
    sentences: list[tuple[list[str], list[str]]] = []
    for file in files:
        for words, place in _untagged(file, words_column, encoding):
            _require_tokens(Sentence(words, [], [place] * len(words)), loaded)
            sentences.append((words, []))
    return TaggedText(sentences, None, loaded, notes)


def _untagged(path: Path, column: Column, encoding: str | None) -> Iterator[tuple[list[str], str]]:
    """Yield the words and the place of each sentence in an input of `harness predict`."""
    if records.holds_records(path):
        for place, record in records.read(path, encoding):
            yield _words_in(record, column, (*_WORD_FIELDS, "text"), place), place
    elif text_files.suffix(path) == ".txt":
        with text_files.open_text(path, encoding) as file:
            numbered = enumerate(text_files.lines(file, path), start=1)
            yield from ((line.split(), f"{path}, line {number}") for number, line in numbered if line.strip())
    else:
        for lines in conll_files.sentences(path, encoding):
            yield _column(lines, column, "words_column", 1), lines[0][0]


def _of_conll(
    path: Path, words: Column, tags: Column, names: list[str] | None, encoding: str | None
) -> Iterator[Sentence]:
    for lines in conll_files.sentences(path, encoding):
        places, width = [place for place, _ in lines], len(lines[0][1])
        if width < 2:
            raise Refusal(f"{places[0]}: a word with no tag.", "Write a word and its tag on each line.")
        sentence = _column(lines, words, "words_column", 1)
        if words is None and width > 2 and len(lines) > 2 and sentence == list(map(str, range(1, len(lines) + 1))):
            cure = "Set data.words_column=2, and data.tags_column to the number of the tags' column."
            raise Refusal(f"{places[0]}: the first column numbers the words.", cure)
        cells = _column(lines, tags, "tags_column", width)
        yield Sentence(sentence, [_tag(cell, names, place) for cell, place in zip(cells, places, strict=True)], places)


def _column(lines: list[conll_files.Line], column: Column, key: str, default: int) -> list[str]:
    """Return a sentence's cells in `column`, counted from 1. `key` names the setting, for messages."""
    number, (place, first) = default if column is None else column, lines[0]
    if not isinstance(number, int) or not 1 <= number <= len(first):
        raise Refusal(f"{place}: there are {len(first)} columns, but data.{key} is {column}.", "Count them from 1.")
    return [cells[number - 1] for _, cells in lines]


def _of_records(
    path: Path, words: Column, tags: Column, names: list[str] | None, encoding: str | None
) -> Iterator[Sentence]:
    declared: dict[str, list[str] | None] = {}
    for place, record in records.read(path, encoding):
        sentence = _words_in(record, words, _WORD_FIELDS, place)
        field, cells = _list_in(record, tags, _TAG_FIELDS, place, "tags_column")
        if len(cells) != len(sentence):
            raise Refusal(f"{place}: {len(sentence)} word(s), but {len(cells)} tag(s).", "Give each word one tag.")
        if field not in declared:
            declared[field] = names or records.class_names(path, field)
        if sentence:
            yield Sentence(sentence, [_tag(cell, declared[field], place) for cell in cells], [place] * len(cells))


def _words_in(record: dict[str, Any], column: Column, usual: tuple[str, ...], place: str) -> list[str]:
    words = _list_in(record, column, usual, place, "words_column")[1]
    return [tokenizers.without_surrogates(word) if isinstance(word, str) else json.dumps(word) for word in words]


def _list_in(
    record: dict[str, Any], column: Column, usual: tuple[str, ...], place: str, key: str
) -> tuple[str, list[Any]]:
    """Return the name and the items of the record's field `column`.

    If `column` is None, the first of the `usual` fields that the record has is taken. A text is split at its spaces.
    """
    found = (name for name in usual if records.find_key(name, record))
    field = next(found, usual[0]) if column is None else str(column)
    value = records.require_field(record, field, place, f"Set data.{key}.")
    if not isinstance(value, list | str) or (isinstance(value, list) and None in value):
        raise Refusal(f"{place}: {field} is {str(value)[:60]}.", "Give a list with an item for each word.")
    return field, value.split() if isinstance(value, str) else value


def _tag(cell: Any, names: list[str] | None, place: str) -> str:
    """Return the name of the tag in `cell`. A number is an index into `names`."""
    tag = str(cell).strip()
    if not (number := labels.WHOLE_NUMBER.fullmatch(tag)):
        return tag
    tag = number[1]  # A table that has passed through pandas may have 1.0 for 1.
    if not names:
        cure = "Write each tag's name, or list the names in order, as in data.tag_names=[O,B-PER,I-PER]."
        raise Refusal(f"{place}: the tag {tag} is a number, which does not say where an entity begins.", cure)
    if not 0 <= int(tag) < len(names):
        raise Refusal(f"{place}: the tag is {tag}, but there are {len(names)} names of tags.", "Number them from 0.")
    return names[int(tag)]


def _require_one_scheme(first_places: dict[str, str]) -> None:
    """If some tags have a prefix such as B-, refuse any tag other than O that has none.

    `first_places` maps each tag to the file and line where it first occurs.
    """
    if any(map(ENTITY_TAG.fullmatch, first_places)):
        for tag, place in first_places.items():
            if tag != "O" and not ENTITY_TAG.fullmatch(tag):
                raise Refusal(f"{place}: the tag {tag!r} is neither O nor of the form B-TYPE.", "Mend or remove it.")


def _require_tokens(sentence: Sentence, tokenizer: Any) -> None:
    """Refuse a `sentence` that is too long for the model, or in which a word gets no token of its own."""
    encoding = tokenizer(" ".join(sentence.words), verbose=False).encodings[0]
    if len(encoding) > (limit := tokenizer.model_max_length):
        cause = f"{sentence.places[0]}: the sentence has {len(encoding)} tokens, but the model takes {limit}."
        raise Refusal(cause, "Split it; in a CoNLL file, with an empty line.")
    first_tokens = _first_tokens(sentence.words, encoding)
    for word, place, token in zip(sentence.words, sentence.places, first_tokens, strict=True):
        if token is None:
            raise Refusal(f"{place}: the tokenizer gives no token for the word {word!r}.", "Remove it, with its tag.")


def _first_tokens(words: list[str], encoding: Any) -> list[Any]:
    """Return the position of each word's first token, or None for a word that has no token of its own.

    `encoding` comes from tokenizing the `words` as one text, joined by spaces, as transformers' pipeline would tokenize
    them.
    """
    tokens = [token for token, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    offsets = encoding.offsets
    ends, firsts = [offsets[token][1] for token in tokens], list[Any]()
    for word, start in zip(words, itertools.accumulate((len(word) + 1 for word in words), initial=0), strict=False):
        place = bisect.bisect_right(ends, start)
        overlaps_word = place < len(tokens) and offsets[tokens[place]][0] < start + len(word)
        firsts.append(tokens[place] if overlaps_word and tokens[place] not in firsts[-1:] else None)
    return firsts
