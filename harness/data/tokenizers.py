"""Loads and checks Hugging Face tokenizers.

`HubTokenizer` and `Bytes` share the interface that `data=text` uses. `start` and `end` are the tokens that go before
and after each document, or None. `fingerprint` changes whenever any text would get different tokens. `token_bytes` is
each token's length in UTF-8 bytes.
"""

import hashlib
import importlib
import os
import re
import unicodedata
from functools import cached_property
from typing import Any

import numpy as np

from harness.errors import Refusal, first_line
from harness.pretrained import hub

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")  # SentencePiece spells a byte of an unknown character in this way.


class Bytes:
    """The tokenizer whose tokens are a text's UTF-8 bytes. A zero byte ends a document."""

    vocab_size = 256
    start, end = None, 0
    fingerprint = "bytes"
    token_bytes = np.ones(256, np.int64)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Return the tokens of each of `texts`."""
        return [np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts]

    def decode(self, tokens: list[int]) -> str:
        """Return the text of `tokens`, with a replacement character for what is not valid UTF-8."""
        return bytes(token % 256 for token in tokens).decode(errors="replace")


class HubTokenizer:
    """Wraps the Hugging Face tokenizer with the hub name or folder `name`, and keeps it as `inner`.

    `bos` says whether documents start with the BOS token. None adds that token if the tokenizer normally does. Raises
    `Refusal` if the tokenizer cannot be loaded, or if `bos` is true and the tokenizer has no BOS token.
    """

    def __init__(self, name: str, bos: bool | None = None) -> None:
        self.inner = inner = load_pretrained(name)
        if bos and inner.bos_token_id is None:
            raise Refusal(f"data.bos is true, but {name} has no BOS token.", "Leave data.bos null.")
        if bos is None:
            with_special, without = (inner("a", add_special_tokens=add)["input_ids"][:1] for add in (True, False))
            bos = with_special == [inner.bos_token_id] and with_special != without
        self.start = inner.bos_token_id if bos else None
        self.end = inner.sep_token_id if inner.eos_token_id is None else inner.eos_token_id
        self.vocab_size = len(inner)
        backend = getattr(inner, "backend_tokenizer", None)
        rules = backend.to_str() if backend else repr(sorted(inner.get_vocab().items()))
        self.fingerprint = hashlib.sha256(f"{self.start}{self.end}{rules}".encode()).hexdigest()

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Return the tokens of each of `texts`, with no special tokens added."""
        texts = list(map(without_surrogates, texts))
        encoded = self.inner(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.asarray(tokens, np.uint32) for tokens in encoded["input_ids"]]

    def decode(self, tokens: list[int]) -> str:
        """Return the text of `tokens`."""
        return self.inner.decode(tokens)

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """The number of bytes that each token adds to a text.

        The start token counts as no bytes, and any other special token as one byte. The end of a document is thus one
        byte, as it is for `Bytes`.
        """
        inner, added = self.inner, self.inner.added_tokens_decoder
        pieces = [piece or "" for piece in inner.convert_ids_to_tokens(list(range(self.vocab_size)))]
        if "ByteLevel" in repr(getattr(getattr(inner, "backend_tokenizer", None), "decoder", None)):
            lengths = list(map(len, pieces))  # Such a vocabulary spells each byte as one character.
        else:  # Decode each token with an "a" in front, since a decoder drops a space at the start of a text.
            lengths = [
                1 if _BYTE_TOKEN.fullmatch(piece) else len(inner.convert_tokens_to_string(["a", piece]).encode()) - 1
                for piece in pieces
            ]
        for token, info in added.items():
            lengths[token] = 1 if info.special else len(info.content.encode())
        if self.start not in (None, self.end):
            lengths[self.start] = 0
        return np.array(lengths, np.int64)


Tokenizer = Bytes | HubTokenizer


class Coverage:
    """Finds the parts of texts that the Hugging Face `tokenizer` loses, and that a model could thus never learn."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._checked_characters = set[str]()
        # GPT-2's unknown token is also its end token, so its presence does not mean that text was lost.
        has_other_use = tokenizer.unk_token_id in (tokenizer.eos_token_id, tokenizer.bos_token_id)
        self._unknown_token = None if has_other_use else tokenizer.unk_token_id

    def what_is_lost(self, text: str, tokens: list[int]) -> str | None:
        """Return a phrase that names a lost part of `text`, whose tokens are `tokens`, or None if nothing is lost.

        A part is lost if it has become the unknown token, or if it is a visible character that gives no token.
        """
        if self._unknown_token in tokens and self.tokenizer.unk_token not in text:
            return f"a word or a character (it becomes {self.tokenizer.unk_token})"
        for character in sorted(set(text) - self._checked_characters):
            is_visible = unicodedata.category(character)[0] in "LNPS" and character != "\ufffd"
            if is_visible and not self.tokenizer(character, add_special_tokens=False)["input_ids"]:
                return f"the character {character!r}"
            self._checked_characters.add(character)
        return None


def require_pretrained(name: str | None, kind: str) -> None:
    """Raise `Refusal` unless `name` names a Hugging Face tokenizer, which the `kind` of data needs."""
    if name in (None, "bytes"):
        raise Refusal(f"data={kind} needs a Hugging Face tokenizer.", "Set data.tokenizer to a hub name or a folder.")


def load_pretrained(name: str) -> Any:
    """Load transformers' tokenizer from the hub name or folder `name`. Raises `Refusal` if there is none."""
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise Refusal(f"data.tokenizer={name} needs transformers.", "Install the hf extra.") from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(hub.folder_of(name))
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot load data.tokenizer={name}: {first_line(error)}") from None
    # From a folder with only a config.json, transformers builds an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise Refusal(f"{name} holds no tokenizer.", "Set data.tokenizer to a hub name or a folder that has one.")
    return tokenizer


def load_padding_tokenizer(name: str | None, kind: str) -> Any:
    """Load the Hugging Face tokenizer `name`, set up to pad.

    A tokenizer without a padding token pads with its end token.

    Raises `Refusal` if `name` is missing or "bytes". `kind` is the value of `data=`, for that message.
    """
    require_pretrained(name, kind)
    tokenizer = load_pretrained(str(name))
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    # Pad on the right, since padding on the left would shift a text's positions. The exception is a tokenizer that puts
    # the CLS token last, as XLNet's does. Such a model classifies from the row's last position, so the tokenizer keeps
    # its own padding side.
    if tokenizer.cls_token_id is None or tokenizer("a")["input_ids"][-1] != tokenizer.cls_token_id:
        tokenizer.padding_side = "right"
    return tokenizer


def load_tokenizer_with_offsets(name: str | None, kind: str) -> Any:
    """Load a tokenizer that can pad, and that gives each token's character offsets. Refuses any other tokenizer.

    `name` and `kind` are as for `load_padding_tokenizer`.
    """
    tokenizer = load_padding_tokenizer(name, kind)
    if not tokenizer.is_fast:
        raise Refusal(f"data={kind} needs the tokens' offsets, which {name} does not give.", "Use a fast tokenizer.")
    return tokenizer


def without_surrogates(text: str) -> str:
    """Return `text` with "?" in place of each lone surrogate, which JSON can spell but no tokenizer accepts."""
    return text.encode(errors="replace").decode()


def with_room_for_added_tokens(model: dict[str, Any], dataset: Any) -> dict[str, Any]:
    """Return the config `model`, with a `vocab_size` that covers the tokens added to the tokenizer of `dataset`.

    This applies only to a transformers model whose config sets no `vocab_size`, and only if all tokens that the model
    lacks are added tokens. If the model lacks ordinary tokens too, the tokenizer belongs to another model, and the
    config is returned unchanged.
    """
    name = (getattr(dataset, "preparation", None) or {}).get("tokenizer")
    if not name or not str(model.get("_target_")).startswith("harness.models.hf.") or "vocab_size" in model:
        return model
    hf = importlib.import_module("harness.models.hf")
    model_size = hf.vocab_size_of(model["name"], model.get("revision") and str(model["revision"]))
    data_size = getattr(dataset, "vocab_size", 0)
    if model_size is None or data_size <= model_size:
        return model
    are_added = set(range(model_size, data_size)) <= load_pretrained(name).added_tokens_decoder.keys()
    return model | {"vocab_size": data_size} if are_added else model


def preparation(name: str) -> dict[str, Any]:
    """Return the entry for the tokenizer `name` in a dataset's `preparation`.

    Checkpoints record a dataset's `preparation`, and an export uses this entry to find the tokenizer again.
    """
    return {"tokenizer": os.path.abspath(name) if os.path.exists(name) else name}
