"""The datasets of `data=chat`. Their targets are shifted already, as `task=causal_lm` wants them."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from harness.data import tokenizers
from harness.data.chat.corpus import Corpus
from harness.data.chat.masking import Masker
from harness.data.text import IGNORE, find_files, named_splits
from harness.errors import Refusal

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_SHOWN = 300  # characters of each stretch of the example


class _Chats(Dataset):
    is_random = False

    def __init__(self, corpus: Corpus, rows: list[list[int]], tokenizer: Any) -> None:
        self._corpus, self._rows, self._tokenizer = corpus, rows, tokenizer
        self._pad: int = next((it for it in (tokenizer.pad_token_id, tokenizer.eos_token_id) if it is not None), 0)
        self.vocab_size, self.most_positions = len(tokenizer), int(corpus.lengths.max()) - 1
        self.notes: list[str] = []
        self.preparation: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def shown(self, number: int) -> str:
        """A sequence on one line, with its trained parts in ⟦ ⟧."""
        parts = []
        for is_trained, group in itertools.groupby(zip(*self._corpus.sequence(number), strict=True), lambda it: it[1]):
            text = self._tokenizer.decode([int(token) for token, _ in group]).replace("\n", "\\n")
            text = text if len(text) <= _SHOWN else f"{text[: _SHOWN // 2]} … {text[-_SHOWN // 2 :]}"
            parts.append(f"⟦{text}⟧" if is_trained else text)
        return "".join(parts[:6]) + (" …" if len(parts) > 6 else "")

    def _shifted(self, number: int) -> dict[str, Tensor]:
        ids, is_trained = self._corpus.sequence(number)
        return {
            "input_ids": torch.from_numpy(ids[:-1]),
            "labels": torch.from_numpy(np.where(is_trained, ids, IGNORE)[1:]),
        }

    def _padded(self, samples: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        inputs = [it["input_ids"] for it in samples]
        return {
            "input_ids": pad_sequence(inputs, batch_first=True, padding_value=self._pad),
            "attention_mask": pad_sequence(list(map(torch.ones_like, inputs)), batch_first=True),
            "labels": pad_sequence([it["labels"] for it in samples], batch_first=True, padding_value=IGNORE),
        }


class Conversations(_Chats):
    """One conversation a row."""

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self._shifted(self._rows[index][0])

    def collate(self, samples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Pads on the right, to the longest of the batch."""
        return self._padded(samples)


class PackedConversations(_Chats):
    """Several conversations a row, each with positions from 0. There is no attention mask, which would join them."""

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return self.pack([self._shifted(number) for number in self._rows[index]])

    def pack(self, samples: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
        """One row from these conversations."""
        row = {key: torch.cat([it[key] for it in samples]) for key in ("input_ids", "labels")}
        return row | {"position_ids": torch.cat([torch.arange(len(it["labels"])) for it in samples])}

    def shortest(self) -> dict[str, Tensor]:
        """The shortest conversation, by itself."""
        return self._shifted(min(itertools.chain(*self._rows), key=self._corpus.lengths.__getitem__))

    def collate(self, samples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """The padding at a row's end counts as one more conversation."""
        batch = self._padded(samples)
        width = batch.pop("attention_mask").shape[1]
        positions = [torch.cat([it["position_ids"], torch.arange(width - len(it["labels"]))]) for it in samples]
        return batch | {"position_ids": torch.stack(positions)}


class Preferences(_Chats):
    """Pairs. A batch's tensors are pairs x 2 x tokens, with the chosen conversation first."""

    def __getitem__(self, index: int) -> list[dict[str, Tensor]]:
        return [self._shifted(2 * self._rows[index][0] + side) for side in (0, 1)]

    def collate(self, samples: list[list[dict[str, Tensor]]]) -> dict[str, Tensor]:
        """Pads on the right, to the longest of the batch."""
        return {key: it.unflatten(0, (-1, 2)) for key, it in self._padded(list(itertools.chain(*samples))).items()}


def chat(
    path: str,
    split: str,
    tokenizer: str | None,
    seq_len: int = 1024,
    val_path: str | None = None,
    val_fraction: float = 0.05,
    pack: bool = False,
    chat_template: str | None = None,
    split_turns: bool = False,
    encoding: str | None = None,
) -> _Chats:
    """Read one split, tokenizing it unless that is cached. docs/fine-tuning.md describes the arguments."""
    if split not in ("train", "val"):
        raise Refusal(f"conversations have no split {split}.", "Name the test set's own file as data.test.path=PATH.")
    if not isinstance(seq_len, int) or seq_len < 2:
        raise Refusal(f"data.seq_len must be a whole number, at least 2, but it is {seq_len!r}.")
    if tokenizer in (None, "bytes"):
        raise Refusal("data=chat needs a Hugging Face tokenizer.", "Set data.tokenizer to a hub name or a folder.")
    coder = tokenizers.Pretrained(str(tokenizer))
    masker = Masker(coder.inner, chat_template, split_turns)
    files, notes = find_files(str(path), "data.path", _SUFFIXES)
    train_files, val_files = named_splits(files, Path(str(path)))
    val_files = find_files(str(val_path), "data.val_path", _SUFFIXES)[0] if val_path else val_files
    train_files = [file for file in train_files if file.resolve() not in {it.resolve() for it in val_files}]
    if not (own := val_files if split == "val" and val_files else train_files):
        raise Refusal("data.path and data.val_path name the same files.", "Leave val_path null to hold out a part.")
    corpus = Corpus(own, masker, seq_len, encoding, (coder.fingerprint, coder.inner.special_tokens_map, split_turns))
    where = str(own[0]) if len(own) == 1 else str(val_path if own is val_files and val_path else path)
    if not len(corpus.draws):
        cure = "Raise data.seq_len." if corpus.counts["too long"] else "Each needs a prompt and an assistant's reply."
        raise Refusal(f"{where} has no conversation to train on{_losses(corpus, seq_len) or '; it is empty'}.", cure)
    numbers = range(len(corpus.draws)) if val_files else _part(corpus.draws, split, val_fraction)
    if pack and corpus.width == 2:
        raise Refusal("preference pairs cannot be packed.", "Set data.pack=false.")
    dataset: _Chats
    if pack and split == "train":
        rows = packed({number: int(corpus.lengths[number]) - 1 for number in numbers}, seq_len)
        dataset = PackedConversations(corpus, rows, coder.inner)
        notes.append(f"{len(numbers):,} conversations are packed into {len(rows):,} rows, which the batch size counts")
    else:
        dataset = (Conversations if corpus.width == 1 else Preferences)(corpus, [[it] for it in numbers], coder.inner)
    if split == "train":
        notes += ["there is no chat template, so each completion follows its prompt as it is"] * (not masker.template)
        notes.append(f"an example, trained on what is in ⟦ ⟧: {dataset.shown(numbers[0] * corpus.width)}")
    dataset.notes = notes if split == "train" else []
    if (split == "train" or val_files) and (losses := _losses(corpus, seq_len)):
        dataset.notes.insert(0, f"{where} has {corpus.counts['all']:,} conversations{losses}")
    dataset.preparation = tokenizers.preparation(str(tokenizer))
    dataset.preparation |= {"chat_template": masker.own_template, "stop_tokens": corpus.stop_tokens}
    return dataset


def packed(lengths: dict[int, int], room: int) -> list[list[int]]:
    """Rows of numbers whose lengths fit the room. Each, the longest first, goes where it leaves the least free."""
    rows: list[list[int]] = []
    by_free: dict[int, list[list[int]]] = defaultdict(list)
    frees: list[int] = []  # the keys that have rows, in order
    for number in sorted(lengths, key=lambda it: -lengths[it]):
        at = bisect.bisect_left(frees, lengths[number])
        if at < len(frees):
            free, row = frees[at], by_free[frees[at]].pop()
            if not by_free[free]:
                del frees[at]
        else:
            free, row = room, []
            rows.append(row)
        row.append(number)
        if not by_free[free := free - lengths[number]]:
            bisect.insort(frees, free)
        by_free[free].append(row)
    return rows


def _part(draws: np.ndarray, split: str, val_fraction: float) -> list[int]:
    """A conversation's text decides whether it is held out, so others stay put when the data grows."""
    if not 0 < val_fraction <= 1:
        raise Refusal(f"with no data.val_path, data.val_fraction must be in (0, 1], but it is {val_fraction}.")
    is_held = (draws < val_fraction) | (draws == draws.min())
    if split == "train" and is_held.all():
        raise Refusal("all conversations are held out for validation.", "Add more, or set data.val_path.")
    return np.flatnonzero(is_held == (split == "val")).tolist()


def _losses(corpus: Corpus, seq_len: int) -> str:
    kinds = {
        "cut": f"are cut at data.seq_len={seq_len} tokens, and lose their stop token",
        "too long": f"are left out, as their first reply lies beyond data.seq_len={seq_len}",
        "empty": "are left out, as their prompt or their reply is empty",
    }
    found: Iterable[str] = [f"{corpus.counts[kind]:,} {text}" for kind, text in kinds.items() if corpus.counts[kind]]
    return ": " + "; ".join(found) if found else ""
