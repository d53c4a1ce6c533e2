"""`data=squad`: questions whose answers are spans of a context, for `task=question_answering`.

A context that is too long for the model is cut into overlapping *windows*. A sample is a question with all its windows.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from harness.config.parse import setting_value
from harness.data import holdout, tokenizers
from harness.data.formats import locations, records, tables, text_files
from harness.data.formats.index import IndexedSample, IndexReport, SampleIndex
from harness.data.formats.locations import Location
from harness.data.text_table import table_files
from harness.errors import Refusal

_CURE = "Each question needs a `question`, a `context` and `answers`. In a CSV file, call that column `answer`."
_UNANSWERABLE = "unanswerable"  # the label that `SampleIndex` stores for a question without an answer


class Question(NamedTuple):
    """A question about a context.

    The model is trained on the first of the `answers`. `start` is the offset of that answer in the context, in
    characters, or -1 if there is no answer.
    """

    question: str
    context: str
    answers: list[str]
    start: int


class Questions(Dataset):
    """Questions, which `collate` tokenizes and cuts into windows a batch at a time.

    Args:
        tokenizer: The hub name or folder of a Hugging Face tokenizer.
        max_length: The most tokens in a window, which holds the question and a part of the context. A window is
            shorter if the tokenizer says that its model takes fewer tokens.
        stride: The number of tokens that two neighbouring windows share. None means a third of a window.

    Attributes:
        questions: For each sample, the fields of its `Question`. The sequence is empty until the caller fills it.
        unanswerable: The number of questions in the files that have no answer.
    """

    is_random = False

    def __init__(self, tokenizer: str | None, max_length: int, stride: int | None) -> None:
        self.questions: Any = []
        self._tokenizer = tokenizers.load_tokenizer_with_offsets(tokenizer, "squad")
        self._length = min(setting_value(int, max_length, "data.max_length", least=8), self._tokenizer.model_max_length)
        self._stride = self._length // 3 if stride is None else setting_value(int, stride, "data.stride", least=0)
        self.collate_settings = {"max_length": self._length, "stride": self._stride}
        self.vocab_size, self.preparation = len(self._tokenizer), tokenizers.preparation(str(tokenizer))
        self.notes: list[str] = []
        self.fingerprint: str | None = None
        self.unanswerable = 0

    def __len__(self) -> int:
        return len(self.questions)

    def __getitem__(self, index: int) -> Question:
        return Question(*self.questions[index])

    def sample_name(self, index: int) -> str:
        """Return the question at `index`, for the predictions file."""
        return self[index].question

    def collate(self, samples: list[Question]) -> dict[str, Any]:
        """Return the batch of `samples`, whose tensors and arrays have a row for each window. It has these keys:

        - `inputs`: the model's keyword arguments;
        - `labels`: the positions of the answer's first and last token; both are the position of the CLS token if the
          window lacks the answer;
        - `cls`: the position of the CLS token;
        - `spans`: for each token of the context, the character offsets at which its word starts and ends in the
          context; -1 for other tokens;
        - `owners`: for each window, the position of its question in this batch;
        - `questions`: the samples themselves.
        """
        options = {"max_length": self._length, "stride": self._stride, "padding": True, "return_tensors": "pt"}
        texts = [sample.question for sample in samples], [sample.context for sample in samples]
        inputs = self._tokenizer(*texts, truncation="only_second", return_overflowing_tokens=True, **options)
        owners = inputs.pop("overflow_to_sample_mapping").numpy()
        cls_token = self._tokenizer.cls_token_id
        cls = (inputs["input_ids"] == (-1 if cls_token is None else cls_token)).int().argmax(1)
        labels = [
            _answer_tokens(samples[owner], window) or (position, position)
            for owner, window, position in zip(owners, inputs.encodings, cls.tolist(), strict=True)
        ]
        arrays = {"cls": cls.numpy(), "spans": np.stack(list(map(_word_spans, inputs.encodings))), "owners": owners}
        return {"inputs": dict(inputs), "labels": torch.tensor(labels), "questions": samples, **arrays}

    def require_fit(self, sample: Question, place: str) -> None:
        """Refuse a `sample` whose question leaves too little room for its context, or whose answer fits no window.

        The message names the sample by its `place`.
        """
        room = self._length - self._stride - self._tokenizer.num_special_tokens_to_add(pair=True)
        # A text has no more tokens than bytes. So both checks count the bytes first, and tokenize only a long text.
        if len(sample.question.encode()) >= room and (length := len(self._tokenizer.tokenize(sample.question))) >= room:
            cause = f"{place}: the question has {length} tokens, which leaves no room for its context."
            raise Refusal(cause, "Shorten it, raise data.max_length, or lower data.stride.")
        # Neighbouring windows share `stride` tokens, so an answer that is no longer than that always fits one of them.
        if sample.answers and len(sample.answers[0].encode()) > self._stride:
            batch = self.collate([sample])
            if (batch["labels"][:, 0].numpy() == batch["cls"]).all():
                raise Refusal(f"{place}: no window contains the whole answer.", "Raise data.stride or data.max_length.")


def squad(
    train_path: Location | None,
    split: str,
    tokenizer: str | None,
    val_path: Location | None = None,
    max_length: int = 384,
    stride: int | None = None,
    val_fraction: float = 0.1,
    encoding: str | None = None,
) -> Questions:
    """Return one split of questions, from SQuAD's JSON, from records or from a table. See docs/text-and-speech.md.

    `train_path`, `split`, `tokenizer`, `val_path` and `encoding` are as for `text_table`, and `max_length` and `stride`
    as for `Questions`. If there are no validation files, `val_fraction` of the contexts is held out.

    Raises:
        Refusal: A record is malformed, or an answer is not in its context.
    """
    files, notes, rule = table_files("squad", train_path, val_path, split, val_fraction)
    dataset = Questions(tokenizer, max_length, stride)

    def read(_report: IndexReport) -> Iterator[IndexedSample]:
        for path in files:
            for place, record in _records(path, encoding):
                sample = _with_answers(_question(record, place), record, place)
                dataset.require_fit(sample, place)
                label = "" if sample.answers else _UNANSWERABLE
                yield IndexedSample(sample, holdout.digest_of_texts(sample.context), label)

    settings = max_length, stride, encoding, tokenizers.HubTokenizer(str(tokenizer)).fingerprint
    index = SampleIndex(files, ("questions", *settings), read)
    dataset.questions = questions = index.select(rule, split, [])
    dataset.notes, dataset.fingerprint = notes + questions.notes, questions.fingerprint
    dataset.unanswerable = index.counts.get(_UNANSWERABLE, 0)
    return dataset


def unlabelled(
    path: str, tokenizer: str | None, max_length: int = 384, stride: int | None = None, encoding: str | None = None
) -> Questions:
    """Return the questions at `path` without answers, for `harness predict`.

    `tokenizer`, `max_length`, `stride` and `encoding` are as for `squad`.
    """
    dataset = Questions(tokenizer, max_length, stride)
    files, dataset.notes = locations.find_files(path, "input", tables.SUFFIXES)
    for file in files:
        for place, record in _records(file, encoding):
            dataset.require_fit(sample := _question(record, place), place)
            dataset.questions.append(sample)
    return dataset


def _records(path: Path, encoding: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the place and the fields of each question in the file at `path`."""
    if not records.holds_records(path):
        if not (columns := tables.first_present(path, [["question", "context"]], encoding)):
            raise Refusal(f"{path} has no header with the columns question and context.", "Give them those names.")
        yield from tables.read_as_records(path, columns, ("answer", "answer_start"), encoding)
        return
    articles = None
    if text_files.suffix(path) == ".json":
        with text_files.open_text(path, encoding) as file:
            text = file.read()
        try:
            content = json.loads(text)
            articles = content.get("data") if isinstance(content, dict) else None
        except json.JSONDecodeError as error:
            # A file with "paragraphs" is SQuAD's JSON, and is broken. Any other may be JSON Lines, which is read below.
            if '"paragraphs"' in text:
                raise Refusal(f"{path}, line {error.lineno}: not JSON ({error.msg}).", "Mend it there.") from None
    if not isinstance(articles, list):
        yield from records.read(path, encoding)
        return
    for number, article in enumerate(articles, start=1):
        try:
            # In some files, each item of "data" is a question and not an article. Such an item has no "paragraphs", and
            # is read as one paragraph with one question.
            for paragraph in article.get("paragraphs", [{"qas": [article]}]):
                for record in paragraph["qas"]:
                    yield f"{path}, question {record.get('id', repr(record.get('question')))}", paragraph | record
        except (AttributeError, KeyError, TypeError):
            raise Refusal(
                f"{path}, article {number}: not laid out as SQuAD is.", "It needs paragraphs with qas."
            ) from None


def _question(record: dict[str, Any], place: str) -> Question:
    """Return the question and the context of a `record`, with no answers."""
    texts = {field: records.require_field(record, field, place, _CURE) for field in ("question", "context")}
    for field, text in texts.items():
        if not (isinstance(text, str) and text.strip()):
            raise Refusal(f"{place}: the {field} is {text!r:.60}.", "Give it a text.")
    question, context = map(tokenizers.without_surrogates, texts.values())
    return Question(question, context, [], -1)


def _with_answers(sample: Question, record: dict[str, Any], place: str) -> Question:
    """Return the `sample` with the answers in its `record`, each checked against the context."""
    given = records.require_field(record, "answer" if records.find_key("answer", record) else "answers", place, _CURE)
    try:
        if isinstance(given, str | int | float):
            given = [{"text": str(given), "answer_start": _start_in(record)}] if given != "" else []
        if isinstance(given, dict):  # Hugging Face's datasets have a list of texts, and a list of starts.
            texts, starts = (
                value if isinstance(value, list) else [value] for value in (given["text"], _start_in(given))
            )
            starts = starts * len(texts) if starts == [None] else starts
            given = [{"text": text, "answer_start": start} for text, start in zip(texts, starts, strict=True)]
        answers = [{"text": answer} if isinstance(answer, str) else answer for answer in given or []]
        spans = [_located(sample.context, answer["text"], _start_in(answer), place) for answer in answers]
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        cause = f"{place}: the answers are {str(given)[:60]}."
        raise Refusal(cause, 'Write them as {"text": [...], "answer_start": [...]}.') from None
    return sample._replace(answers=[text for text, _ in spans], start=spans[0][1] if spans else -1)


def _start_in(fields: dict[str, Any]) -> Any:
    """Return the `answer_start` among `fields`, in any letter case or spacing, or None if there is none."""
    return fields.get(records.find_key("answer_start", fields) or "")


def _located(context: str, text: str, start: Any, place: str) -> tuple[str, int]:
    """Return an answer's `text` without the space around it, and its offset in `context`.

    `start` is the offset that the file gives, which is checked. If there is none, the text's first occurrence is taken.
    """
    text = tokenizers.without_surrogates(text)
    if not text.strip() or text.strip() not in context:
        raise Refusal(f"{place}: the answer {text[:60]!r} is not in its context.", "Copy it from there, exactly.")
    if start in (None, ""):
        return text.strip(), context.index(text.strip())
    start = int(float(start))
    if start < 0 or context[start : start + len(text)] != text:
        there = context[start : start + len(text)]
        cause = f"{place}: the context has {there[:60]!r} at {start}, and not the answer {text[:60]!r}."
        raise Refusal(
            cause, f"Count answer_start in characters from 0: the answer stands at {context.index(text.strip())}."
        )
    return text.strip(), start + len(text) - len(text.lstrip())


def _answer_tokens(sample: Question, window: Any) -> tuple[int, int] | None:
    """Return the positions in the encoded `window` at which the sample's first answer starts and ends.

    Returns None unless the window contains the whole answer.
    """
    if not sample.answers:
        return None
    start, end, offsets = sample.start, sample.start + len(sample.answers[0]), window.offsets
    context = [token for token, sequence in enumerate(window.sequence_ids) if sequence == 1]
    inside = [token for token in context if offsets[token][1] > start and offsets[token][0] < end]
    is_whole = inside and offsets[context[0]][0] <= start and offsets[context[-1]][1] >= end
    return (inside[0], inside[-1]) if is_whole else None


def _word_spans(window: Any) -> np.ndarray:
    """Return, for each token in `window`, the character offsets at which its word starts and ends.

    Tokens that do not belong to the context, such as the question's, get (-1, -1).
    """
    words = [
        word if sequence == 1 else None for word, sequence in zip(window.word_ids, window.sequence_ids, strict=True)
    ]
    starts: dict[int | None, int] = {None: -1}
    ends = {}
    for word, (start, end) in zip(words, window.offsets, strict=True):
        starts.setdefault(word, start)
        ends[word] = -1 if word is None else end
    return np.array([(starts[word], ends[word]) for word in words], np.int32)
