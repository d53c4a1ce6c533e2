"""The private names of transformers that the harness needs. The package is not imported here."""

from typing import Any


def ignored_on_load(model: Any) -> tuple[list[str], list[str]]:
    """Regular expressions for the keys that a weights file may lack, and for those that it may have besides."""
    return list(model._keys_to_ignore_on_load_missing or ()), list(model._keys_to_ignore_on_load_unexpected or ())


def was_loaded(model: Any) -> bool:
    """Whether `from_pretrained` made it."""
    return hasattr(model, "_weight_conversions")
