"""From plain dictionaries to the schema's dataclasses, refusing what does not fit."""

import dataclasses
import math
import operator
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar

from harness.config import pointers
from harness.config.schema import Config
from harness.errors import Refusal, did_you_mean, suggest

Section = TypeVar("Section")

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "most": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a section of keys"}


def parse(kind: type[Section], values: Any, prefix: str = "") -> Section:
    """Build the dataclass `kind`. `prefix` is its key in the config, with a final dot."""
    if not isinstance(values, Mapping):
        raise Refusal(f"{prefix[:-1]} is a section of keys, but it was set to {values!r}.", f"Set {prefix}KEY=VALUE.")
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    parsed = {}
    for name, value in getattr(kind, "arranged", dict)(values).items():
        key = f"{prefix}{name}"
        if name not in fields:
            raise Refusal(f"{key} is not a setting.", _cure_for_unknown(key, [prefix + known for known in fields]))
        parsed[name] = _convert(fields[name].type, value, key)
        for bound, (holds, words) in _BOUNDS.items():
            limit = fields[name].metadata.get(bound)
            if limit is not None and value is not None and not holds(parsed[name], limit):
                raise Refusal(f"{key} must be {words} {limit}, but it is {value}.")
    return kind(**parsed)


def _cure_for_unknown(key: str, beside: list[str]) -> str:
    if cure := pointers.elsewhere(key, flatten(dataclasses.asdict(Config()))):
        return cure
    if "." in key:
        return suggest(key, beside)
    return f"{did_you_mean(key, beside)} Keys of your own go under extra, as extra.{key}.".strip()


def setting_value(kind: Any, value: Any, key: str, least: float | None = None) -> Any:
    """One value of an open section, converted and checked as those of the schema are."""
    converted = _convert(kind, value, key)
    if least is not None and converted is not None and converted < least:
        raise Refusal(f"{key} must be at least {least}, but it is {value}.")
    return converted


def _convert(kind: Any, value: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if dataclasses.is_dataclass(kind):
        return parse(kind, value, key + ".")  # type: ignore[arg-type]
    if origin is types.UnionType:
        return None if value is None else _convert(arguments[0], value, key)
    if origin is Literal:
        if value not in arguments:
            raise Refusal(f"{key} cannot be {value!r}.", suggest(str(value), arguments))
        return value
    if origin is list:
        return [_convert(arguments[0], item, key) for item in (value if isinstance(value, list | tuple) else [value])]
    kind = origin or kind
    if type(value) in (int, float) and kind is not bool and math.isfinite(value):
        # 1e5 steps is a whole number, and a folder or module may be called 3.
        if kind in (float, str) or (kind is int and value == int(value)):
            return kind(value)
    elif type(value) is kind and kind is not float:
        return value
    raise Refusal(f"{key} must be {_KINDS[kind]}, but it is {value!r}.")


def added_settings(kind: Any, prefix: str = "") -> dict[str, Any]:
    """The dotted keys, with their defaults, that the dataclass `kind` has gained since the first release."""
    found: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        if dataclasses.is_dataclass(field.type):
            found |= added_settings(field.type, f"{prefix}{field.name}.")
        elif field.metadata["added"]:
            found |= flatten({prefix + field.name: getattr(kind(), field.name)})
    return found


def completed(stored: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """A config that an earlier release stored, with the defaults of the settings that it did not have."""
    values = dataclasses.asdict(kind()) | dict(stored)
    sections = (field for field in dataclasses.fields(kind) if dataclasses.is_dataclass(field.type))
    return values | {field.name: completed(values[field.name], field.type) for field in sections}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested sections as dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        flat.update(flatten(value, key + ".") if isinstance(value, Mapping) else {key: value})
    return flat


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value in nested sections and lists, after its dotted key."""
    if isinstance(tree, Mapping | list | tuple):
        for name, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, f"{key}.{name}" if key else str(name))
    else:
        yield key, tree


def map_texts(tree: Any, change: Callable[[str], str]) -> Any:
    """A copy of nested sections and lists, with each text changed."""
    if isinstance(tree, Mapping):
        return {key: map_texts(value, change) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_texts(value, change) for value in tree]
    return change(tree) if isinstance(tree, str) else tree


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The dotted keys on which two configs differ, each with its two values."""
    before, after = flatten(old), flatten(new)
    pairs = {key: (before.get(key), after.get(key)) for key in {**before, **after}}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def matches(name: str, patterns: list[str]) -> bool:
    """Whether a dotted name, or a module that it lies in, fits one of the shell-style patterns."""
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*") for pattern in patterns)
