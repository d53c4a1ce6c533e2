"""Drops the arguments that were written for one `_target_` when the user chooses another target.

Hydra merges sections, so `model._target_=my.Net` would call that class with the arguments of the model that it
replaces. Those arguments are called *leftovers* here. docs/hydra-project.md lists the leftovers that are kept. A
*layer* is what one config file, or the command line, sets; see `layers.py`.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from harness.cli.hydra_values import all_text, unresolved
from harness.cli.layers import TARGET_SECTIONS, ConfigLayer, has_user_folders, last_setting, layers_at, read_layers
from harness.cli.overruled import require_not_overruled
from harness.config import targets
from harness.config.parse import flatten
from harness.config.schema import BESIDE_A_TORCH_SCHEDULER
from harness.errors import Refusal, did_you_mean, listing

_HYDRA_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_")
# By section, the settings that the harness reads itself, and does not pass to the target.
_NOT_ARGUMENTS = {"scheduler": BESIDE_A_TORCH_SCHEDULER}


@dataclass
class DroppedArguments:
    """The result of `drop`: whether it `has_changed` the config, and its `notes` for the user."""

    has_changed: bool = False
    notes: list[str] = field(default_factory=list)


def drop(composed: DictConfig, hydra: Any, only_unusable: bool = False) -> DroppedArguments:
    """Remove the leftover arguments from a config, in place. This imports the new targets.

    Two other checks run here, because they also need the config's layers, which are slow to read. One refuses a choice
    on the command line that a config file overrules. The other notes a key under `extra` that looks mistyped.

    Args:
        composed: The config that Hydra has composed.
        hydra: Hydra's own config.
        only_unusable: Keep every argument that the new target takes. This is for `eval` and `predict`, where a new
            target usually means that the run's class has moved.

    Raises:
        Refusal: A config file overrules a choice on the command line, or a target cannot be imported.
    """
    dropped = DroppedArguments()
    overrides = hydra.overrides.task
    names_a_target = "_target_" in (composed.get("scheduler") or {}) or any("_target_" in text for text in overrides)
    if not (has_user_folders(hydra) or names_a_target or any("extra." in text for text in overrides)):
        # Skip the slow reading of the layers: with only shipped files and no new target, there are no leftovers.
        return dropped
    layers = read_layers(hydra)
    require_not_overruled(layers, overrides)
    dropped.notes += _notes_on_extra(composed, layers)
    for section in TARGET_SECTIONS:
        _drop_below(composed, section, layers_at(layers, section), dropped, only_unusable)
    return dropped


def _drop_below(
    parent: DictConfig, path: str, layers: list[ConfigLayer], dropped: DroppedArguments, only_unusable: bool
) -> None:
    """Drop the leftovers in the section of `parent` whose dotted key is `path`, and in the sections nested in it."""
    name = path.rpartition(".")[2]
    if name not in parent or OmegaConf.is_interpolation(parent, name) or not isinstance(parent[name], DictConfig):
        return
    node = parent[name]
    raw = unresolved(node)
    if leftovers := _leftovers(raw, path, layers):
        target = targets.locate(node["_target_"], path)
        arguments = targets.arguments_of(target)
        lost, kept = [], []
        for key, position in leftovers.items():
            layer = layers[position]
            is_taken = arguments is None or key in arguments
            # If a file sets `optimizer.lr` but names no target, the setting is meant for any optimizer. The same holds
            # for the scheduler's settings.
            is_general = path in ("optimizer", "scheduler") and not layer.is_default and "_target_" not in layer.values
            if is_taken and (only_unusable or is_general):
                continue
            # An argument is kept if the new target requires it, which `arguments[key]` says, or if its value is "auto".
            is_needed = arguments is not None and is_taken and (arguments[key] or raw[key] == "auto")
            if is_needed or (is_taken and path != "optimizer" and _passes_on(target, layers[: position + 1], key)):
                kept.append(f"{path}.{key}")
                continue
            # The argument is dropped. A note tells the user, except in two cases: the argument is a default of the
            # scheduler, or it is a default of the old task and the new task has no such argument.
            if not (layer.is_default and (path == "scheduler" or (path == "task" and not is_taken))):
                lost.append(f"{path}.{key}")
            dropped.has_changed = True
            with open_dict(node):
                del node[key]
        if lost:
            dropped.notes.append(
                f"{node['_target_']} does not inherit what was set for another choice: {listing(lost)}"
            )
        if kept:
            dropped.notes.append(f"{node['_target_']} needs, and takes from the earlier choice: {listing(kept)}")
    for key, value in raw.items():
        if isinstance(value, dict):
            _drop_below(node, f"{path}.{key}", layers_at(layers, str(key)), dropped, only_unusable)


def _leftovers(raw: dict[str, Any], path: str, layers: list[ConfigLayer]) -> dict[str, int]:
    """Return the arguments in the section `raw` that were set before its present `_target_` was chosen.

    Each argument maps to the position in `layers` of the last layer that set it.
    """
    named = {position: layer.values["_target_"] for position, layer in enumerate(layers) if "_target_" in layer.values}
    replaced = [position for position, target in named.items() if target not in (None, raw.get("_target_"))]
    # There are leftovers only if the present target has replaced another. A scheduler's target always has: it replaces
    # a built-in scheduler, which is missing from `replaced` because it has no `_target_`.
    if "_target_" not in raw or not (replaced or path == "scheduler"):
        return {}
    chosen_at = min((position for position in named if position > max(replaced, default=0)), default=0)
    set_at = {key: position for position, layer in enumerate(layers) for key in layer.values}
    exempt = _HYDRA_KEYS + _NOT_ARGUMENTS.get(path, ())
    return {key: set_at[key] for key in map(str, raw) if set_at.get(key, chosen_at) < chosen_at and key not in exempt}


def _passes_on(target: Any, layers: list[ConfigLayer], key: str) -> bool:
    """Return whether `target` is a subclass that passes the argument `key` on to its base class.

    The base class is the last `_target_` that `layers` name. `target` counts as passing the argument on if it inherits
    the constructor, or if its own constructor has no parameter named `key`.
    """
    old_name, _ = last_setting(layers, "_target_")
    try:
        old: Any = old_name and targets.locate(old_name, key)
    except Refusal:
        return False
    if not (isinstance(target, type) and isinstance(old, type) and issubclass(target, old)):
        return False
    return target.__init__ is old.__init__ or key not in inspect.signature(target).parameters  # type: ignore[misc]


def _notes_on_extra(composed: DictConfig, layers: list[ConfigLayer]) -> list[str]:
    """Return a note for each key of `extra` that the command line adds and nothing refers to.

    The command line may add a key to `extra` without a `+`, so Hydra does not report a mistyped key there.
    """
    known = {key for layer in layers[:-1] for key in flatten(layer.values) if key.startswith("extra.")}
    texts = all_text(unresolved(composed))
    new = [key for key in flatten(layers[-1].values) if key.startswith("extra.") and key not in known]
    return [
        f"{key} is new, and no setting refers to it. {did_you_mean(key, known)}".strip()
        for key in new
        if known and f"${{{key}" not in texts
    ]
