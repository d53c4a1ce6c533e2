"""Checks on the arguments of the built-in callbacks."""

from typing import Any

from harness.errors import Refusal


def whole_number(value: Any, name: str) -> int | None:
    """Return `value` if it is None or an integer of at least 1. Otherwise refuse it, naming the argument `name`."""
    if value is not None and (type(value) is not int or value < 1):
        raise Refusal(f"a callback's `{name}` is {value!r}.", "Set a whole number, at least 1, or null.")
    return value
