"""The config of a command that resumes a run: the run's stored settings, changed only by what the user gives now.

Hydra composes a whole config for every command, but most of it is defaults, which must not overwrite the run's own
settings. So `of_a_resumed_run` starts from the stored settings, and copies over only the keys that are *given now*:

- the overrides on the command line;
- the keys of a config group whose choice differs from the run's;
- the keys that have been edited in the user's own config files since the run last read them.

To make that possible, the manifest of each checkpoint has an entry `given`, with three parts:

- `settings`: the run's settings, before the ranks resolved any `auto`;
- `files`: the content of each of the user's config files, which shows whether a file has been edited since;
- `expressions`: for each setting whose value came from a resolver, the original text, such as `${oc.env:NAME}`.

In this module, `now` is the config that Hydra has composed for this command, `settings` is the run's stored config, and
a key is a dotted path. A *layer* is what one config file, or the command line, sets; see `layers.py`.
"""

import contextlib
import copy
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from harness import credentials
from harness.checkpoint import stored_settings
from harness.checkpoint.stored_settings import StoredSettings
from harness.cli import data_entries, project
from harness.cli.hydra_values import unresolved
from harness.cli.layers import ConfigLayer, has_user_folders, read_layers
from harness.config.parse import differences, flatten, map_strings
from harness.config.schema import PER_COMMAND_KEYS
from harness.engines import support
from harness.errors import listing

# A new choice from one of these groups replaces the group's whole section.
_BUILT_BY_A_TARGET = ("model", "data", "task", "optimizer")
# A choice from these groups counts as given now even if the run made the same choice. For example, a run may choose
# `engine=fsdp2` and then override `engine.name`. Giving `engine=fsdp2` now must bring that run back to FSDP2.
_CHOSEN_BY_NAME = ("engine", "precision", "scheduler")
_ABSENT = object()  # The value of a key that a config does not have.


@dataclass
class EffectiveConfig:
    """The config that a job runs with, and what its checkpoints have to record for a later resume.

    Attributes:
        config: The config, which `settings.resolve` then completes in place.
        raw: A copy of the config as it was before `settings.resolve` completed it.
        choices: The choice from each config group.
        files: What each of the user's config files sets, by the file's name.
        expressions: The `expressions` in the resumed checkpoint's manifest, without the keys that this command sets.
        notes: Notes for the user.
    """

    config: DictConfig
    raw: dict[str, Any]
    choices: dict[str, Any]
    files: dict[str, dict[str, Any]]
    expressions: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def given(self, template: dict[str, Any]) -> dict[str, Any]:
        """Return the entry `given` for the manifest.

        `template` is the resolved config, in which plain references such as `${data.root}` are kept.
        """
        settings = copy.deepcopy(template)
        # `data.test` and `data.val_sets.NAME` may give only what differs from `data.val`. Store such an entry as the
        # user wrote it, so that a later change of `data.val` still reaches the entry.
        for key, entry in data_entries.short_forms(self.raw).items():
            put(settings, key, {name: value for name, value in _get(settings, key).items() if name in entry})
        stored = flatten(template)
        resolved = {
            key: text for key, text in flatten(self.raw).items() if "${" in str(text) and stored.get(key) != text
        }
        return {"settings": settings, "files": self.files, "expressions": self.expressions | resolved}


def of_a_fresh_run(composed: DictConfig, hydra: Any) -> EffectiveConfig:
    """Return a copy of the `composed` config, for a job that resumes nothing. `hydra` is Hydra's own config."""
    files = _user_files(read_layers(hydra)) if has_user_folders(hydra) else {}
    config = copy.deepcopy(composed)
    # A config file may set `data.augment` to the name of a preset. An override such as data.augment.hflip=0 makes Hydra
    # replace that name with a section. Put the name back as `data.augment.preset`, so that the override only adjusts
    # the preset.
    if any(override.lstrip("+").startswith("data.augment.") for override in hydra.overrides.task):
        in_files = (_get(layer.values, "data.augment") for layer in reversed(read_layers(hydra)[:-1]))
        preset = next((value for value in in_files if value is not _ABSENT), None)
        if isinstance(preset, str) and OmegaConf.select(config, "data.augment.preset") is None:
            OmegaConf.update(config, "data.augment.preset", preset, force_add=True)
    return EffectiveConfig(config, unresolved(config), dict(hydra.runtime.choices), files)


def of_a_resumed_run(composed: DictConfig, hydra: Any, stored: StoredSettings) -> EffectiveConfig:
    """Return the run's stored settings, changed by what is given now.

    Args:
        composed: The config that Hydra has composed for this command.
        hydra: Hydra's own config, which has the overrides and the groups' choices.
        stored: The checkpoint that the run resumes from.

    Raises:
        Refusal: The checkpoint is not trusted, and its settings use a resolver, or name a logger or a mirror.
    """
    now = unresolved(composed)
    settings = _stored_settings(stored, now)
    given = stored.manifest.get("given", {})
    choices = stored.manifest.get("template", {}).get("choices", {})
    layers = read_layers(hydra)

    keys, groups = _given_now(hydra, layers, choices, given.get("files"))
    keys |= _replaced_sections(keys, groups, settings, now)
    keys |= _evaluated_anew(settings, now, given.get("expressions"))
    expressions = given.get("expressions", {})
    keys -= {key for key, text in flatten(now).items() if text == expressions.get(key) and _variable_is_unset(text)}
    if "engine.name" in keys and settings["engine"]["name"] != now["engine"]["name"]:
        keys |= {f"engine.{name}" for name in support.options_to_drop(settings["engine"], now["engine"]["name"])}
    notes = []
    if settings["checkpoint"]["mirror"] and not (stored.is_in_own_folder or "checkpoint.mirror" in keys):
        keys.add("checkpoint.mirror")  # A run in a new folder must not upload over the earlier folder's mirror.
        if not now["checkpoint"]["mirror"]:
            notes.append("this run is in a new folder, so it does not use the earlier run's mirror, and has none")

    preset = _get(settings, "data.augment")
    if isinstance(preset, str) and any(key.startswith("data.augment.") for key in keys):
        settings["data"]["augment"] = {"preset": preset}
    for key in sorted(keys, key=len):  # Shorter keys first, so that a section is set before the keys in it.
        put(settings, key, _get(now, key))
    for key, text in stored.dependents_of(keys).items():
        put(settings, key, text)
    stored.require_own_destinations(settings, now)
    return EffectiveConfig(
        OmegaConf.create(settings),
        settings,
        choices | {group: hydra.runtime.choices.get(group) for group in groups},
        _files_of_the_run(layers, given.get("files"), groups),
        {key: text for key, text in expressions.items() if not _is_under(key, keys)},
        notes + _notes_on_kept_settings(settings, now),
    )


def with_stored_keys(arguments: list[str]) -> list[str]:
    """Return the command line's `arguments`, rewritten so that overrides can name the keys of the resumed run.

    This is called before Hydra composes the config. Hydra refuses to set or delete a key that this command's config
    files lack, even if the run has it. So an override that sets such a key gets the prefix `++`, and one that deletes
    such a key is preceded by an override that adds it.
    """
    values: dict[str, str | None] = {}
    for argument in arguments:
        if re.match(r"\+*(resume|hydra\.run\.dir|checkpoint\.mirror)=", argument):
            with contextlib.suppress(HydraException):  # Hydra reports a malformed override later.
                override = OverridesParser.create().parse_override(argument)
                value: Any = None if override.is_sweep_override() else override.value()
                values[override.key_or_group] = value and str(value)
    run = values.get("hydra.run.dir")
    stored = stored_settings.find_for_resume(
        values.get("resume"), Path(run) if run else None, values.get("checkpoint.mirror"), restarted=False
    )
    if stored is None:
        return arguments
    settings = stored.manifest.get("template", stored.manifest.get("config"))
    rewritten = []
    for argument in arguments:
        key = argument.lstrip("+~").partition("=")[0]
        if "." not in key or _get(settings, key) is _ABSENT:
            rewritten.append(argument)
        elif argument.startswith("~"):
            rewritten += [f"++{key}=0", f"~{key}"]
        else:
            rewritten.append("++" + argument.lstrip("+"))
    return rewritten


def named_now(hydra: Any) -> set[str]:
    """Return the names and values in this command's own config files and overrides.

    A `_target_` that the user names there may run even if the checkpoint is not trusted. `hydra` is Hydra's own config.
    """
    return stored_settings.named_in([layer.values for layer in read_layers(hydra) if layer.name != project.SCHEMA])


def _stored_settings(stored: StoredSettings, now: dict[str, Any]) -> dict[str, Any]:
    """Return the run's settings as they were given. The sections that could not be stored are taken from `now`."""
    manifest = stored.manifest
    config = manifest.get("config", {})
    if "given" in manifest:
        saved = manifest["given"]["settings"]
    elif "template" in manifest:
        # A run from the Python API has no `given`, so use its template. The template is meant for `eval`, and has
        # `precision` and `trainer.val_batch_size` already resolved. Take those two from the stored config.
        trainer = manifest["template"]["trainer"] | {"val_batch_size": config["trainer"]["val_batch_size"]}
        saved = manifest["template"] | {"precision": config["precision"], "trainer": trainer}
    else:
        # A Trainer that was given Python objects stores no template, only resolved values. In those, `${` is literal
        # text and must be escaped, unless it starts `${oc.env:`, which stands for a secret.
        saved = map_strings(config, lambda text: re.sub(r"\$\{(?!oc\.env:)", r"\\${", text))
    settings = stored.sanitized(saved)
    for key, value in settings.items():
        # If a script passed a Python object, the manifest has only the object's class name, or an empty section.
        is_object = "'_object_'" in repr(value) or (key in _BUILT_BY_A_TARGET and not value)
        if is_object or key not in saved:
            settings[key] = copy.deepcopy(now[key])
    return settings


def _given_now(
    hydra: Any, layers: list[ConfigLayer], stored_choices: dict[str, Any], stored_files: dict[str, Any] | None
) -> tuple[set[str], set[str]]:
    """Return the keys that the user sets, deletes or edits now, and the groups that the user chooses anew."""
    choices = hydra.runtime.choices

    def is_new_choice(group: str) -> bool:
        # Hydra records no choice if several files of one group are chosen.
        return choices.get(group) is None or choices[group] != stored_choices.get(group)

    keys, groups = set(PER_COMMAND_KEYS), set()
    all_groups = {*choices, *(layer.group for layer in layers)}
    for override in OverridesParser.create().parse_overrides(list(hydra.overrides.task)):
        key, value = override.key_or_group, override.value()
        if key not in all_groups or isinstance(value, dict):
            keys.update(flatten({key: value}) or [key])
        elif key in _CHOSEN_BY_NAME or is_new_choice(key):
            groups.add(key)
    # A file's defaults list may make a new choice from a group, after the loop has already visited the chosen file. A
    # second pass then picks up the keys of the chosen file.
    for _ in range(2):
        for layer in reversed(layers[:-1]):  # The last layer is the command line.
            for key in _keys_given_by(layer, groups, stored_files):
                if not key.startswith("defaults."):
                    keys.add(key)
                elif is_new_choice(group := key.removeprefix("defaults.")):
                    groups.add(group)
                    if group not in layer.choices:  # The user has removed the group from the file's defaults.
                        keys.add(group)
    return keys, groups


def _keys_given_by(layer: ConfigLayer, new_groups: set[str], stored_files: dict[str, Any] | None) -> set[str]:
    """Return the keys that one config file gives now.

    A newly chosen file gives all its keys. Any other file of the user's gives the keys that have been edited. If the
    checkpoint has no record of the files, they count as unchanged.
    """
    content = _content(layer)
    if layer.group in new_groups:
        return set(content)
    if not layer.is_users or stored_files is None:
        return set()
    if layer.name not in stored_files:
        # The run never read this file. If the file belongs to a group, the run keeps its own choice from that group,
        # and the file gives nothing. A file outside any group gives all its keys.
        return set() if layer.group else set(content)
    before = stored_files[layer.name]
    return {key for key in content | before if content.get(key, _ABSENT) != before.get(key, _ABSENT)}


def _replaced_sections(keys: set[str], groups: set[str], settings: dict[str, Any], now: dict[str, Any]) -> set[str]:
    """Return the sections that get another `_target_`. They are replaced whole, as the old arguments may not fit."""
    sections = groups.intersection(_BUILT_BY_A_TARGET)
    if "scheduler" in groups and ("_target_" in settings["scheduler"] or settings["scheduler"].get("custom")):
        sections.add("scheduler")
    for key in keys:
        if key.endswith("._target_") and _get(settings, key) != _get(now, key):
            sections.add(key.removesuffix("._target_"))
    return sections


def _evaluated_anew(settings: dict[str, Any], now: dict[str, Any], expressions: dict[str, str] | None) -> set[str]:
    """Return the keys that must take their values from `now` because they have to be evaluated again.

    That is so if the stored value is a masked secret, or if it came from an interpolation that `now` still has.
    """
    keys = set()
    for key, text in flatten(now).items():
        stored = _get(settings, key)
        if expressions is None:
            # The checkpoint has not recorded its interpolations. Assume that it had each one in `now`, apart from plain
            # references such as `${data.root}`.
            is_repeated = stored is not _ABSENT and "${" in re.sub(r"^\$\{[\w.]+\}$", "", str(text))
        else:
            is_repeated = expressions.get(key, _ABSENT) == text
        if is_repeated or stored == credentials.MASK:
            keys.add(key)
    return keys


def _variable_is_unset(text: Any) -> bool:
    """Return whether `text` is `${oc.env:NAME,DEFAULT}` and the variable NAME is unset.

    A resumed run then keeps its stored value, and does not fall back to DEFAULT.
    """
    found = re.fullmatch(r"(?:\$\{oc\.decode:)?\$\{oc\.env:(\w+),[^${}]*\}\}?", str(text))
    return found is not None and found[1] not in os.environ


def _notes_on_kept_settings(settings: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """Return a note that lists the settings in which the resumed run differs from a new run of this command."""
    if not now["model"]:  # A bare `resume=PATH` describes no run to compare with.
        return []
    in_both = flatten(now).keys() & flatten(settings).keys()
    kept = {
        key: value
        for key, (composed, value) in differences(now, settings).items()
        if key in in_both and "${" not in str(composed) and composed != "auto"
    }
    texts = [f"{key}={value}" for key, value in credentials.redact_config(kept).items()]
    return [f"the run keeps its own {listing(texts)}; to change one, give it on the command line"] if texts else []


def _user_files(layers: list[ConfigLayer]) -> dict[str, dict[str, Any]]:
    """Return the content of each of the user's own config files, by name."""
    return {layer.name: _content(layer) for layer in layers if layer.is_users}


def _files_of_the_run(
    layers: list[ConfigLayer], stored_files: dict[str, Any] | None, groups: set[str]
) -> dict[str, Any]:
    """Return the content of the user's config files that a resumed run uses, given the newly chosen `groups`.

    This command may have read another file of a group than the one that the run has chosen. That file is left out, so
    that a later edit of it does not reach the run.
    """
    if stored_files is None:
        return _user_files(layers)
    kept = {name: content for name, content in stored_files.items() if name.rpartition("/")[0] not in groups}
    return kept | _user_files([layer for layer in layers if layer.name in kept or layer.group in ("", *groups)])


def _content(layer: ConfigLayer) -> dict[str, Any]:
    """Return a file's settings as a manifest stores them: with dotted keys, and without secrets.

    Each choice in the file's defaults list is stored under the key `defaults.GROUP`.
    """
    values = {key: value for key, value in layer.values.items() if key != "hydra"}
    flat = flatten(values | {"defaults": layer.choices})
    return json.loads(json.dumps(credentials.redact_config(flat), default=str))


def _is_under(key: str, keys: set[str]) -> bool:
    """Return whether `key` is one of `keys`, or lies in a section that is."""
    return any(f"{key}.".startswith(f"{other}.") for other in keys)


def _get(tree: Any, key: str) -> Any:
    """Return the value at a dotted key of nested dicts and lists, or `_ABSENT`."""
    for name in key.split("."):
        if isinstance(tree, dict) and name in tree:
            tree = tree[name]
        elif isinstance(tree, list) and name.isdigit() and int(name) < len(tree):
            tree = tree[int(name)]
        else:
            return _ABSENT
    return tree


def put(tree: Any, key: str, value: Any) -> None:
    """Set the dotted `key` of `tree` to `value`, creating sections as needed. The value `_ABSENT` removes the key."""
    parent, _, name = key.rpartition(".")
    node = _get(tree, parent) if parent else tree
    if value is _ABSENT:
        if isinstance(node, dict):
            node.pop(name, None)
    elif isinstance(node, dict):
        node[name] = copy.deepcopy(value)
    elif _get(node, name) is not _ABSENT:  # The key names an item of a list.
        node[int(name)] = copy.deepcopy(value)
    else:
        put(tree, parent, {name: value})
