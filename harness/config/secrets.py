"""Finding the secrets in a config, and dealing with a stored config that lacks them. Does not import torch."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from harness import credentials
from harness.config.parse import leaves, map_texts, matches
from harness.credentials import MASK, Secret
from harness.errors import Refusal

_NUMBER_OR_BOOLEAN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)
_VARIABLE = re.compile(r"(?<!\\)\$\{oc\.env:\s*(\w+)\s*(?:,[^${}]*)?\}")
_MISSING = re.compile(r"<the variable (\w+)>")


def remember_those_of(config: Any) -> None:
    """Keep the secrets of an OmegaConf config, or of plain settings, out of all that is printed and stored.

    They are the values under keys that name a secret, and those that come from the environment, whatever the variable
    is called. Only a number, a boolean and an existing path are taken to be none.
    """
    from_environment = list(_from_environment(config, "")) if OmegaConf.is_config(config) else []
    credentials.remember(from_environment)
    taken = [it.value for it in from_environment]
    plain = OmegaConf.to_container(config) if OmegaConf.is_config(config) else config
    named = ((_last_name(key), value) for key, value in leaves(plain) if value not in taken and "${" not in str(value))
    credentials.remember(Secret(name, value, MASK) for name, value in named if credentials.names_a_secret(name, value))


def without_unreadable_variables(stored: Any, may_read: bool) -> Any:
    """Stored settings, with a mark in place of each reference to a variable that is unset, or that they may not read.

    A command can then run without the variable, unless it uses that setting; see `require_present`.
    """

    def marked(found: re.Match[str]) -> str:
        return found[0] if may_read and found[1] in os.environ else f"<the variable {found[1]}>"

    return map_texts(stored, lambda text: _VARIABLE.sub(marked, text))


def require_present(values: Any, used: list[str]) -> None:
    """Refuse settings that match the `used` patterns and still have a mask or a mark for their value."""
    for key, value in (it for it in leaves(values) if isinstance(it[1], str) and matches(it[0], used)):
        if value == MASK:
            raise Refusal(f"{key} is a secret, which checkpoints do not store.", "Give it again.")
        if (found := _MISSING.search(value)) and found[1] in os.environ:
            cause = (
                f"{key} would read the environment variable {found[1]}, and the checkpoint is not known to be yours."
            )
            raise Refusal(cause, "If you trust it, add trust=true.")
        if found:
            raise Refusal(f"{key} comes from the environment variable {found[1]}, which is not set.", "Set it.")


def _from_environment(node: Any, name: str) -> Iterator[Secret]:
    """Each interpolation is resolved a second time, with the variables' references for their values."""
    raw: Any = OmegaConf.to_container(node)
    for key, text in raw.items() if isinstance(raw, dict) else enumerate(raw):
        own_name = str(key) if isinstance(raw, dict) else name
        if isinstance(text, dict | list):
            yield from _from_environment(node[key], own_name)
        elif isinstance(text, str) and "${" in text:
            with contextlib.suppress(OmegaConfBaseException):  # whoever resolves the config reports that
                yield from _in_interpolation(node, key, own_name, text)


def _in_interpolation(node: Any, key: Any, name: str, text: str) -> Iterator[Secret]:
    value, read = node[key], list[Secret]()

    def as_reference(variable: str, *default: Any) -> Any:
        content = os.environ.get(variable, "")
        is_plain = _NUMBER_OR_BOOLEAN.fullmatch(content) or os.path.exists(content)
        if not content or (is_plain and not credentials.names_a_secret(variable, content)):
            return oc.env(variable, *default)
        read.append(Secret("", content, f"${{oc.env:{variable}}}"))
        return read[-1].stored

    stored = text
    OmegaConf.register_new_resolver("oc.env", as_reference, replace=True)
    try:
        with contextlib.suppress(OmegaConfBaseException):  # another resolver has no use for a reference
            swapped = node[key]
            stored = swapped if isinstance(value, str) and isinstance(swapped, str) and "${" in swapped else text
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
    if read and not (isinstance(value, str) and os.path.exists(value) and os.path.isabs(value)):
        yield Secret(name, OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value, stored)
        yield from read


def _last_name(key: str) -> str:
    return next((part for part in reversed(key.split(".")) if not part.isdigit()), "")
