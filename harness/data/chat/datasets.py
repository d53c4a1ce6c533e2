"""The datasets of `data=chat`. Their targets are shifted already, as `task=causal_lm` wants them."""

import itertools
from collections.abc import Iterable, Sequence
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
from harness.data.holdout import Holdout
from harness.data.text import IGNORE
from harness.errors import Refusal

_SHOWN = 300  # characters of each stretch of the example


class _Chats(Dataset):
    is_random = False

    def __init__(self, corpus: Corpus, rows: Rows, tokenizer: Any) -> None:
        self._corpus, self._rows, self._tokenizer = corpus, rows, tokenizer
        self._pad: int = next((it for it in (tokenizer.pad_token_id, tokenizer.eos_token_id) if it is not None), 0)
        self.vocab_size, self.most_positions = len(tokenizer), rows.longest
        self.tokens_per_sample, self.fingerprint = rows.tokens / len(rows), f"{corpus.fingerprint} {rows.tokens}"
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
        return self._shifted(int(self._rows.numbers[self._corpus.lengths[self._rows.numbers].argmin()]))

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
    path: Location,
    split: str,
    tokenizer: str | None,
    seq_len: int = 1024,
    val_path: Location | None = None,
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
    files = locations.split_files(path, val_path, tables.SUFFIXES)
    own, notes = files.of(split), list(files.notes)
    corpus = Corpus(own, masker, seq_len, encoding, (coder.fingerprint, coder.inner.special_tokens_map, split_turns))
    where = locations.named(own)
    if not corpus.samples:
        cure = "Raise data.seq_len." if corpus.counts["too long"] else "Each needs a prompt and an assistant's reply."
        raise Refusal(f"{where} has no conversation to train on{_losses(corpus, seq_len) or '; it is empty'}.", cure)
    if pack and corpus.width == 2:
        raise Refusal("preference pairs cannot be packed.", "Set data.pack=false.")
    packs = pack and split == "train"
    rows = corpus.rows(None if files.val else Holdout(val_fraction), split, seq_len if packs else None)
    if not len(rows):
        raise Refusal(f"no conversation is left for the {split} split.", "Add more, or set data.val_path.")
    dataset = (PackedConversations if packs else Conversations if corpus.width == 1 else Preferences)(
        corpus, rows, coder.inner
    )
    if packs:
        notes.append(
            f"{len(rows.numbers):,} conversations are packed into {len(rows):,} rows, which the batch size counts"
        )
    if split == "train":
        notes += ["there is no chat template, so each completion follows its prompt as it is"] * (not masker.template)
        notes.append(f"an example, trained on what is in ⟦ ⟧: {dataset.shown(int(rows.numbers.min()) * corpus.width)}")
    dataset.notes = (notes if split == "train" else []) + corpus.notes
    if (split == "train" or files.val) and (losses := _losses(corpus, seq_len)):
        dataset.notes.insert(0, f"{where} has {corpus.counts['all']:,} conversations{losses}")
    dataset.preparation = tokenizers.preparation(str(tokenizer))
    dataset.preparation |= {"chat_template": masker.own_template, "stop_tokens": corpus.stop_tokens}
    return dataset


def in_one_form(datasets: dict[str, Any]) -> dict[str, Any]:
    """Texts and conversations, all with samples that one `collate` takes: packed rows, if any of them has those."""
    chats = [it for it in datasets.values() if isinstance(it, _Chats)]
    if len({type(it) for it in datasets.values()}) == 1:
        return datasets
    like = next((it for it in chats if isinstance(it, PackedConversations)), chats[0])
    return {name: it if type(it) is type(like) else _InFormOf(it, like) for name, it in datasets.items()}


class _InFormOf(Dataset):
    def __init__(self, dataset: Any, like: Any) -> None:
        self._dataset, self._like, self.collate = dataset, like, like.collate
        for name in ("is_random", "notes", "preparation", "fingerprint", "vocab_size", "tokens_per_sample"):
            setattr(self, name, getattr(dataset, name))

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        sample = self._dataset[index]
        sample = sample if isinstance(sample, dict) else {"input_ids": sample[0], "labels": sample[1]}
        return self._like.pack([sample]) if isinstance(self._like, PackedConversations) else sample


def _losses(corpus: Corpus, seq_len: int) -> str:
    kinds = {
        "cut": f"are cut at data.seq_len={seq_len} tokens, and lose their stop token",
        "too long": f"are left out, as their first reply lies beyond data.seq_len={seq_len}",
        "empty": "are left out, as their prompt or their reply is empty",
    }
    found: Iterable[str] = [f"{corpus.counts[kind]:,} {text}" for kind, text in kinds.items() if corpus.counts[kind]]
    return ": " + "; ".join(found) if found else ""
