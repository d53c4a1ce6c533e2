"""The input of `harness predict` for a causal language model: texts to continue, and conversations to reply to."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from harness.data import tokenizers
from harness.data.chat import records as chat_records
from harness.data.chat.masking import Masker
from harness.data.formats import locations, records, tables, text_files
from harness.errors import Refusal
from harness.liveness import heartbeat


class PromptFile(Dataset):
    """Prompts, tokenized in the same way as the run's training data.

    A text file has one prompt on each line. A table or a file of records has a `prompt`, an `instruction` or a `text`
    in each row, or any layout of `data=chat`. If a conversation ends with a reply, that reply is dropped and generated
    anew.

    Args:
        path: The files.
        is_chat: Whether the run was trained on conversations.
        tokenizer: "bytes", or the hub name or folder of a Hugging Face tokenizer.
        bos: For plain text, whether a prompt starts with the BOS token.
        chat_template: For conversations, `data.chat_template`.
        text_field: For plain text, one more name that the prompts' column may have.
        encoding: The encoding of files that have no byte-order mark. None is UTF-8.

    Raises:
        Refusal: A record has no prompt, or the prompt is empty.
    """

    is_random = False

    def __init__(
        self,
        path: str,
        is_chat: bool,
        tokenizer: str = "bytes",
        bos: bool | None = None,
        chat_template: str | None = None,
        text_field: str = "text",
        encoding: str | None = None,
    ) -> None:
        hub_tokenizer = None if tokenizer == "bytes" else tokenizers.HubTokenizer(str(tokenizer), bos)
        self._tokenizer = hub_tokenizer or tokenizers.Bytes()
        masker = Masker(hub_tokenizer.inner, chat_template, split_turns=False) if hub_tokenizer and is_chat else None
        files, self.notes = locations.find_files(path, "input", (".txt", ".text", *tables.SUFFIXES))
        self._prompts: list[tuple[str, Tensor]] = []
        for file in files:
            for place, record in _records(file, text_field, encoding):
                heartbeat()
                with chat_records.refusals_at(place):
                    text, tokens = _of_chat(record, masker) if masker else self._of_text(record, text_field)
                if not (text.strip() and tokens):
                    raise Refusal(f"{place}: the prompt is empty.", "Give it a text, or remove it.")
                self._prompts.append((text, torch.tensor(tokens)))
        ends_documents = not is_chat and self._tokenizer.end is not None
        self.preparation = {"stop_tokens": [self._tokenizer.end]} if ends_documents else {}

    def __len__(self) -> int:
        return len(self._prompts)

    def __getitem__(self, index: int) -> Tensor:
        return self._prompts[index][1]

    def collate(self, samples: list[Tensor]) -> dict[str, Tensor]:
        """Stack the prompts in `samples`, padded on the right, and add their attention mask."""
        masks = list(map(torch.ones_like, samples))
        return {"input_ids": pad_sequence(samples, True), "attention_mask": pad_sequence(masks, True)}

    def sample_name(self, index: int) -> str:
        """Return the prompt at `index`, or a conversation's last message, for the predictions file."""
        return self._prompts[index][0]

    def text_of(self, tokens: list[int]) -> str:
        """Return the text of the generated `tokens`."""
        inner = getattr(self._tokenizer, "inner", None)
        return inner.decode(tokens, skip_special_tokens=True) if inner else self._tokenizer.decode(tokens)

    def _of_text(self, record: dict[str, Any], text_field: str) -> tuple[str, list[int]]:
        keys = (records.find_key(name, record) for name in _prompt_fields(text_field))
        text = record.get(next(filter(None, keys), ""))
        if not isinstance(text, str):
            raise Refusal("no text to continue.", "Put it under `prompt`.")
        start = [] if self._tokenizer.start is None else [self._tokenizer.start]
        return text, start + self._tokenizer.encode([text])[0].tolist()


def _of_chat(record: dict[str, Any], masker: Masker) -> tuple[str, list[int]]:
    conversation = chat_records.awaiting_reply(record)
    return conversation.messages[-2]["content"], masker.prompt(conversation)


def _prompt_fields(text_field: str) -> list[str]:
    """Return the fields that may hold a prompt, in the order in which they are tried.

    `text` comes last, because a record that has an instruction often repeats it in `text`, followed by the reply.
    """
    own = [] if text_field == "text" else [text_field]
    return ["prompt", *own, "instruction", "text"]


def _records(path: Path, text_field: str, encoding: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield `(place, record)` for each prompt in the file at `path`.

    The place, such as "a.txt, line 3", is for error messages.
    """
    if records.holds_records(path) or text_files.suffix(path) in (".csv", ".tsv"):
        yield from chat_records.raw_records(path, encoding, [[name] for name in _prompt_fields(text_field)])
        return
    with text_files.open_text(path, encoding) as file:
        for number, line in enumerate(text_files.lines(file, path), start=1):
            if line.strip():
                yield f"{path}, line {number}", {"prompt": line.removesuffix("\n")}
