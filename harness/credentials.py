"""Keeping passwords and access keys out of what the harness prints and stores. Does not import torch."""

import os
import re
from typing import Any

from harness.errors import Refusal

# A user with a password; or, over HTTP, a token in the user's place.
_IN_AUTHORITY = re.compile(
    r"(?:(?<=://)[^/@\s:]*:(?!\d+(?:/|$))[^@\s]+|(?:(?<=http://)|(?<=https://))[^/@\s]+)(?:@[^/@\s]*)*(?=@)"
)
_IN_QUERY = re.compile(r"([?&][\w-]*(?:sig|token|key|secret|passw|credential)[\w-]*=)[^&\s'\"]+", re.IGNORECASE)
_SECRET_NAME = re.compile(r"SECRET|PASSWORD|_TOKEN$|(ACCESS|ACCOUNT|API|S3)_KEY(_ID)?$|CONNECTION_STRING")
_SHORTEST = 8  # a shorter value would be found in text that has nothing to do with it


def refuse_in(url: object, key: str) -> None:
    """Refuse a storage URL that holds any, before it is written anywhere."""
    if isinstance(url, str) and re.search(r"(?<!http)(?<!https)://", url) and _without_urls(url) != url:
        raise Refusal(
            f"{key} has credentials in its URL, from where they would reach logs and checkpoints.",
            "Give them as the storage's own tools take them, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        )


def hidden(text: str) -> str:
    """A message, with stars in place of credentials in URLs and of the values of the environment's secrets."""
    return _replaced(text, dict.fromkeys(_secrets(), "***"))


def scrubbed(value: Any) -> Any:
    """Plain values to be stored. A secret of the environment in them becomes a reference to it."""
    references = {secret: f"${{oc.env:{name}}}" for secret, name in _secrets().items()}

    def scrub(item: Any) -> Any:
        if isinstance(item, dict):
            return {scrub(key): scrub(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [scrub(inner) for inner in item]
        return _replaced(item, references) if isinstance(item, str) else item

    return scrub(value)


def _replaced(text: str, by_secret: dict[str, str]) -> str:
    """Not inside a longer word or a path, where a password such as `minioadmin` may be a mere name."""
    for secret in (it for it in by_secret if it in text):
        text = re.sub(rf"(?<![\w/-]){re.escape(secret)}(?![\w/-])", by_secret[secret], text)
    return _without_urls(text)


def _secrets() -> dict[str, str]:
    return {it: name for name, it in os.environ.items() if len(it) >= _SHORTEST and _SECRET_NAME.search(name)}


def _without_urls(text: str) -> str:
    return _IN_QUERY.sub(r"\1***", _IN_AUTHORITY.sub("***", text)) if "://" in text else text
