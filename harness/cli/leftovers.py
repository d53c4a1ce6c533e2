"""Arguments that were written for one `_target_`, and that Hydra leaves in place when another is chosen."""

import inspect
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from harness.cli import layers as config_layers
from harness.cli import overruled
from harness.cli.layers import SECTIONS, Layer
from harness.config import targets
from harness.config.parse import flatten
from harness.errors import Refusal, did_you_mean, listing

_NOT_ARGUMENTS = {"scheduler": ("warmup_steps", "warmup_ratio", "interval")}  # they are the harness's own


@dataclass
class Dropped:
    """What `drop` has done."""

    has_changed: bool = False
    notes: list[str] = field(default_factory=list)


def drop(composed: DictConfig, hydra: Any, only_unusable: bool = False, swept: Collection[str] = ()) -> Dropped:
    """Remove from the config what was written before the choice of a `_target_`. This imports the target.

    `only_unusable` keeps whatever the new target takes, for a stored config whose class has merely moved.
    """
    dropped, overrides = Dropped(), list(hydra.overrides.task)
    has_own_files = any(source.provider == "project" for source in hydra.runtime.config_sources)
    if not has_own_files and not any("_target_" in it or "extra." in it for it in overrides):
        return dropped  # reading the files again takes a while
    layers = list(config_layers.read(hydra.job.config_name, overrides))
    dropped.notes += [*overruled.notes(layers, overrides, swept), *_notes_on_extra(composed, layers)]
    for section in SECTIONS:
        _drop_below(composed, section, config_layers.at(layers, section), dropped, only_unusable)
    return dropped


def _drop_below(parent: DictConfig, path: str, layers: list[Layer], dropped: Dropped, only_unusable: bool) -> None:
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
            # Nobody misses the default scheduler's settings, or those of the default task that theirs has no use for.
            is_unmissed = layer.is_default and (path == "scheduler" or (path == "task" and not is_taken))
            lost += [] if is_unmissed else [f"{path}.{key}"]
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
        _drop_below(node, f"{path}.{key}", config_layers.at(layers, key), dropped, only_unusable)


def _passes_on(target: Any, old_targets: list[str], key: str) -> bool:
    """Whether the target is a subclass of the old one, whose constructor is the one that gets this argument."""
    try:
        old: Any = targets.locate(old_targets[-1], key) if old_targets else None
    except Refusal:
        return False
    if not (isinstance(target, type) and isinstance(old, type) and issubclass(target, old)):
        return False
    return target.__init__ is old.__init__ or key not in inspect.signature(target).parameters  # type: ignore[misc]


def _notes_on_extra(composed: DictConfig, layers: list[Layer]) -> list[str]:
    """A key of `extra` needs no `+`, so a mistyped one would otherwise pass in silence."""
    known = {key for layer in layers[:-1] for key in flatten(layer.values) if key.startswith("extra.")}
    texts = " ".join(map(str, flatten(OmegaConf.to_container(composed)).values()))  # type: ignore[arg-type]
    new = [key for key in flatten(layers[-1].values) if key.startswith("extra.") and key not in known]
    return [
        f"{key} is new, and no setting refers to it. {did_you_mean(key, known)}".strip()
        for key in new
        if known and f"${{{key}" not in texts
    ]
