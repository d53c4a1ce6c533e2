"""Checks on the arguments of the callbacks that ship."""

from typing import Any

from harness.errors import Refusal


def whole_number(value: Any, name: str) -> int | None:
    """The value, if it is None or a whole number of at least 1."""
    if value is not None and (type(value) is not int or value < 1):
        raise Refusal(f"a callback's `{name}` is {value!r}.", "Set a whole number, at least 1, or null.")
    return value
