"""Importing, checking and calling what a `_target_` names."""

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
_EXTRAS = {"transformers": "hf", "peft": "lora", "timm": "timm", "pyarrow": "parquet"}  # by the package that they bring


def locate(target: str, key: str) -> Callable[..., Any]:
    """Import the class or function with this dotted name."""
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
            if not (isinstance(error, ModuleNotFoundError) and error.name == path):
                cause, cure = f"importing {path} raised {type(error).__name__}: {first_line(error)}", _cure_for(error)
            elif depth == 1:
                cause, cure = f"there is no module {part}.", "Put it in the working folder or on PYTHONPATH."
            else:
                names = [name for name in dir(found) if not name.startswith("_")]
                names += [module.name for module in pkgutil.iter_modules(getattr(found, "__path__", []))]
                cause, cure = f"{'.'.join(parts[: depth - 1])} has no {part}.", suggest(part, set(names))
            raise Refusal(f"{key}._target_ is {target}, but {cause}", cure) from None
    if not callable(found):
        raise Refusal(f"{key}._target_ is {target}, which is not a class or a function.")
    return found


def _cure_for(error: Exception) -> str:
    if not isinstance(error, ModuleNotFoundError) or (package := error.name) not in _EXTRAS:
        return ""
    return f"Install the {_EXTRAS[package]} extra: pip install {package}."


def check(spec: Any, key: str, supplied: int = 0) -> None:
    """Refuse a spec, or one nested in it, that does not import or whose arguments do not fit.

    `supplied` is how many leading arguments the harness itself passes.
    """
    children = spec.items() if isinstance(spec, dict) else enumerate(spec) if isinstance(spec, list) else ()
    for name, child in children:
        check(child, f"{key}.{name}")
    if not isinstance(spec, dict) or "_target_" not in spec:
        return
    parameters = _parameters(target := locate(spec["_target_"], key))
    for name in (name for name in spec if _takes_nothing(target) and name not in _HYDRA_KEYS):
        raise Refusal(f"{spec['_target_']} takes no arguments, but is given {key}.{name}.", f"Add '~{key}.{name}'.")
    named = [name for name, it in parameters.items() if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    if parameters and not any(it.kind is it.VAR_KEYWORD for it in parameters.values()):
        for name in spec:
            if name not in named and name not in _HYDRA_KEYS:
                raise Refusal(f"{key}.{name} is not an argument of {spec['_target_']}.", suggest(str(name), named))
    for name in [] if spec.get("_partial_") else named[supplied + len(spec.get("_args_", [])) :]:
        if parameters[name].default is inspect.Parameter.empty and name not in spec:
            raise Refusal(f"{spec['_target_']} needs the argument {name}.", f"Add +{key}.{name}=VALUE.")


def factory(spec: Spec) -> Callable[..., Any]:
    """The spec's target with its arguments bound, and nested targets built."""
    try:
        return instantiate({**spec, "_partial_": True}, _convert_="all")
    except InstantiationException as error:
        raise error.__cause__ or Refusal(first_line(error)) from None


def is_spec(value: Any) -> bool:
    """Whether the value names something to build, as against being the thing itself."""
    return isinstance(value, Mapping) and "_target_" in value


def build_model(spec: Spec) -> Any:
    """Nested targets are built inside this call, so that they too are seeded and deferred."""
    return naming_choices(lambda: factory(spec)())


def naming_choices(build: Callable[[], Any]) -> Any:
    """Call one of the functions in `models/`, and refuse a name that it does not know, with those that it does."""
    try:
        return build()
    except LookupError as error:
        if not hasattr(error, "choices"):  # models.errors.UnknownName has them
            raise
        raise Refusal(f"{error}.", suggest(error.name, error.choices)) from None  # type: ignore[attr-defined]


def accepts(spec: Spec, argument: str) -> bool:
    """Whether the target has this argument and the config leaves it open."""
    return spec.get(argument) is None and argument in _parameters(locate(spec["_target_"], "config"))


def arguments_of(function: Callable[..., Any]) -> dict[str, bool] | None:
    """The arguments that it takes by name, each with whether it is required. None if it takes any."""
    parameters = _parameters(function)
    if not (parameters or _takes_nothing(function)) or any(it.kind is it.VAR_KEYWORD for it in parameters.values()):
        return None
    return {name: it.default is it.empty for name, it in parameters.items() if it.kind is not it.VAR_POSITIONAL}


def _takes_nothing(target: Any) -> bool:
    return isinstance(target, type) and (target.__init__, target.__new__) == (object.__init__, object.__new__)  # type: ignore[misc]


def _parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # functions written in C have no signature
        return {}
