"""Keeping passwords and access keys out of what the harness prints and stores. Does not import torch."""

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from harness.errors import Refusal

# A user with a password; or, over HTTP, a token in the user's place.
_IN_AUTHORITY = re.compile(
    r"(?:(?<=://)[^/@\s:]*:(?!\d+(?:/|$))[^@\s]+|(?:(?<=http://)|(?<=https://))[^/@\s]+)(?:@[^/@\s]*)*(?=@)"
)
_IN_QUERY = re.compile(r"([?&][\w-]*(?:sig|token|key|secret|passw|credential)[\w-]*=)[^&\s'\"]+", re.IGNORECASE)
_SECRET_NAME = re.compile(r"SECRET|PASSWORD|_TOKEN$|(ACCESS|ACCOUNT|API|S3)_KEY(_ID)?$|CONNECTION_STRING")
_SECRET_KEY = re.compile(
    r"(^|[_-])(pass|passw(or)?d|passphrase|pwd|secret|credentials?|authorization|connection_string|apikey"
    r"|(api|access|account|secret|private|license|auth|openai|wandb)[_-]key(_id)?"
    r"|(api|access|auth|bearer|bot|gh|github|hf|hub|refresh|secret|session|slack)[_-]token)$",
    re.IGNORECASE,
)
_SHORTEST = 8  # a shorter value would be found in text that has nothing to do with it
MASK = "***"


class Secret(NamedTuple):
    """A value that must not be stored under a key of this name, and what is stored in its place."""

    name: str  # the last part of the dotted key; empty for the value of an environment variable by itself
    value: Any
    stored: str


_remembered: list[Secret] = []


def remember(secrets: Iterable[Secret]) -> None:
    """From now on, keep these out of all that this process prints and stores."""
    _remembered.extend(it for it in secrets if it not in _remembered)


def remembered() -> list[Secret]:
    """For a process that is to keep them out too."""
    return list(_remembered)


def names_a_secret(name: object, value: Any) -> bool:
    """Whether a key or an environment variable of this name holds one. A `token` may also be a word or a number."""
    if isinstance(value, bool) or not isinstance(value, str | int) or value in ("", MASK):
        return False
    if str(name).lower() == "token":
        return isinstance(value, str) and len(value) >= _SHORTEST
    is_count = isinstance(value, int) and str(name).lower().endswith("pass")  # as in samples_per_pass
    return bool(_SECRET_KEY.search(str(name))) and not is_count


def refuse_in(url: object, key: str) -> None:
    """Refuse a storage URL that holds any, before it is written anywhere."""
    if isinstance(url, str) and re.search(r"(?<!http)(?<!https)://", url) and _without_urls(url) != url:
        raise Refusal(
            f"{key} has credentials in its URL, from where they would reach logs and checkpoints.",
            "Give them as the storage's own tools take them, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        )


def hidden(text: str) -> str:
    """A message, with stars in place of credentials in URLs and of the values of secrets."""
    masks = {it.value: it.stored for it in _remembered if isinstance(it.value, str) and len(it.value) >= _SHORTEST}
    return _replaced(text, masks | dict.fromkeys(_secrets(), MASK))


def scrubbed(value: Any) -> Any:
    """Plain values to be stored. A secret of the environment in them becomes a reference to it."""
    references = {secret: f"${{oc.env:{name}}}" for secret, name in _secrets().items()}
    references |= {it.value: MASK for it in _remembered if it.stored == MASK and len(str(it.value)) >= _SHORTEST}

    def scrub(item: Any) -> Any:
        if isinstance(item, dict):
            return {scrub(key): scrub(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [scrub(inner) for inner in item]
        return _replaced(item, references) if isinstance(item, str) else item

    return scrub(value)


def scrubbed_config(config: Any) -> Any:
    """The same for settings. Values from the environment become references, and keys that name a secret are masked."""

    def scrub(name: str, item: Any) -> Any:
        if stored := next((it.stored for it in _remembered if (it.name, it.value) == (name, item)), None):
            return stored
        if isinstance(item, dict):
            return {key: scrub(str(key).rpartition(".")[2], inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [scrub(name, inner) for inner in item]
        is_reference = isinstance(item, str) and re.fullmatch(r"\$\{[\w.:]+\}", item)
        return MASK if names_a_secret(name, item) and not is_reference else item

    return scrubbed(scrub("?", config))


def _replaced(text: str, by_secret: dict[str, str]) -> str:
    """Not inside a longer word or a path, where a password such as `minioadmin` may be a mere name."""
    for secret in (it for it in by_secret if str(it) in text):
        text = re.sub(rf"(?<![\w/-]){re.escape(str(secret))}(?![\w/-])", by_secret[secret].replace("\\", r"\\"), text)
    for name, value, stored in (it for it in _remembered if str(it.value) in text):
        if name and stored == MASK:  # as on a command line, however short the value is
            text = re.sub(rf"({re.escape(name)}\s*[=:]\s*['\"]?){re.escape(str(value))}", rf"\g<1>{MASK}", text)
        elif not name and "://" in text and len(value) >= _SHORTEST:
            text = text.replace(value, stored)
    return _without_urls(text)


def _secrets() -> dict[str, str]:
    return {it: name for name, it in os.environ.items() if len(it) >= _SHORTEST and _SECRET_NAME.search(name)}


def _without_urls(text: str) -> str:
    return _IN_QUERY.sub(r"\1***", _IN_AUTHORITY.sub("***", text)) if "://" in text else text
