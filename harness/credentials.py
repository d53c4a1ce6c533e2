"""Keeps passwords and access keys out of what the harness prints and stores. Does not import torch.

Secrets are found in three places: in URLs, in environment variables with names such as `*_TOKEN`, and in the config.
`config/secrets.py` searches the config, and passes the secrets that it finds to `remember`.
"""

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from harness.errors import Refusal

# Credentials before the `@` of a URL: `user:password`, or, in an HTTP URL, a token in place of the user name.
_IN_AUTHORITY = re.compile(
    r"(?:(?<=://)[^/@\s:]*:(?!\d+(?:/|$))[^@\s]+|(?:(?<=http://)|(?<=https://))[^/@\s]+)(?:@[^/@\s]*)*(?=@)"
)
# A signature or token in a URL's query. Group 1 is the parameter's name, which stays visible.
_IN_QUERY = re.compile(r"([?&][\w-]*(?:sig|token|key|secret|passw|credential)[\w-]*=)[^&\s'\"]+", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"SECRET|PASSWORD|_TOKEN$|(ACCESS|ACCOUNT|API|S3)_KEY(_ID)?$|CONNECTION_STRING")
_SECRET_KEY = re.compile(
    r"(^|_)(pass|passw(or)?d|passphrase|pwd|secret|credential|authorization|connection_string|apikey"
    r"|(api|access|account|secret|private|license|auth|client|openai|anthropic|wandb|hf|aws|s3)_key(_id)?"
    r"|(api|access|auth|bearer|bot|gh|github|hf|hub|mlflow|refresh|secret|session|slack|wandb)_token)s?$"
)
_LOOKS_LIKE_TOKEN = re.compile(r"(?=.*\d)(?=.*[a-zA-Z])[\w+=.-]{16,}")  # long, with letters and digits
# A command-line override `key=value`, unless the value is an interpolation, null or a boolean.
_OVERRIDE = re.compile(r"(\+*[\w.]+)=(?!\$\{[\w.:]+\}$|null$|true$|false$)(.+)")
_MIN_LENGTH = 8  # A shorter secret would also match unrelated text, so it is not searched for.
MASK = "***"


class Secret(NamedTuple):
    """A secret value, and the text that is stored in its place.

    Attributes:
        name: The last part of the dotted config key that holds the value. A setting such as
            `url: https://${oc.env:HOST}/data` gives two secrets: the whole value, with the name "url", and the
            content of the variable HOST, with an empty name.
        value: The secret itself.
        stored: `MASK`, or an interpolation that reads the value from the environment again.
    """

    name: str
    value: Any
    stored: str


_remembered: list[Secret] = []


def remember(secrets: Iterable[Secret]) -> None:
    """From now on, keep `secrets` out of everything that this process prints and stores."""
    _remembered.extend(secret for secret in secrets if secret not in _remembered)


def remembered_secrets() -> list[Secret]:
    """Return the secrets that were passed to `remember`, so that a child process can remember them too."""
    return list(_remembered)


def names_a_secret(name: object, value: Any) -> bool:
    """Return whether `value` is a secret, judging by `name`, its dotted config key or environment variable.

    The value matters too, because a key called `token` may also hold a word of a vocabulary or a number.
    """
    if isinstance(value, bool) or not isinstance(value, str | int) or value in ("", MASK):
        return False
    *parents, last = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", str(name)).lower().split(".")
    if last == "token" or {"secrets", "credentials"} & set(parents):
        return isinstance(value, str) and len(value) >= _MIN_LENGTH
    if (
        re.search(r"(^|_)(key|token)s?$", last)
        and _LOOKS_LIKE_TOKEN.fullmatch(str(value))
        and str(value).count("_") < 2
    ):
        return True
    is_count = str(value).isdigit() and last.endswith("tokens" if isinstance(value, str) else ("pass", "tokens"))
    return bool(_SECRET_KEY.search(last)) and not is_count  # a count such as samples_per_pass


def refuse_url_with_credentials(url: object, key: str) -> None:
    """Refuse a storage `url` that contains credentials, before it is written anywhere. `key` is its config key."""
    if isinstance(url, str) and re.search(r"(?<!http)(?<!https)://", url) and _mask_urls(url) != url:
        raise Refusal(
            f"{key} has credentials in its URL, from where they would reach logs and checkpoints.",
            "Set the storage's usual environment variables, such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        )


def redact_text(text: str) -> str:
    """Return `text` as it may be shown: with known secrets and the credentials in URLs masked."""
    masks = {value: stored for _, value, stored in _remembered if isinstance(value, str) and len(value) >= _MIN_LENGTH}
    return _replace_secrets(text, masks | dict.fromkeys(_environment_secrets(), MASK))


def redact_values(value: Any) -> Any:
    """Return a copy of the plain data `value` that is safe to store.

    A secret from an environment variable becomes the interpolation `${oc.env:NAME}`. Other secrets are masked.
    """
    references = {secret: f"${{oc.env:{name}}}" for secret, name in _environment_secrets().items()}
    masked = [str(secret.value) for secret in _remembered if secret.stored == MASK]
    references |= {text: MASK for text in masked if len(text) >= _MIN_LENGTH}

    def scrub(item: Any) -> Any:
        if isinstance(item, dict):
            return {scrub(key): scrub(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [scrub(inner) for inner in item]
        return _replace_secrets(item, references) if isinstance(item, str) else item

    return scrub(value)


def redact_config(config: Any) -> Any:
    """Return a copy of the plain `config` that is safe to store.

    This does all that `redact_values` does, and two things more. A remembered value that came from the environment is
    replaced by the interpolation that read it. And a value is masked if its key names a secret, whether in a dict such
    as `{"api_key": ...}` or in a command-line override such as the string `"api_key=..."`.
    """

    def scrub(name: str, item: Any) -> Any:
        for secret in _remembered:
            if (secret.name, secret.value) == (name, item):
                return secret.stored
        if isinstance(item, dict):
            return {key: scrub(str(key).rpartition(".")[2], inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [scrub(name, inner) for inner in item]
        if isinstance(item, str) and (override := _OVERRIDE.fullmatch(item)) and names_a_secret(*override.groups()):
            return f"{override[1]}={MASK}"
        is_reference = isinstance(item, str) and re.fullmatch(r"\$\{[\w.:]+\}", item)
        return MASK if names_a_secret(name, item) and not is_reference else item

    return redact_values(scrub("?", config))


def _replace_secrets(text: str, replacements: dict[str, str]) -> str:
    """Return `text` with its secrets replaced, in three passes.

    The first pass replaces each key of `replacements` with its value. The second handles the remembered secrets: it
    masks one that follows its own name, as in `password=abc`, and if the text has a URL, it replaces the content of an
    environment variable with the interpolation that reads it. The third masks the credentials in URLs.
    """
    for secret, replacement in replacements.items():
        # A secret that is a plain word, like the password `minioadmin`, may be part of a harmless longer word or path.
        # Such a secret is replaced only where it stands alone.
        pattern = rf"(?<![\w/-]){secret}(?![\w/-])" if secret.isalpha() or secret.isdigit() else re.escape(secret)
        text = re.sub(pattern, replacement.replace("\\", r"\\"), text)
    for name, value, stored in _remembered:
        if name and stored == MASK:  # after `name=`, as on a command line, even a short value is masked
            text = re.sub(rf"({re.escape(name)}\s*[=:]\s*['\"]?){re.escape(str(value))}", rf"\g<1>{MASK}", text)
        elif not name and "://" in text and len(value) >= _MIN_LENGTH:
            text = text.replace(value, stored)
    return _mask_urls(text)


def _environment_secrets() -> dict[str, str]:
    """Return the name of each environment variable that holds a secret, keyed by the secret."""
    return {
        value: name for name, value in os.environ.items() if len(value) >= _MIN_LENGTH and _SECRET_VARIABLE.search(name)
    }


def _mask_urls(text: str) -> str:
    return _IN_QUERY.sub(r"\1***", _IN_AUTHORITY.sub("***", text)) if "://" in text else text
