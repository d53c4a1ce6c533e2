"""Converts plain dicts to the schema's dataclasses, and refuses values that do not fit.

OmegaConf's structured configs cannot do the conversion. They reject `Literal` types, `1e5` for an integer and a single
name for a list, and they accept NaN for a number and 3 for a boolean.

The module also has helpers that walk and compare nested settings.
"""

import dataclasses
import math
import numbers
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
# The type to pass to `setting_value` for a task's on/off argument, such as `task.dropout`. Besides true and false, it
# accepts 0, 1 and None. It accepts no text, because Python would take the text "no" as true.
Switch = Literal[False, True] | None

_BOUNDS = {
    "least": (operator.ge, "at least"),
    "most": (operator.le, "at most"),
    "above": (operator.gt, "above"),
    "below": (operator.lt, "below"),
}
# `flatten` treats each of these mappings as one value, and not as a section. Their keys are numbers, or patterns that
# contain dots, and so cannot be parts of a dotted key.
_WHOLE_MAPPINGS = ("engine.tp_plan", "augment.sizes", "trainer.batch_ramp")
_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a section of keys"}


def parse(kind: type[Section], values: Any, prefix: str = "") -> Section:
    """Build a section of the schema from plain values.

    Args:
        kind: The section's dataclass. If it has a static method `normalized`, that method rewrites the values first.
        values: The section's keys and values. A missing key takes its default.
        prefix: The section's dotted key with a final dot, for messages.

    Raises:
        Refusal: A key is unknown, or a value has the wrong type or is out of bounds.
    """
    if not isinstance(values, Mapping):
        raise Refusal(f"{prefix[:-1]} is a section of keys, but it was set to {values!r}.", f"Set {prefix}KEY=VALUE.")
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    parsed = {}
    for name, value in getattr(kind, "normalized", dict)(values).items():
        key = f"{prefix}{name}"
        if name not in fields:
            raise Refusal(f"{key} is not a setting.", _hint_for_unknown(key, [prefix + known for known in fields]))
        parsed[name] = setting_value(fields[name].type, value, key, **fields[name].metadata)
    return kind(**parsed)


def _hint_for_unknown(key: str, siblings: list[str]) -> str:
    if hint := pointers.hint_for_unknown_key(key, flatten(dataclasses.asdict(Config()))):
        return hint
    if "." in key:
        return suggest(key, siblings)
    return f"{did_you_mean(key, siblings)} Keys of your own go under extra, as extra.{key}.".strip()


def setting_value(kind: Any, value: Any, key: str, **bounds: Any) -> Any:
    """Return `value` converted to the type `kind`, and checked against the `bounds` that `schema.setting` describes.

    Raises:
        Refusal: The value has the wrong type or is out of bounds. The message refers to the setting by its dotted
            `key`.
    """
    converted = _convert(kind, value, key)
    for bound, (holds, phrase) in _BOUNDS.items():
        if bound in bounds and converted is not None and not holds(converted, bounds[bound]):
            raise Refusal(f"{key} must be {phrase} {bounds[bound]}, but it is {value}.")
    return converted


def _convert(kind: Any, value: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if dataclasses.is_dataclass(kind):
        return parse(kind, value, key + ".")  # type: ignore[arg-type]
    if origin in (types.UnionType, typing.Union):  # The schema's only unions are `X | None`.
        return None if value is None else _convert(arguments[0], value, key)
    if origin is Literal:
        if value not in arguments:
            choices = [str(choice).lower() for choice in arguments]
            raise Refusal(f"{key} cannot be {value!r}.", suggest(str(value), choices))
        return value
    if origin is list:  # A single value stands for a list of one.
        return [_convert(arguments[0], item, key) for item in (value if isinstance(value, list | tuple) else [value])]
    plain_type = origin or kind
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        # YAML reads 1e5 as a float and a folder named 3 as an int. Convert such a number to the setting's type.
        if math.isfinite(value) and (plain_type in (float, str) or (plain_type is int and float(value).is_integer())):
            return plain_type(value)
    elif type(value) is plain_type:
        return value
    raise Refusal(f"{key} must be {_TYPE_NAMES[plain_type]}, but it is {value!r}.")


def with_defaults(stored: Mapping[str, Any], kind: Any) -> dict[str, Any]:
    """Return the settings `stored`, with the default of each field of the dataclass `kind` that they lack."""
    if "_target_" in stored:
        # The section's keys are the arguments of its `_target_`, so the defaults of `kind` do not apply. An example is
        # a `scheduler` section that names one of torch's schedulers.
        return dict(stored)
    values = dataclasses.asdict(kind()) | dict(stored)
    sections = (field for field in dataclasses.fields(kind) if dataclasses.is_dataclass(field.type))
    return values | {field.name: with_defaults(values[field.name], field.type) for field in sections}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the nested sections of `tree` as one dict, with dotted keys that start with `prefix`. Lists stay whole."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, Mapping) and not key.endswith(_WHOLE_MAPPINGS)
        flat.update(flatten(value, key + ".") if is_section else {key: value})
    return flat


def leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield `(dotted key, value)` for each value in `tree`. Each dotted key starts with `key`.

    Unlike `flatten`, this also goes into lists, whose items get keys such as `param_groups.0.lr`.
    """
    if isinstance(tree, Mapping | list | tuple):
        for name, value in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from leaves(value, f"{key}.{name}" if key else str(name))
    else:
        yield key, tree


def map_strings(tree: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of the nested sections and lists in `tree`, with `change` applied to each string value."""
    if isinstance(tree, Mapping):
        return {key: map_strings(value, change) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_strings(value, change) for value in tree]
    return change(tree) if isinstance(tree, str) else tree


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """Return both values for each dotted key on which the configs `old` and `new` differ. A missing value is None."""
    before, after = flatten(old), flatten(new)
    return {key: (before.get(key), after.get(key)) for key in before | after if before.get(key) != after.get(key)}


def matches(name: str, patterns: list[str]) -> bool:
    """Return whether the dotted `name` fits any of the shell-style `patterns`.

    A pattern also covers everything below what it names: `blocks.0` matches `blocks.0.mlp.weight`.
    """
    return any(fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*") for pattern in patterns)
