"""Arguments that were written for one `_target_`, and that Hydra leaves in place when another is chosen."""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from harness.cli import project
from harness.config import targets
from harness.config.parse import flatten
from harness.errors import Refusal, did_you_mean, listing

_SECTIONS = ("model", "task", "optimizer", "scheduler", "callbacks", "loggers")
_NOT_ARGUMENTS = {"scheduler": ("warmup_steps", "warmup_ratio", "interval")}  # they are the harness's own


@dataclass
class Dropped:
    """What `drop` has done."""

    has_changed: bool = False
    notes: list[str] = field(default_factory=list)
    usable: dict[str, Any] = field(default_factory=dict)  # by dotted key: those that the new target would have taken


class _Layer(NamedTuple):
    """What one config file, or the command line, sets at some key."""

    is_default: bool  # a shipped file of a group, or the schema
    values: dict[str, Any]


def drop(composed: DictConfig, hydra: Any, only_unusable: bool = False) -> Dropped:
    """Remove from the config what was written before the choice of a `_target_`. This imports the target.

    `only_unusable` keeps whatever the new target takes, for a stored config whose class has merely moved.
    """
    dropped, overrides = Dropped(), list(hydra.overrides.task)
    has_own_files = any(source.provider == "project" for source in hydra.runtime.config_sources)
    if not has_own_files and not any("_target_" in it or "extra." in it for it in overrides):
        return dropped  # reading the files again takes a while
    layers = list(_layers(hydra.job.config_name, overrides))
    dropped.notes += _notes_on_extra(composed, layers)
    for section in _SECTIONS:
        _drop_below(composed, section, _at(layers, section), dropped, only_unusable)
    return dropped


def _drop_below(parent: DictConfig, path: str, layers: list[_Layer], dropped: Dropped, only_unusable: bool) -> None:
    name = path.rpartition(".")[2]
    if name not in parent or OmegaConf.is_interpolation(parent, name) or not isinstance(parent[name], DictConfig):
        return
    node, raw = parent[name], OmegaConf.to_container(parent[name])
    assert isinstance(raw, dict)
    old_targets = [
        it.values["_target_"] for it in layers if it.values.get("_target_") not in (None, raw.get("_target_"))
    ]
    if "_target_" in raw and (old_targets or path == "scheduler"):
        last_old = max((at for at, it in enumerate(layers) if it.values.get("_target_") in old_targets), default=0)
        chosen_at = next((at for at, it in enumerate(layers) if at > last_old and "_target_" in it.values), 0)
        written = {key: at for at, it in enumerate(layers) for key in it.values}
        exempt = ("_target_", "_partial_", "_convert_", "_recursive_", *_NOT_ARGUMENTS.get(path, ()))
        earlier = [str(key) for key in raw if written.get(str(key), chosen_at) < chosen_at and key not in exempt]
        target = targets.locate(node["_target_"], path) if earlier else object
        arguments, lost, kept = targets.arguments_of(target), [], []
        for key in earlier:
            layer, is_taken = layers[written[key]], arguments is None or key in arguments
            # A rate that an experiment sets by itself is meant for whichever optimizer there is.
            is_general = path in ("optimizer", "scheduler") and not layer.is_default and "_target_" not in layer.values
            if is_taken and (only_unusable or is_general):
                continue
            is_needed = arguments is not None and is_taken and (arguments[key] or raw[key] == "auto")
            if is_needed or (is_taken and path != "optimizer" and _passes_on(target, old_targets, key)):
                kept.append(f"{path}.{key}")
                continue
            dropped.usable |= {f"{path}.{key}": raw[key]} if is_taken else {}
            lost += [f"{path}.{key}"] if path != "scheduler" or not layer.is_default else []
            dropped.has_changed = True
            with open_dict(node):
                del node[key]
        if lost:
            dropped.notes.append(
                f"{node['_target_']} does not inherit what was set for another choice: {listing(lost)}"
            )
        if kept:
            dropped.notes.append(f"{node['_target_']} needs, and takes from the earlier choice: {listing(kept)}")
    for key in (str(key) for key, value in raw.items() if isinstance(value, dict)):
        _drop_below(node, f"{path}.{key}", _at(layers, key), dropped, only_unusable)


def _passes_on(target: Any, old_targets: list[str], key: str) -> bool:
    """Whether the target is a subclass of the old one, whose constructor is the one that gets this argument."""
    try:
        old: Any = targets.locate(old_targets[-1], key) if old_targets else None
    except Refusal:
        return False
    if not (isinstance(target, type) and isinstance(old, type) and issubclass(target, old)):
        return False
    return target.__init__ is old.__init__ or key not in inspect.signature(target).parameters  # type: ignore[misc]


def _notes_on_extra(composed: DictConfig, layers: list[_Layer]) -> list[str]:
    """A key of `extra` needs no `+`, so a mistyped one would otherwise pass in silence."""
    known = {key for layer in layers[:-1] for key in flatten(layer.values) if key.startswith("extra.")}
    texts = " ".join(map(str, flatten(OmegaConf.to_container(composed)).values()))  # type: ignore[arg-type]
    new = [key for key in flatten(layers[-1].values) if key.startswith("extra.") and key not in known]
    return [
        f"{key} is new, and no setting refers to it. {did_you_mean(key, known)}".strip()
        for key in new
        if known and f"${{{key}" not in texts
    ]


def _at(layers: list[_Layer], key: str) -> list[_Layer]:
    return [_Layer(it.is_default, it.values[key]) for it in layers if isinstance(it.values.get(key), dict)]


def _layers(config_name: str, overrides: list[str]) -> Iterator[_Layer]:
    """What each config file and then the command line sets, in Hydra's order."""
    loader: Any = GlobalHydra.instance().config_loader()
    for default in loader.compute_defaults_list(config_name, overrides, RunMode.RUN).defaults:
        if default.package.partition(".")[0] in ("", "extra", *_SECTIONS):
            loaded = loader.repository.load_config(default.config_path)
            is_ours = loaded.provider == "main" and default.config_path.startswith(_SECTIONS)
            values = _nested(default.package, OmegaConf.to_container(loaded.config))
            yield _Layer(is_ours or default.config_path == project.SCHEMA, values)
    typed = OmegaConf.create()
    for override in OverridesParser.create().parse_overrides(overrides):
        value, key = override.value(), override.key_or_group
        if not override.is_delete() and ("." in key or isinstance(value, dict)):
            OmegaConf.update(typed, key, value, force_add=True)
    yield _Layer(False, OmegaConf.to_container(typed))  # type: ignore[arg-type]


def _nested(key: str, value: Any) -> Any:
    for name in reversed(key.split(".")) if key else ():
        value = {name: value}
    return value
