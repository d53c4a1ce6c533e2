"""Resolves a composed config, turns it into the typed `Config`, and makes every check that does not need torch."""

import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from harness import credentials
from harness.checkpoint import folder
from harness.checkpoint.remote import remote_storage
from harness.cli import data_entries, image_defaults, project
from harness.cli.hydra_values import escaped, section, unresolved
from harness.config import pointers, secrets
from harness.config.param_groups import read_rules
from harness.config.parse import flatten, parse
from harness.config.schema import Config, EvalConfig, PredictConfig
from harness.engines import support
from harness.errors import Refusal, first_line, suggest
from harness.pretrained import hub

STORED_CONFIG = {"eval": EvalConfig, "predict": PredictConfig}  # The commands that start from a checkpoint's config.
_REFERENCE = re.compile(r"\$\{[\w.]+\}")
# The arguments of a dataset that may hold a path.
_LOCATIONS = ("root", "val_root", "path", "train_path", "val_path", "tokenizer", "chat_template")


def resolve(composed: DictConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """Fill in the defaults of the `data` section of `composed`, in place, and resolve the config's interpolations.

    Paths become absolute, so that a checkpoint can be evaluated from any folder.

    Returns:
        The resolved values, and the *template*. The template has the same values, but keeps plain references such as
        `${data.root}`, so that a later override of `data.root` still reaches the keys that refer to it.

    Raises:
        Refusal: A value is missing or cannot be resolved, or a key under `data` would have no effect.
    """
    secrets.remember_secrets(composed)
    try:
        image_defaults.fill(composed)
        data_entries.complete(composed)
        for key in _path_keys(composed):
            _make_absolute(composed, key)
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise Refusal(f"{error.full_key} is not set.", f"Add {error.full_key}=VALUE.") from None
    except OmegaConfBaseException as error:
        if missing := re.search(r"Missing mandatory value: (\S+)", str(error)):
            # An interpolation refers to a missing value.
            raise Refusal(f"{missing[1]} is not set.", f"Add {missing[1]}=VALUE.") from None
        raise Refusal(f"{error.full_key}: {first_line(error)}") from None
    raw = unresolved(composed)
    _refuse_unused_data_keys(raw)
    return values, _with_references(raw, values)


def typed(command: str, values: dict[str, Any]) -> tuple[Config, EvalConfig]:
    """Return the typed config for the resolved `values`, and the further options of `eval` and `predict`.

    Raises:
        Refusal: A setting is unknown or invalid, or `command` could not run with it.
    """
    options = EvalConfig()
    if command in STORED_CONFIG:
        names = {field.name for field in fields(STORED_CONFIG[command])}
        options = parse(STORED_CONFIG[command], {key: values[key] for key in values if key in names})
        values = {key: values[key] for key in values if key not in names}
    config = parse(Config, values)
    for key in needed_targets(command, config):
        if "_target_" not in spec_at(config, key):
            group = key.partition(".")[0]
            if group == "data" and "_target_" in config.data:
                raise Refusal(
                    "data has a _target_ of its own, as for a data module.", pointers.hint_for_foreign_key("datamodule")
                )
            raise Refusal(f"{key} is not set.", f"Choose +experiment=NAME, or {group}=NAME, or give {key}._target_.")
    for key in ("callbacks", "loggers"):
        if command in STORED_CONFIG and any(getattr(config, key).values()):
            raise Refusal(f"{command} runs no {key}.", "Leave them out: the metrics are in its summary.json.")
    if isinstance(options, PredictConfig):
        _require_input_and_output(options)
    support.check(config.engine, bool(config.lora.quantize))
    if command in STORED_CONFIG and (config.engine.name == "auto" or config.trainer.auto_micro_batch):
        raise Refusal(
            "engine=auto and trainer.micro_batch_size=auto choose by the memory that training takes.",
            f"For {command}, name an engine or a size.",
        )
    for key in ("lr", "weight_decay"):
        value = config.optimizer.get(key, 0)
        if value is None and config.optimizer["_target_"] == "harness.optim.sam.SAM":
            # SAM accepts None, which means the default of the optimizer that it wraps.
            continue
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < float("inf"):
            raise Refusal(f"optimizer.{key} must be a number, at least 0, but it is {value!r}.")
    read_rules(config.param_groups)
    if config.launch.in_process and (config.launch.nproc or 1) > 1:
        raise Refusal("launch.in_process=true runs one rank.", "Set launch.nproc=1, or use +debug=single.")
    credentials.refuse_url_with_credentials(config.checkpoint.mirror, "checkpoint.mirror")
    credentials.refuse_url_with_credentials(config.resume, "resume")
    if command == "train" and config.resume not in (None, "auto") and not remote_storage.is_url(config.resume):
        folder.candidates(Path(str(config.resume)))  # This refuses a path that has no checkpoint.
    elif command in ("train", "verify") and config.init.weights and config.resume is None:
        hub.require(config.init.weights)
    return config, options


def used_by(command: str) -> list[str]:
    """Return the keys of the config sections that `command` uses, as patterns for `config.parse.matches`."""
    if command not in STORED_CONFIG:
        return [field.name for field in fields(Config) if field.name != "extra"]
    used = ["model", "task", "engine", "precision", "trainer", "init", "lora"]
    used += ["data.val", "data.val_sets", "data.test", "data.collate"]
    return [*used, "data.train"] if command == "predict" else used


def needed_targets(command: str, config: Config) -> list[str]:
    """Return the keys of `config` that must have a `_target_` for `command`."""
    keys = ["model", "task"]
    if command not in STORED_CONFIG:
        keys += ["data.train", "optimizer"]
    if command in ("train", "eval") and config.data.get("val") is not None:
        keys.append("data.val")
    return keys


def _require_input_and_output(options: PredictConfig) -> None:
    source = options.input
    has_input = "_target_" in source if isinstance(source, dict) else isinstance(source, str) and source
    if not (has_input and options.predictions):
        raise Refusal("predict needs an input, and a file to write.", "Add input=PATH predictions=OUT.csv.")
    if options.split:
        raise Refusal("predict has no use for split.", "Leave it out; eval.py writes the predictions of a split.")


def spec_at(config: Config, key: str) -> dict[str, Any]:
    """Return the section of `config` at a `key` such as `model` or `data.val`, or an empty one if there is none."""
    top, _, name = key.partition(".")
    return section(getattr(config, top), name) if name else getattr(config, top)


def _path_keys(composed: DictConfig) -> list[str]:
    """Return the dotted keys that may hold a path."""
    datasets = ["data", "data.test"]
    for group in ("data.val_sets", "data.sources"):
        entries = OmegaConf.select(composed, group)
        if isinstance(entries, DictConfig):
            datasets += [f"{group}.{name!s}" for name in entries]
    datasets = [key for key in datasets if isinstance(OmegaConf.select(composed, key), DictConfig)]
    keys = [f"{dataset}.{name}" for dataset in datasets for name in _LOCATIONS]
    return [*keys, "model.name", "task.teacher_weights", "checkpoint.mirror"]


def _make_absolute(composed: DictConfig, key: str) -> None:
    """Make the path or paths at `key` absolute. Anything that may be a URL or a name on the hub stays as it is."""
    value = OmegaConf.select(composed, key)
    if isinstance(value, ListConfig):
        for index in range(len(value)):
            _make_absolute(composed, f"{key}.{index}")
    if not isinstance(value, str) or re.match(r"\w\w+:", value):
        return
    path = os.path.expanduser(value)
    if (key == "model.name" or key.endswith(".tokenizer")) and not any(Path(path).glob("*config.json")):
        return
    is_mirror = key == "checkpoint.mirror"  # A mirror need not exist yet.
    # `hydra.job.chdir` may have changed the working folder, so look in the folder where the command started.
    if is_mirror or not os.path.exists(os.path.abspath(path)):
        path = os.path.join(project.current().start, path)
    path = os.path.abspath(path)
    is_pattern = re.search(r"[*?[]|\{\d+\.\.", value)
    if is_mirror or is_pattern or os.path.exists(path):
        OmegaConf.update(composed, key, escaped(path))


def _with_references(raw: Any, value: Any) -> Any:
    """Return the resolved `value`, with plain references such as `${data.root}` put back from the unresolved `raw`.

    A string that calls a resolver, such as `${oc.env:NAME}`, stays resolved.
    """
    if isinstance(raw, dict):
        return {key: _with_references(raw[key], value[key]) for key in raw}
    if isinstance(raw, str) and "${" in raw and "${" not in _REFERENCE.sub("", raw):
        return raw
    return escaped(value)


def _refuse_unused_data_keys(raw: dict[str, Any]) -> None:
    """Refuse a key under `data` that the harness does not read, and that no other key refers to."""
    data = section(raw, "data")
    if not isinstance(data.get("train"), dict):
        return
    interpolations = " ".join(str(value) for value in flatten(raw).values() if "${" in str(value))
    used = {"train", "val", "val_sets", "collate", "allow_change"}
    used.update(re.findall(r"(?:data\.|\$\{\.+)(\w+)", interpolations))
    test = data.get("test")
    if not (isinstance(test, dict | None) or "test" in used or str(test).startswith("${")):
        raise Refusal(
            "data.test is not a dataset.", "Give it a _target_, or what differs from data.val: data.test.root=PATH."
        )
    used.add("test")
    if data.get("val") is None:  # `data.val=null` has removed the references to keys such as `val_size`.
        used.update(key for key in map(str, data) if key.startswith("val_"))
    for key in data:
        if key not in used:
            hint = pointers.hint_for_foreign_key(f"data.{key}") or suggest(
                f"data.{key}", (f"data.{name}" for name in used)
            )
            raise Refusal(f"data.{key} would have no effect: nothing refers to it as ${{data.{key}}}.", hint)
