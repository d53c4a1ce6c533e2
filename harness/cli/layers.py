"""What each config file, and then the command line, has set. Hydra keeps only the result of merging them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

from harness.cli import project

SECTIONS = ("model", "task", "optimizer", "scheduler", "callbacks", "loggers")  # that a `_target_` builds


class Layer(NamedTuple):
    """What one config file, or the command line, sets at some key."""

    name: str  # as in model/cnn; empty for the command line
    is_default: bool  # a shipped file of a group, or the schema
    values: dict[str, Any]
    is_users: bool = False  # a file in one of the user's own folders
    picks: tuple[tuple[str, Any], ...] = ()  # the groups in its defaults list, each with its choice


def read(config_name: str, overrides: list[str]) -> Iterator[Layer]:
    """In Hydra's order."""
    loader: Any = GlobalHydra.instance().config_loader()
    for default in loader.compute_defaults_list(config_name, overrides, RunMode.RUN).defaults:
        if default.package.partition(".")[0] != "hydra":
            loaded = loader.repository.load_config(default.config_path)
            is_ours = loaded.provider == "main" and default.config_path.startswith(SECTIONS)
            values = _nested(default.package, OmegaConf.to_container(loaded.config))
            picks = [
                (it.group.lstrip("/"), it.value) for it in loaded.defaults_list or () if getattr(it, "group", None)
            ]
            is_default = is_ours or default.config_path == project.SCHEMA
            yield Layer(default.config_path, is_default, values, loaded.provider == "project", tuple(picks))
    typed = OmegaConf.create()
    for override in OverridesParser.create().parse_overrides(overrides):
        value, key = override.value(), override.key_or_group
        if not override.is_delete() and ("." in key or isinstance(value, dict)):
            OmegaConf.update(typed, key, value, force_add=True)
    yield Layer("", False, OmegaConf.to_container(typed))  # type: ignore[arg-type]


def at(layers: list[Layer], key: str) -> list[Layer]:
    """Those that set anything below this key, with only that."""
    return [it._replace(values=it.values[key]) for it in layers if isinstance(it.values.get(key), dict)]


def _nested(key: str, value: Any) -> Any:
    for name in reversed(key.split(".")) if key else ():
        value = {name: value}
    return value
