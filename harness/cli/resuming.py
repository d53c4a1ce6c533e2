"""The config of a command that resumes a run: the run's own settings, with only what is given now changed.

Given now are the overrides on the command line, a group's choice that differs from the run's, and whatever has been
edited in the user's own config files since the run last read them. To tell those edits, each checkpoint records what
the files held.
"""

import contextlib
import copy
import json
import re
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from harness import credentials
from harness.checkpoint import stored_settings
from harness.checkpoint.stored_settings import Stored
from harness.cli import layers as config_layers
from harness.cli import project
from harness.cli.layers import Layer
from harness.config.parse import differences, flatten, map_texts
from harness.config.schema import OF_ONE_COMMAND
from harness.engines import support
from harness.errors import listing

_BUILT_BY_A_TARGET = ("model", "data", "task", "optimizer")  # another choice of one of these replaces its whole section
_CHOSEN_BY_NAME = ("engine", "precision", "scheduler")
_ABSENT = object()


@dataclass
class Settled:
    """A command's config, and what its checkpoints are to record of how it came about."""

    config: DictConfig
    choices: dict[str, Any]
    files: dict[str, dict[str, Any]]  # by name, what each of the user's config files has set
    raw: dict[str, Any]  # the config before it was resolved
    expressions: dict[str, str] = field(default_factory=dict)  # of earlier commands, by key
    notes: list[str] = field(default_factory=list)

    def record(self, template: dict[str, Any]) -> dict[str, Any]:
        """The manifest's `given`. An interpolation that the template has resolved is recorded among `expressions`."""
        settings, kept = copy.deepcopy(template), flatten(template)
        data = self.raw["data"]
        entries = {"data.test": data.get("test")}
        entries |= {f"data.val_sets.{name}": it for name, it in (data.get("val_sets") or {}).items()}
        for key, entry in entries.items():  # the short form, so that it goes on following data.val
            if isinstance(entry, dict) and "_target_" not in entry:
                _put(settings, key, {name: it for name, it in _get(settings, key).items() if name in entry})
        resolved = {key: it for key, it in flatten(self.raw).items() if "${" in str(it) and kept.get(key) != it}
        return {"settings": settings, "files": self.files, "expressions": self.expressions | resolved}


def of_a_fresh_run(composed: DictConfig, hydra: Any) -> Settled:
    """The config as Hydra has composed it."""
    has_own_files = any(source.provider == "project" for source in hydra.runtime.config_sources)
    files = _contents(read_layers(hydra)) if has_own_files else {}
    return Settled(composed, dict(hydra.runtime.choices), files, _raw(composed))


def of_a_resumed_run(composed: DictConfig, hydra: Any, stored: Stored) -> Settled:
    """The run's own settings, with those of `composed` that are given now."""
    now, layers, record = _raw(composed), read_layers(hydra), stored.manifest.get("given", {})
    own, choices = _settings_of(stored, now), dict(stored.manifest.get("template", {}).get("choices", {}))
    typed_keys, typed_groups = _typed(hydra, layers)
    chosen = {it for it in typed_groups if it in _CHOSEN_BY_NAME or _differs(it, choices, hydra.runtime.choices)}
    keys = {*typed_keys, *OF_ONE_COMMAND}
    for layer in (*reversed(layers[:-1]), *reversed(layers[:-1])):  # a file may choose a group that comes after it
        changed = _changed_in(layer, chosen, record.get("files"))
        keys |= {key for key in changed if not key.startswith("defaults.")}
        picked = {key.removeprefix("defaults.") for key in changed if key.startswith("defaults.")}
        chosen |= {group for group in picked if _differs(group, choices, hydra.runtime.choices)}
    keys |= {group for group in chosen if group in _BUILT_BY_A_TARGET}
    if "scheduler" in chosen and ("_target_" in own["scheduler"] or own["scheduler"].get("custom")):
        keys.add("scheduler")
    retargeted = (key for key in keys if key.endswith("._target_") and _get(own, key) != _get(now, key))
    keys |= {key.removesuffix("._target_") for key in retargeted}
    keys |= _evaluated_anew(own, now, record.get("expressions"))
    if "engine.name" in keys and own["engine"]["name"] != now["engine"]["name"]:
        keys |= {f"engine.{name}" for name in support.not_carried_over(own["engine"], now["engine"]["name"])}
    notes = []
    if own["checkpoint"]["mirror"] and not (stored.is_in_own_folder or "checkpoint.mirror" in keys):
        keys.add("checkpoint.mirror")
        notes += [] if now["checkpoint"]["mirror"] else ["the mirror stays with the earlier folder; this one has none"]
    for key in sorted(keys, key=len):
        _put(own, key, _get(now, key))
    expressions = {key: it for key, it in record.get("expressions", {}).items() if not _is_under(key, keys)}
    choices |= {group: hydra.runtime.choices.get(group) for group in chosen}
    files = record.get("files", {}) | _contents(layers)
    return Settled(OmegaConf.create(own), choices, files, own, expressions, notes + _notes_on_held(own, now))


def with_stored_keys(arguments: list[str]) -> list[str]:
    """Let overrides name the keys of the run that is resumed, which the config files of this command may lack."""
    typed: dict[str, Any] = {}
    for argument in (it for it in arguments if re.match(r"\+*(resume|hydra\.run\.dir|checkpoint\.mirror)=", it)):
        with contextlib.suppress(HydraException):
            override = OverridesParser.create().parse_override(argument)
            typed[override.key_or_group] = None if override.is_sweep_override() else override.value()
    run, resume, mirror = (
        typed.get(key) and str(typed[key]) for key in ("hydra.run.dir", "resume", "checkpoint.mirror")
    )
    stored = stored_settings.to_resume(resume, Path(run) if run else None, mirror, restarted=False)
    known, opened = stored.manifest.get("template", stored.manifest.get("config", {})) if stored else {}, []
    for argument in arguments:
        key = argument.lstrip("+~").partition("=")[0]
        if "." not in key or argument.startswith("-") or _get(known, key) is _ABSENT:
            opened.append(argument)
        else:
            opened += [f"++{key}=0", f"~{key}"] if argument.startswith("~") else ["++" + argument.lstrip("+")]
    return opened


def read_layers(hydra: Any) -> list[Layer]:
    """What each config file of this command has set, and last the command line."""
    return list(config_layers.read(hydra.job.config_name, list(hydra.overrides.task)))


def named_now(hydra: Any) -> set[str]:
    """What the files and overrides of this command ask for, as against a stored config."""
    return stored_settings.named_in([it.values for it in read_layers(hydra) if it.name != project.SCHEMA])


def _settings_of(stored: Stored, now: dict[str, Any]) -> dict[str, Any]:
    """As the run was given them, with `auto` still open. What a script passed as an object comes from `now`."""
    content, config = stored.manifest, stored.manifest.get("config", {})
    if "given" in content:
        settings = content["given"]["settings"]
    elif "template" in content:  # which has two settings as they came out, for eval
        trainer = content["template"]["trainer"] | {"val_batch_size": config["trainer"]["val_batch_size"]}
        settings = content["template"] | {"precision": config["precision"], "trainer": trainer}
    else:
        settings = map_texts(config, lambda text: re.sub(r"\$\{(?!oc\.env:)", r"\\${", text))
    usable = stored.usable(settings)
    return {
        key: it
        if key in settings and "'_object_'" not in repr(it) and (it or key not in _BUILT_BY_A_TARGET)
        else copy.deepcopy(now[key])
        for key, it in usable.items()
    }


def _typed(hydra: Any, layers: list[Layer]) -> tuple[set[str], set[str]]:
    """The keys that the command line sets or deletes, and the groups that it chooses."""
    keys, groups, known = set[str](), set[str](), {*hydra.runtime.choices, *map(_group_of, layers)}
    for override in OverridesParser.create().parse_overrides(list(hydra.overrides.task)):
        key, value = override.key_or_group, override.value()
        if key in known and not isinstance(value, dict):
            groups.add(key)
        else:
            keys |= set(flatten({key: value})) or {key}
    return keys, groups


def _changed_in(layer: Layer, chosen: set[str], recorded: dict[str, Any] | None) -> set[str]:
    """The keys that a config file gives now. If nothing is `recorded`, the files are taken to be as they were."""
    content = _content(layer)
    if _group_of(layer) in chosen:
        return set(content)
    if not layer.is_users or recorded is None:
        return set()
    if layer.name not in recorded:  # a group's file is then the one that the run has chosen another over
        return set() if _group_of(layer) else set(content)
    return {
        key
        for key in {*content, *recorded[layer.name]}
        if content.get(key, _ABSENT) != recorded[layer.name].get(key, _ABSENT)
    }


def _evaluated_anew(own: dict[str, Any], now: dict[str, Any], expressions: dict[str, str] | None) -> set[str]:
    """The keys whose stored values only stand in for what `now` has: a masked secret, or an interpolation's result."""

    def stands_in(key: str, text: Any) -> bool:
        if expressions is None:
            return "${" in re.sub(r"^\$\{[\w.]+\}$", "", str(text)) and _get(own, key) is not _ABSENT
        return key in expressions and expressions[key] == text

    return {key for key, it in flatten(now).items() if stands_in(key, it) or _get(own, key) == credentials.MASK}


def _notes_on_held(own: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """For a command that describes a whole run: where the run differs from that, as an earlier command had it so."""
    described = flatten(now) if now["model"] else {}
    held = {
        key: value
        for key, (was, value) in differences(now, own).items()
        if key in described and "${" not in str(was) and was != "auto"
    }
    texts = [f"{key}={value}" for key, value in credentials.scrubbed_config(held).items() if key in flatten(own)]
    return [f"the run keeps its own {listing(texts)}; to change one, give it"] if texts else []


def _contents(layers: list[Layer]) -> dict[str, dict[str, Any]]:
    return {layer.name: _content(layer) for layer in layers if layer.is_users}


def _content(layer: Layer) -> dict[str, Any]:
    """As a manifest holds it."""
    flat = flatten({key: it for key, it in layer.values.items() if key != "hydra"} | {"defaults": dict(layer.picks)})
    return json.loads(json.dumps(credentials.scrubbed_config(flat), default=str))


def _group_of(layer: Layer) -> str:
    return layer.name.rpartition("/")[0]


def _differs(group: str, before: dict[str, Any], now: dict[str, Any]) -> bool:
    """Hydra records no choice where several files of one group are chosen."""
    return now.get(group) is None or now[group] != before.get(group)


def _raw(composed: DictConfig) -> Any:
    return OmegaConf.to_container(composed)


def _is_under(key: str, keys: set[str]) -> bool:
    return any(f"{key}.".startswith(f"{it}.") for it in keys)


def _get(tree: Any, key: str) -> Any:
    def child(node: Any, name: str) -> Any:
        if isinstance(node, list):
            return node[int(name)] if name.isdigit() and int(name) < len(node) else _ABSENT
        return node.get(name, _ABSENT) if isinstance(node, dict) else _ABSENT

    return reduce(child, key.split("."), tree)


def _put(tree: Any, key: str, value: Any) -> None:
    """Set a dotted key, or remove it if the value is `_ABSENT`."""
    parent, _, name = key.rpartition(".")
    node = _get(tree, parent) if parent else tree
    if isinstance(node, list) and _get(node, name) is not _ABSENT and value is not _ABSENT:
        node[int(name)] = copy.deepcopy(value)
    elif value is _ABSENT:
        node.pop(name, None) if isinstance(node, dict) else None
    elif isinstance(node, dict):
        node[name] = copy.deepcopy(value)
    else:
        _put(tree, parent, {name: value})
