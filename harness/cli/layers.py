"""Finds out what each config file and the command line set. Each of these sources is a *layer*.

Hydra keeps only the merged config, so this module reads the files again.
"""

from typing import Any, NamedTuple

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import OmegaConf

from harness.cli import project
from harness.cli.hydra_values import unresolved
from harness.config.parse import flatten

# The sections whose objects are built from a `_target_` and its arguments.
TARGET_SECTIONS = ("model", "task", "optimizer", "scheduler", "callbacks", "loggers")


class ConfigLayer(NamedTuple):
    """What one config file, or the command line, sets.

    Attributes:
        name: The config's name, such as model/cnn. It is empty for the command line.
        values: The settings, as nested dicts.
        choices: The option that the file's defaults list picks from each config group, such as `{"model": "cnn"}`.
        is_default: Whether the layer is the schema's defaults, or a shipped file for one of the `TARGET_SECTIONS`.
        is_users: Whether the layer is a file in one of the user's own folders.
    """

    name: str
    values: dict[str, Any]
    choices: dict[str, Any]
    is_default: bool = False
    is_users: bool = False

    @property
    def group(self) -> str:
        """The config group of the file, or "" if it is in none."""
        return self.name.rpartition("/")[0]


def has_user_folders(hydra: Any) -> bool:
    """Return whether the command reads config folders of the user's own. `hydra` is Hydra's own config."""
    return any(source.provider == "project" for source in hydra.runtime.config_sources)


def read_layers(hydra: Any) -> list[ConfigLayer]:
    """Read the command's config files again, and return them in Hydra's order of merging, with the command line last.

    `hydra` is Hydra's own config, which names the primary config and has the overrides.
    """
    overrides = list(hydra.overrides.task)
    loader: Any = GlobalHydra.instance().config_loader()
    layers = []
    for default in loader.compute_defaults_list(hydra.job.config_name, overrides, RunMode.RUN).defaults:
        if default.package.partition(".")[0] == "hydra":
            continue
        name = default.config_path
        loaded = loader.repository.load_config(name)
        values = _nested(default.package, unresolved(loaded.config))
        choices = {
            entry.group.lstrip("/"): entry.value
            for entry in loaded.defaults_list or ()
            if getattr(entry, "group", None)
        }
        is_default = name == project.SCHEMA or (loaded.provider == "main" and name.startswith(TARGET_SECTIONS))
        layers.append(ConfigLayer(name, values, choices, is_default, loaded.provider == "project"))
    command_line = OmegaConf.create()
    for override in OverridesParser.create().parse_overrides(overrides):
        key, value = override.key_or_group, override.value()
        if not override.is_delete() and ("." in key or isinstance(value, dict)):
            OmegaConf.update(command_line, key, value, force_add=True)
    return [*layers, ConfigLayer("", unresolved(command_line), {})]


def layers_at(layers: list[ConfigLayer], key: str) -> list[ConfigLayer]:
    """Return the `layers` that have a section `key`, each with only that section's content as its `values`."""
    return [layer._replace(values=layer.values[key]) for layer in layers if isinstance(layer.values.get(key), dict)]


def last_setting(layers: list[ConfigLayer], key: str) -> tuple[Any, str]:
    """Return the last value that any of the `layers` gives to the dotted `key`, and the name of that layer.

    Empty values, such as null, are passed over. If no layer has a value, return None and "".
    """
    for layer in reversed(layers):
        if value := flatten(layer.values).get(key):
            return value, layer.name
    return None, ""


def _nested(key: str, value: Any) -> Any:
    """Return `value` nested under the dotted `key`. For example, "a.b" gives `{"a": {"b": value}}`."""
    if key:
        for name in reversed(key.split(".")):
            value = {name: value}
    return value
