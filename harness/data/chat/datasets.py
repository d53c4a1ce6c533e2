"""The datasets of `data=chat`. Their `labels` are shifted by one token already, as `task=causal_lm` expects."""

import itertools
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from harness.data import tokenizers
from harness.data.chat.corpus import Corpus, Rows
from harness.data.chat.masking import Masker
from harness.data.formats import locations, tables
from harness.data.formats.locations import Location
from harness.data.holdout import Holdout, require_split
from harness.data.text import IGNORE
from harness.errors import BlockingNote, Refusal

Inputs = dict[str, Tensor]  # the model's keyword arguments, and `labels`
_DEFAULT_SEQ_LEN = 1024
_SHOWN_CHARACTERS = 300  # The example in the start-up notes shows this much of each trained or untrained part.


class ChatDataset(Dataset):
    """The base class of the datasets of `data=chat`.

    Args:
        corpus: The tokenized conversations.
        rows: The items of this dataset. Each is a list of the corpus's samples: one sample, or several if they are
            packed.
        tokenizer: The tokenizer that made the corpus.
    """

    is_random = False

    def __init__(self, corpus: Corpus, rows: Rows, tokenizer: tokenizers.HubTokenizer) -> None:
        self._corpus, self._rows, self._tokenizer, inner = corpus, rows, tokenizer, tokenizer.inner
        self._pad_id = (inner.eos_token_id or 0) if inner.pad_token_id is None else inner.pad_token_id
        self.vocab_size = tokenizer.vocab_size
        self.most_positions, self.tokens_per_sample = rows.longest, rows.tokens / len(rows)
        self.fingerprint = f"{corpus.fingerprint} {rows.tokens}"
        self.notes: list[str] = []
        self.preparation: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def collate(self, samples: list[Any]) -> Inputs:
        """Stack `samples`, padded on the right to the longest, and add their attention mask."""
        inputs = [sample["input_ids"] for sample in samples]
        return {
            "input_ids": pad_sequence(inputs, batch_first=True, padding_value=self._pad_id),
            "attention_mask": pad_sequence(list(map(torch.ones_like, inputs)), batch_first=True),
            "labels": pad_sequence([sample["labels"] for sample in samples], batch_first=True, padding_value=IGNORE),
        }

    def text_of(self, tokens: list[int]) -> str:
        """Return the text of `tokens`, without special tokens."""
        return self._tokenizer.inner.decode(tokens, skip_special_tokens=True)

    @property
    def token_bytes(self) -> np.ndarray:
        """Each token's length in bytes."""
        return self._tokenizer.token_bytes

    def largest_sample(self) -> Any:
        """Return the row with the most tokens, for an estimate of memory."""
        return self[self._rows.longest_row(self._corpus.lengths.max(1))]

    def example_text(self) -> str:
        """Return the start of the split's first conversation on one line, with its trained parts in ⟦ ⟧."""
        parts = []
        tokens = zip(*self._corpus.sequence(self._rows.numbers.min()), strict=True)
        for is_trained, group in itertools.groupby(tokens, itemgetter(1)):
            text = self._tokenizer.decode([int(token) for token, _ in group]).replace("\n", "\\n")
            if len(text) > _SHOWN_CHARACTERS:
                text = f"{text[: _SHOWN_CHARACTERS // 2]} … {text[-_SHOWN_CHARACTERS // 2 :]}"
            parts.append(f"⟦{text}⟧" if is_trained else text)
        return "".join(parts[:6]) + (" …" if len(parts) > 6 else "")

    def _inputs(self, sample: int, side: int = 0) -> Inputs:
        """Return one sequence's `input_ids` and `labels`.

        Each label is the next token, or IGNORE if the loss does not cover that token.
        """
        ids, is_trained = self._corpus.sequence(sample, side)
        labels = np.where(is_trained, ids, IGNORE)
        return {"input_ids": torch.from_numpy(ids[:-1]), "labels": torch.from_numpy(labels[1:])}


class Conversations(ChatDataset):
    """Each row is one conversation."""

    def __getitem__(self, index: int) -> Inputs:
        return self._inputs(self._rows[index][0])


class PackedConversations(ChatDataset):
    """Each row is several conversations, whose `position_ids` each start at 0.

    The model tells the conversations apart by those positions. A batch has no attention mask, because a mask would
    make the model treat a row as one conversation.
    """

    def __getitem__(self, index: int) -> Inputs:
        return self.pack(list(map(self._inputs, self._rows[index])))

    def pack(self, samples: Sequence[Inputs]) -> Inputs:
        """Join the conversations in `samples` into one row."""
        row = {key: torch.cat([sample[key] for sample in samples]) for key in ("input_ids", "labels")}
        return row | {"position_ids": torch.cat([torch.arange(len(sample["labels"])) for sample in samples])}

    def shortest(self) -> Inputs:
        """Return the split's shortest conversation by itself.

        `diagnostics/packing.py` uses it to check that the model does not attend across packed conversations.
        """
        numbers = self._rows.numbers
        return self._inputs(numbers[self._corpus.lengths[numbers].argmin()])

    def collate(self, samples: list[Inputs]) -> Inputs:
        """Stack the rows in `samples`.

        The positions of a row's padding start at 0, as if the padding were one more conversation.
        """
        batch = super().collate(samples)
        width = batch.pop("attention_mask").shape[1]
        positions = [torch.cat([row["position_ids"], torch.arange(width - len(row["labels"]))]) for row in samples]
        return batch | {"position_ids": torch.stack(positions)}


class Preferences(ChatDataset):
    """Each row is a preference pair: the chosen conversation, and then the rejected one."""

    def __getitem__(self, index: int) -> list[Inputs]:
        return [self._inputs(self._rows[index][0], side) for side in (0, 1)]

    def collate(self, samples: list[list[Inputs]]) -> Inputs:
        """Stack the pairs in `samples` into tensors of pairs x 2 x tokens, padded on the right."""
        batch = super().collate(list(itertools.chain(*samples)))
        return {key: tensor.unflatten(0, (-1, 2)) for key, tensor in batch.items()}


def chat(
    path: Location,
    split: str,
    tokenizer: str | None,
    seq_len: int | None = None,
    val_path: Location | None = None,
    val_fraction: float = 0.05,
    pack: bool = False,
    chat_template: str | None = None,
    split_turns: bool = False,
    encoding: str | None = None,
) -> ChatDataset:
    """Return one split of conversations or preference pairs, which are tokenized unless the cache has their tokens.

    docs/fine-tuning.md describes the layouts of a record.

    Args:
        path: The files of conversations, or a folder with those of several splits.
        split: "train" or "val".
        tokenizer: The hub name or folder of a Hugging Face tokenizer.
        seq_len: The most tokens in a row. Longer conversations are cut. None means 1,024, and the run then stops if a
            reply would be cut.
        val_path: The validation files. By default they are the files named val in the folder `path`. If there are none,
            a part of the conversations is held out.
        val_fraction: The share of the conversations that is held out if there are no validation files.
        pack: Whether several training conversations share a row.
        chat_template: A Jinja template or its file, "none" for no template, or None for the tokenizer's own.
        split_turns: Some templates rewrite the earlier replies when a conversation goes on, for example to remove their
            reasoning. This says whether each reply then becomes a sample of its own.
        encoding: The encoding of files that have no byte-order mark. None is UTF-8.

    Raises:
        Refusal: A setting or a record is invalid, a reply cannot be masked safely, or no conversation is left.
    """
    require_split(split, "conversations have")
    may_cut = seq_len is not None
    if seq_len is None:
        seq_len = _DEFAULT_SEQ_LEN
    if not isinstance(seq_len, int) or seq_len < 2:
        raise Refusal(f"data.seq_len must be a whole number, at least 2, but it is {seq_len!r}.")
    tokenizers.require_pretrained(tokenizer, "chat")
    loaded = tokenizers.HubTokenizer(str(tokenizer))
    masker = Masker(loaded.inner, chat_template, split_turns)
    all_files = locations.split_files(path, val_path, tables.SUFFIXES)
    files = all_files.of(split, val_fraction)
    settings = (loaded.fingerprint, loaded.inner.special_tokens_map, {"split_turns": split_turns})
    corpus = Corpus(files, masker, seq_len, encoding, settings)
    where, omissions = locations.describe(files), _describe_omissions(corpus, seq_len)
    if not len(corpus.lengths):
        cure = "Raise data.seq_len." if corpus.counts["too long"] else "Each needs a prompt and an assistant's reply."
        raise Refusal(f"{where} has no conversation to train on{omissions or '; it is empty'}.", cure)
    if pack and corpus.width == 2:
        raise Refusal("preference pairs cannot be packed.", "Set data.pack=false.")
    is_packed = pack and split == "train"
    rows = corpus.select(None if all_files.val else Holdout(val_fraction), split, seq_len if is_packed else None)
    if not rows:
        raise Refusal(f"no conversation is left for the {split} split.", "Add more, or set data.val_path.")
    unpacked_class = Conversations if corpus.width == 1 else Preferences
    dataset_class = PackedConversations if is_packed else unpacked_class
    dataset = dataset_class(corpus, rows, loaded)
    dataset.preparation = tokenizers.preparation(str(tokenizer))
    dataset.preparation.update(chat_template=masker.custom_template, stop_tokens=corpus.stop_tokens)

    notes = dataset.notes
    # A validation split that is held out from the training files gets no note on omissions, since the training split's
    # note already covers those files.
    if omissions and (split == "train" or all_files.val):
        notes.append(f"{where} has {corpus.counts['all']:,} conversations{omissions}")
    if split == "train":
        notes += all_files.notes + rows.notes
        if is_packed:
            count = len(rows.numbers)
            notes.append(f"{count:,} conversations are packed into {len(rows):,} rows; the batch size counts rows")
        if not masker.template:
            notes.append("there is no chat template, so each completion follows its prompt as it is")
        notes.append(f"an example, with the trained parts in ⟦ ⟧: {dataset.example_text()}")
    if corpus.dropped:
        cure = "Use a template and a tokenizer that keep it, or take it out of the data."
        notes.append(BlockingNote(f"{corpus.dropped}.", cure))
    cut_count = corpus.counts["cut"] + corpus.counts["too long"]
    if cut_count and not may_cut:
        cause = f"{cut_count:,} conversation(s) of {where} have replies beyond {seq_len} tokens."
        cure = f"Set data.seq_len={corpus.longest} to keep them whole, or to less to cut them."
        notes.append(BlockingNote(cause, cure))
    return dataset


def in_one_format(datasets: dict[str, Any]) -> dict[str, Any]:
    """Return a mixture's `datasets` of texts and conversations, wrapped so that one `collate` takes all their samples.

    If any dataset is a `PackedConversations`, all samples get its format. Otherwise they get the format of
    `Conversations`.
    """
    by_class = {type(dataset): dataset for dataset in reversed(datasets.values())}  # the first of each class
    if len(by_class) <= 1:
        return datasets
    reference = by_class.get(PackedConversations) or by_class[Conversations]
    others = {name: dataset for name, dataset in datasets.items() if type(dataset) is not type(reference)}
    return datasets | {name: _Reformatted(dataset, reference) for name, dataset in others.items()}


class _Reformatted(Dataset):
    """Wraps a `dataset` of text or of unpacked conversations, so that its samples look like those of `reference`."""

    def __init__(self, dataset: Any, reference: Any) -> None:
        self._dataset, self._reference, self.collate = dataset, reference, reference.collate
        for name in ("is_random", "notes", "preparation", "fingerprint", "vocab_size", "tokens_per_sample"):
            setattr(self, name, getattr(dataset, name))
        if hasattr(dataset, "most_positions"):
            self.most_positions = dataset.most_positions

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Inputs:
        return self._reformat(self._dataset[index])

    def largest_sample(self) -> Inputs:
        return self._reformat(self._dataset.largest_sample()) if isinstance(self._dataset, ChatDataset) else self[0]

    def _reformat(self, sample: Any) -> Inputs:
        if not isinstance(sample, dict):
            sample = {"input_ids": sample[0], "labels": sample[1]}
        return self._reference.pack([sample]) if isinstance(self._reference, PackedConversations) else sample


def _describe_omissions(corpus: Corpus, seq_len: int) -> str:
    """Return the end of a sentence that counts the conversations which are cut or left out, or "" if none are."""
    reasons = {
        "cut": f"are cut at data.seq_len={seq_len} tokens, and lose their stop token",
        "too long": f"are left out, as their first reply lies beyond data.seq_len={seq_len}",
        "empty": "are left out, as their prompt or their reply is empty",
    }
    clauses = [f"{corpus.counts[kind]:,} {reason}" for kind, reason in reasons.items() if corpus.counts[kind]]
    return ": " + "; ".join(clauses) if clauses else ""
