"""Bytes, or a Hugging Face tokenizer, behind one interface."""

import hashlib
from typing import Any

import numpy as np

from harness.errors import Refusal, first_line


class Bytes:
    """UTF-8 bytes. A zero byte ends a document."""

    vocab_size, end, fingerprint = 256, 0, "bytes"

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Each text's tokens."""
        return [np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts]

    def decode(self, tokens: list[int]) -> str:
        """The text, with a replacement character for what is not UTF-8."""
        return bytes(token % 256 for token in tokens).decode(errors="replace")


class Pretrained:
    """A Hugging Face tokenizer. `fingerprint` changes whenever its tokens would."""

    def __init__(self, name: str) -> None:
        self.inner = load_pretrained(name)
        self.vocab_size: int = len(self.inner)
        ends = (self.inner.eos_token_id, self.inner.sep_token_id)
        self.end: int | None = next((token for token in ends if token is not None), None)
        backend = getattr(self.inner, "backend_tokenizer", None)
        rules = backend.to_str() if backend else repr(sorted(self.inner.get_vocab().items()))
        self.fingerprint = hashlib.sha256(f"{self.end}{rules}".encode()).hexdigest()

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Each text's tokens, with no special ones added."""
        texts = [text.encode(errors="replace").decode() for text in texts]  # JSON can spell lone surrogates
        encoded = self.inner(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [np.asarray(tokens, np.uint32) for tokens in encoded["input_ids"]]

    def decode(self, tokens: list[int]) -> str:
        """The text of the tokens."""
        return self.inner.decode(tokens)


def load(name: str) -> Bytes | Pretrained:
    """The tokenizer that `data.tokenizer` names."""
    return Bytes() if name == "bytes" else Pretrained(name)


def load_pretrained(name: str) -> Any:
    """transformers' tokenizer, from a hub name or a folder."""
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise Refusal(f"data.tokenizer={name} needs transformers.", "Install the hf extra.") from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise Refusal(f"cannot load data.tokenizer={name}: {first_line(error)}") from None
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # transformers makes an empty one from config.json alone
        raise Refusal(f"{name} holds no tokenizer.", "Set data.tokenizer to a hub name or a folder that has one.")
    return tokenizer
