"""Imports, checks and calls what a `_target_` names.

A *spec* is a config section with a `_target_`, whose other keys are that target's arguments. Hydra instantiates specs.
This module checks each spec first, so that a mistake gives a short message with a suggestion, and no traceback.
"""

import inspect
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from harness.config.schema import Spec
from harness.errors import Refusal, first_line, suggest

_HYDRA_KEYS = ("_target_", "_partial_", "_args_", "_convert_", "_recursive_")
_EXTRA_OF_PACKAGE = {"transformers": "hf", "peft": "lora", "timm": "timm", "pyarrow": "parquet"}


def locate(target: str, key: str) -> Callable[..., Any]:
    """Import and return the class or function with the dotted name `target`.

    Raises:
        Refusal: The import fails, or the result is not callable. The message names the config section `key`.
    """
    parts = str(target).split(".")
    found: Any = None
    for depth, part in enumerate(parts, start=1):
        path = ".".join(parts[:depth])
        if depth > 1 and hasattr(found, part):
            found = getattr(found, part)
            continue
        try:
            __import__(path)
            found = sys.modules[path]
        except Exception as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if missing != path:
                cause = f"importing {path} raised {type(error).__name__}: {first_line(error)}"
                extra = _EXTRA_OF_PACKAGE.get(missing or "")
                cure = f"Install the {extra} extra: pip install {missing}." if extra else ""
            elif depth == 1:
                cause, cure = f"there is no module {part}.", "Put it in the working folder or on PYTHONPATH."
            else:
                names = {name for name in dir(found) if not name.startswith("_")}
                names |= {module.name for module in pkgutil.iter_modules(getattr(found, "__path__", []))}
                cause, cure = f"{path.rpartition('.')[0]} has no {part}.", suggest(part, names)
            raise Refusal(f"{key}._target_ is {target}, but {cause}", cure) from None
    if not callable(found):
        raise Refusal(f"{key}._target_ is {target}, which is not a class or a function.")
    return found


def check(spec: Any, key: str, supplied: int = 0) -> None:
    """Check every spec in a value of the config, without calling any target.

    Args:
        spec: A spec, or any other value, which is searched for nested specs.
        key: The value's dotted key, for messages.
        supplied: How many leading arguments the harness itself passes, such as an optimizer's parameters.

    Raises:
        Refusal: A target does not import, is given an argument that it does not take, or lacks one that it needs.
    """
    if isinstance(spec, dict | list):
        for name, child in spec.items() if isinstance(spec, dict) else enumerate(spec):
            check(child, f"{key}.{name}")
    if not isinstance(spec, dict) or "_target_" not in spec:
        return
    target_name = spec["_target_"]
    target = locate(target_name, key)
    accepted = arguments_of(target)
    for name in spec:
        if name in _HYDRA_KEYS:
            continue
        if _takes_nothing(target):
            raise Refusal(f"{target_name} takes no arguments, but is given {key}.{name}.", f"Add '~{key}.{name}'.")
        if accepted is not None and name not in accepted:
            raise Refusal(f"{key}.{name} is not an argument of {target_name}.", suggest(str(name), accepted))
    if not spec.get("_partial_"):
        positional = supplied + len(spec.get("_args_", []))
        for name, is_required in list(_named_arguments(target).items())[positional:]:
            if is_required and name not in spec:
                raise Refusal(f"{target_name} needs the argument {name}.", f"Add +{key}.{name}=VALUE.")


def factory(spec: Spec) -> Callable[..., Any]:
    """Return the target of `spec` with its arguments bound. Specs among those arguments are built now.

    If a nested target raises an error, that error is raised without Hydra's `InstantiationException` around it. Hydra's
    own errors become a `Refusal`.
    """
    try:
        return instantiate({**spec, "_partial_": True}, _convert_="all")
    except InstantiationException as error:
        raise error.__cause__ or Refusal(first_line(error)) from None


def is_spec(value: Any) -> bool:
    """Return whether `value` is a section with a `_target_`, as opposed to an object that is already built."""
    return isinstance(value, Mapping) and "_target_" in value


def build_model(spec: Spec) -> Any:
    """Build the model of `spec`.

    Nested specs are built inside this call too. So the caller's seed, and any deferred initialisation that the caller
    has set up, also apply to the modules that they build.
    """
    return call_with_name_hints(lambda: factory(spec)())


def call_with_name_hints(build: Callable[[], Any]) -> Any:
    """Return the result of `build`, which calls a function in `models/`.

    Raises:
        Refusal: The function does not know the name of the model. The message suggests names that it does know.
    """
    try:
        return build()
    except LookupError as error:
        if not hasattr(error, "choices"):  # `models.errors.UnknownName` has this attribute.
            raise
        raise Refusal(f"{error}.", suggest(error.name, error.choices)) from None  # type: ignore[attr-defined]


def accepts(spec: Spec, argument: str) -> bool:
    """Return whether the target of `spec` takes `argument`, and the spec does not already give it a value."""
    return spec.get(argument) is None and argument in _parameters(locate(spec["_target_"], "config"))


def arguments_of(function: Callable[..., Any]) -> dict[str, bool] | None:
    """Map each named argument of `function` to whether it is required.

    Return None if `function` may take any keyword argument, because it has `**kwargs` or its signature is empty or
    unknown.
    """
    parameters = _parameters(function).values()
    if not (parameters or _takes_nothing(function)) or any(param.kind is param.VAR_KEYWORD for param in parameters):
        return None
    return _named_arguments(function)


def _named_arguments(function: Callable[..., Any]) -> dict[str, bool]:
    """Return whether each argument other than `*args` and `**kwargs` is required, in the order of the signature."""
    return {
        name: param.default is param.empty
        for name, param in _parameters(function).items()
        if param.kind not in (param.VAR_POSITIONAL, param.VAR_KEYWORD)
    }


def _takes_nothing(target: Any) -> bool:
    """Return whether the target is a class with no constructor of its own."""
    return isinstance(target, type) and (target.__init__, target.__new__) == (object.__init__, object.__new__)  # type: ignore[misc]


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # Functions written in C have no signature.
        return {}
