"""Finds the secrets in a config, and handles stored configs from which secrets have been removed.

`harness.credentials` keeps the secrets that are found here out of logs and checkpoints. In a stored config, a secret
from the environment is replaced by a reference to its variable, and any other secret by a mask.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from harness import credentials
from harness.config.parse import leaves, map_strings, matches
from harness.credentials import MASK, Secret
from harness.errors import Refusal

_NUMBER_OR_BOOLEAN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?|true|false", re.IGNORECASE)
_ENV_REFERENCE = re.compile(r"(?<!\\)\$\{oc\.env:\s*(\w+)\s*(?:,[^${}]*)?\}")
_PLACEHOLDER = re.compile(r"<the variable (\w+)>")


def remember_secrets(config: Any) -> None:
    """Keep the secrets in `config` out of everything that is printed and stored.

    `config` is an OmegaConf config, or plain dicts and lists. A value is a secret if its key has a name such as
    `api_key`, or if it comes from an environment variable. A variable that holds a number, a boolean or an existing
    path does not count, unless the variable's own name suggests a secret.
    """
    from_environment = []
    if OmegaConf.is_config(config):
        from_environment = list(_secrets_from_environment(config, ""))
        config = OmegaConf.to_container(config)
    credentials.remember(from_environment)
    known_values = [secret.value for secret in from_environment]
    for key, value in leaves(config):
        name = re.sub(r"\.\d+", "", key)  # The items of a list are judged by the list's name.
        if value not in known_values and "${" not in str(value) and credentials.names_a_secret(name, value):
            credentials.remember([Secret(name.rpartition(".")[2], value, MASK)])


def without_unreadable_variables(stored: Any, may_read: bool) -> Any:
    """Return the settings `stored`, with a placeholder for each reference to a variable that cannot be read.

    A variable cannot be read if it is unset, or if `may_read` is false because the settings are not trusted. The
    placeholder lets a command run without the variable, as long as the command does not use that setting.
    `require_present` refuses a placeholder in a setting that is used.
    """

    def replacement(reference: re.Match[str]) -> str:
        variable = reference[1]
        return reference[0] if may_read and variable in os.environ else f"<the variable {variable}>"

    return map_strings(stored, lambda text: _ENV_REFERENCE.sub(replacement, text))


def require_present(values: Any, used: list[str]) -> None:
    """Raise a `Refusal` if a setting in `values` matches a pattern in `used` but holds a mask or a placeholder."""
    for key, value in leaves(values):
        if not (isinstance(value, str) and matches(key, used)):
            continue
        if value == MASK:
            raise Refusal(f"{key} is a secret, which checkpoints do not store.", "Give it again.")
        if placeholder := _PLACEHOLDER.search(value):
            variable = placeholder[1]
            if variable not in os.environ:
                raise Refusal(f"{key} comes from the environment variable {variable}, which is not set.", "Set it.")
            raise Refusal(
                f"{key} would read the environment variable {variable}, and the checkpoint is not known to be yours.",
                "If you trust it, add trust=true.",
            )


def _secrets_from_environment(node: Any, name: str) -> Iterator[Secret]:
    """Yield the secrets in all interpolations under the OmegaConf container `node`.

    `name` is the last part of the node's key. If the node is a list, the secrets in its items are given that name.
    """
    raw: Any = OmegaConf.to_container(node)
    for key, value in raw.items() if isinstance(raw, dict) else enumerate(raw):
        child_name = str(key) if isinstance(raw, dict) else name
        if isinstance(value, dict | list):
            yield from _secrets_from_environment(node[key], child_name)
        elif isinstance(value, str) and "${" in value:
            with contextlib.suppress(OmegaConfBaseException):  # The error is reported when the config is resolved.
                yield from _secrets_in_interpolation(node, key, child_name, value)


def _secrets_in_interpolation(node: Any, key: Any, name: str, text: str) -> Iterator[Secret]:
    """If the interpolation at `node[key]` reads secret variables, yield its value, and then each variable's value.

    `text` is the unresolved interpolation. The interpolation is first resolved as usual, for example to "Bearer abc".
    It is then resolved again, with an `oc.env` that leaves each secret variable as a reference, which gives
    "Bearer ${oc.env:TOKEN}". The second resolution shows which variables are read, even indirectly, and its result is
    the text that checkpoints store.
    """
    value = node[key]
    variables = []

    def env_as_reference(variable: str, *default: Any) -> Any:
        content = os.environ.get(variable, "")
        is_harmless = _NUMBER_OR_BOOLEAN.fullmatch(content) or os.path.exists(content)
        if not content or (is_harmless and not credentials.names_a_secret(variable, content)):
            return oc.env(variable, *default)
        reference = f"${{oc.env:{variable}}}"
        variables.append(Secret("", content, reference))
        return reference

    stored = text
    OmegaConf.register_new_resolver("oc.env", env_as_reference, replace=True)
    try:
        with contextlib.suppress(OmegaConfBaseException):  # Another resolver may fail when it is given a reference.
            with_references = node[key]
            if isinstance(value, str) and isinstance(with_references, str) and "${" in with_references:
                stored = with_references
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
    is_existing_path = isinstance(value, str) and os.path.exists(value) and os.path.isabs(value)
    if variables and not is_existing_path:
        yield Secret(name, OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value, stored)
        yield from variables
