"""Bytes, or a Hugging Face tokenizer, behind one interface."""

import hashlib
import os
from typing import Any

import numpy as np

from harness.checkpoint import hub
from harness.errors import Refusal, first_line


class Bytes:
    """UTF-8 bytes. A zero byte ends a document."""

    vocab_size, start, end, fingerprint = 256, None, 0, "bytes"

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Each text's tokens."""
        return [np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts]

    def decode(self, tokens: list[int]) -> str:
        """The text, with a replacement character for what is not UTF-8."""
        return bytes(token % 256 for token in tokens).decode(errors="replace")


class Pretrained:
    """A Hugging Face tokenizer. `fingerprint` changes whenever its tokens would.

    `start` is its BOS token if `bos` asks for that, which by default it does if the tokenizer begins texts with one.
    """

    def __init__(self, name: str, bos: bool | None = None) -> None:
        self.inner = load_pretrained(name)
        if bos and self.inner.bos_token_id is None:
            raise Refusal(f"data.bos is true, but {name} has no BOS token.", "Leave data.bos null.")
        marked, bare = (self.inner("a", add_special_tokens=it)["input_ids"][:1] for it in (True, False))
        is_usual = marked == [self.inner.bos_token_id] != bare
        self.start: int | None = self.inner.bos_token_id if (is_usual if bos is None else bos) else None
        self.vocab_size: int = len(self.inner)
        ends = (self.inner.eos_token_id, self.inner.sep_token_id)
        self.end: int | None = next((token for token in ends if token is not None), None)
        backend = getattr(self.inner, "backend_tokenizer", None)
        rules = backend.to_str() if backend else repr(sorted(self.inner.get_vocab().items()))
        self.fingerprint = hashlib.sha256(f"{self.start}{self.end}{rules}".encode()).hexdigest()

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Each text's tokens, with no special ones added."""
        texts = [text.encode(errors="replace").decode() for text in texts]  # JSON can spell lone surrogates
        encoded = self.inner(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.asarray(tokens, np.uint32) for tokens in encoded["input_ids"]]

    def decode(self, tokens: list[int]) -> str:
        """The text of the tokens."""
        return self.inner.decode(tokens)


def load(name: str, bos: bool | None = None) -> Bytes | Pretrained:
    """The tokenizer that `data.tokenizer` names."""
    if name == "bytes" and bos:
        raise Refusal("data.bos is true, but bytes have no BOS token.", "Leave data.bos null.")
    return Bytes() if name == "bytes" else Pretrained(name, bos)


def preparation(name: str) -> dict[str, Any]:
    """What an export needs to find this tokenizer again."""
    return {"tokenizer": os.path.abspath(name) if os.path.exists(name) else name}


def load_pretrained(name: str) -> Any:
    """transformers' tokenizer, from a hub name or a folder."""
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise Refusal(f"data.tokenizer={name} needs transformers.", "Install the hf extra.") from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(hub.folder_of(name))
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot load data.tokenizer={name}: {first_line(error)}") from None
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers makes an empty one from config.json alone
        raise Refusal(f"{name} holds no tokenizer.", "Set data.tokenizer to a hub name or a folder that has one.")
    return tokenizer
