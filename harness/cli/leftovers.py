"""Arguments that were written for one `_target_`, and that Hydra leaves in place when another is chosen."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from harness.config import targets
from harness.config.param_groups import OPTIMIZERS
from harness.errors import listing

_SECTIONS = ("optimizer", "scheduler")
_NOT_ARGUMENTS = {"scheduler": ("warmup_steps", "warmup_ratio", "interval")}  # they are the harness's own


@dataclass
class Dropped:
    """What `drop` has done."""

    has_changed: bool = False
    notes: list[str] = field(default_factory=list)
    optimizer_defaults: dict[str, Any] = field(default_factory=dict)  # that the new optimizer would have taken


def drop(composed: DictConfig, hydra: Any) -> Dropped:
    """Remove from the config what was written before the choice of a `_target_`, and is not meant for it.

    That is a shipped default, unless the new target requires the argument; and what the user wrote, if it has no such
    argument. This imports the target.
    """
    dropped, usual = Dropped(), OPTIMIZERS.get(hydra.runtime.choices.get("optimizer"))
    if [OmegaConf.select(composed, f"{section}._target_") for section in _SECTIONS] == [usual, None]:
        return dropped  # reading the files again takes a while
    sources = list(_sources(hydra))
    for section in _SECTIONS:
        node = composed.get(section)
        if not isinstance(node, DictConfig) or "_target_" not in node:
            continue
        layers = [
            (is_shipped, values[section]) for is_shipped, values in sources if isinstance(values.get(section), dict)
        ]
        choices = [number for number, (_, values) in enumerate(layers) if "_target_" in values]
        chosen_at = next(
            (it for it in choices if layers[it][1]["_target_"] == node["_target_"]), max(choices, default=0)
        )
        last_written = {key: number for number, (_, values) in enumerate(layers) for key in values}
        earlier = [key for key in node if last_written.get(key, chosen_at) < chosen_at and not str(key).startswith("_")]
        if not (earlier := [key for key in earlier if key not in _NOT_ARGUMENTS.get(section, ())]):
            continue
        arguments, told = targets.arguments_of(targets.locate(node["_target_"], section)), []
        for key in earlier:
            is_shipped, is_taken = layers[last_written[key]][0], arguments is None or key in arguments
            if is_taken and (not is_shipped or (arguments or {}).get(str(key))):
                continue
            if section == "optimizer" and is_taken:
                dropped.optimizer_defaults[str(key)] = OmegaConf.to_container(node)[key]  # type: ignore[index]
            told += [f"{section}.{key!s}"] if section == "optimizer" or not is_shipped else []
            dropped.has_changed = True
            with open_dict(node):
                del node[key]
        if told:
            dropped.notes.append(
                f"{node['_target_']} does not inherit what was set for another choice: {listing(told)}"
            )
    return dropped


def _sources(hydra: Any) -> Iterator[tuple[bool, dict[str, Any]]]:
    """What each config file and then the command line sets, in Hydra's order, and whether it is a shipped default."""
    loader: Any = GlobalHydra.instance().config_loader()
    overrides = list(hydra.overrides.task)
    for default in loader.compute_defaults_list(hydra.job.config_name, overrides, RunMode.RUN).defaults:
        if default.package.partition(".")[0] in ("", *_SECTIONS):
            loaded = loader.repository.load_config(default.config_path)
            values: Any = OmegaConf.to_container(loaded.config)
            for name in reversed(default.package.split(".")) if default.package else ():
                values = {name: values}
            is_ours = loaded.path == "pkg://harness.conf" and default.config_path.startswith(_SECTIONS)
            yield is_ours or default.config_path == "defaults", values
    typed: dict[str, Any] = {}
    for override in OverridesParser.create().parse_overrides(overrides):
        section, _, key = override.key_or_group.partition(".")
        value = override.value()
        typed.setdefault(section, {}).update(
            {key.partition(".")[0]: value} if key else value if isinstance(value, dict) else {}
        )
    yield False, typed
