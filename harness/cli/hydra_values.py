"""Helpers that read a config without resolving it, and protect plain strings from Hydra's and OmegaConf's grammars."""

import re
from typing import Any

from omegaconf import OmegaConf

from harness.config.parse import flatten


def unresolved(config: Any) -> Any:
    """Return an OmegaConf `config` as plain dicts and lists, with its interpolations left as text."""
    return OmegaConf.to_container(config)


def section(tree: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the section `key` of an unvalidated `tree`, or an empty one if the key is missing or holds no section."""
    return tree[key] if isinstance(tree.get(key), dict) else {}


def all_text(tree: dict[str, Any]) -> str:
    """Return all values of an unresolved `tree` as one string, in which to search for references to a key."""
    return " ".join(map(str, flatten(tree).values()))


def escaped(value: Any) -> Any:
    """Return `value` with each `${` escaped, so that OmegaConf sees no interpolation. Only strings are changed."""
    return value.replace("${", r"\${") if isinstance(value, str) else value


def quoted(text: str) -> str:
    """Return `text` as one literal value in Hydra's override grammar."""
    # Backslashes need doubling only in front of a quote, including the closing one.
    text = re.sub(r"(\\+)(?='|$)", r"\1\1", escaped(text))
    return "'" + text.replace("'", r"\'") + "'"
