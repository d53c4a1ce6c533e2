"""The private names of transformers that the harness needs. The package is not imported here."""

from typing import Any


def ignored_on_load(model: Any) -> tuple[list[str], list[str]]:
    """Return two lists of regular expressions for the keys that transformers ignores when it loads `model`.

    The first list matches keys that the weights file may lack. The second matches keys that only the file has.
    """
    return list(model._keys_to_ignore_on_load_missing or ()), list(model._keys_to_ignore_on_load_unexpected or ())


def attention_name(config: Any) -> str:
    """Return the name of the attention function that a model with this `config` uses, such as "sdpa"."""
    return config._attn_implementation


def was_loaded(model: Any) -> bool:
    """Return whether `model` was made by `from_pretrained`."""
    return hasattr(model, "_weight_conversions")
