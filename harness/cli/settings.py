"""From Hydra's composed config to the typed one, with every check that needs no torch."""

import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from harness import credentials
from harness.checkpoint import folder, hub, remote
from harness.cli import data_entries, image_defaults, project
from harness.config import pointers, secrets
from harness.config.param_groups import read_rules
from harness.config.parse import flatten, parse
from harness.config.schema import Config, EvalConfig, PredictConfig
from harness.engines import support
from harness.errors import Refusal, first_line, suggest

STORED_CONFIG = {"eval": EvalConfig, "predict": PredictConfig}  # the commands that start from a checkpoint's config
_REFERENCE = re.compile(r"\$\{[\w.]+\}")
_LOCATIONS = ("root", "path", "train_path", "val_path", "tokenizer", "chat_template")


def resolve(composed: DictConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """The config's values; and the same with plain references such as `${data.root}` kept.

    Paths become absolute, so that a checkpoint can be evaluated from any folder.
    """
    secrets.remember_those_of(composed)
    try:
        image_defaults.fill(composed)
        data_entries.complete(composed)
        entries = ["data", "data.test"]
        for group in ("data.val_sets", "data.sources"):
            names: Any = OmegaConf.select(composed, group)
            entries += [f"{group}.{name!s}" for name in (names if isinstance(names, DictConfig) else ())]
        entries = [it for it in entries if isinstance(OmegaConf.select(composed, it), DictConfig)]
        for key in (
            *(f"{entry}.{name}" for entry in entries for name in _LOCATIONS),
            "model.name",
            "task.teacher_weights",
            "checkpoint.mirror",
        ):
            _make_absolute(composed, key)
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except MissingMandatoryValue as error:
        raise Refusal(f"{error.full_key} is not set.", f"Add {error.full_key}=VALUE.") from None
    except OmegaConfBaseException as error:
        missing = re.search(r"Missing mandatory value: (\S+)", str(error))
        if missing:
            raise Refusal(f"{missing[1]} is not set.", f"Add {missing[1]}=VALUE.") from None
        raise Refusal(f"{error.full_key}: {first_line(error)}") from None
    raw: Any = OmegaConf.to_container(composed)
    _refuse_idle_data_keys(raw)
    return values, _with_references(raw, values)


def typed(command: str, values: dict[str, Any]) -> tuple[Config, EvalConfig]:
    """The typed config and eval.py's options, refusing what the command could not run with."""
    own = {field.name for field in fields(STORED_CONFIG[command])} if command in STORED_CONFIG else set()
    options = parse(STORED_CONFIG.get(command, EvalConfig), {key: value for key, value in values.items() if key in own})
    config = parse(Config, {key: value for key, value in values.items() if key not in own})
    for key in needed_targets(command, config):
        if "_target_" not in (spec_at(config, key) or {}):
            group = key.partition(".")[0]
            if group == "data" and "_target_" in config.data:
                raise Refusal("data has a _target_ of its own, as for a data module.", pointers.pointer("datamodule"))
            raise Refusal(f"{key} is not set.", f"Choose +experiment=NAME, or {group}=NAME, or give {key}._target_.")
    if command in STORED_CONFIG and (
        used := [key for key in ("callbacks", "loggers") if any(getattr(config, key).values())]
    ):
        raise Refusal(f"{command} runs no {used[0]}.", "Leave them out: the metrics are in its summary.json.")
    if isinstance(options, PredictConfig):
        _require_input_and_output(options)
    support.check(config.engine)
    if command in STORED_CONFIG and (config.engine.name == "auto" or config.trainer.auto_micro_batch):
        raise Refusal("auto goes by the memory that training takes.", f"For {command}, name an engine or a size.")
    for key in ("lr", "weight_decay"):
        value = config.optimizer.get(key, 0)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < float("inf"):
            raise Refusal(f"optimizer.{key} must be a number, at least 0, but it is {value!r}.")
    read_rules(config.param_groups)
    if config.launch.in_process and (config.launch.nproc or 1) > 1:
        raise Refusal("launch.in_process=true runs one rank.", "Set launch.nproc=1, or use +debug=single.")
    for key, url in (("checkpoint.mirror", config.checkpoint.mirror), ("resume", config.resume)):
        credentials.refuse_in(url, key)
    if command == "train" and config.resume not in (None, "auto") and not remote.is_url(config.resume):
        folder.candidates(Path(str(config.resume)))
    elif command in ("train", "verify") and config.init.weights and config.resume is None:
        hub.require(config.init.weights)
    return config, options


def used_by(command: str) -> list[str]:
    """The patterns of the settings that this command has a use for."""
    if command not in STORED_CONFIG:
        return [field.name for field in fields(Config) if field.name != "extra"]
    data = ["data.val", "data.val_sets", "data.test", "data.collate", *["data.train"] * (command == "predict")]
    return ["model", "task", "engine", "precision", "trainer", "init", "lora", *data]


def needed_targets(command: str, config: Config) -> list[str]:
    """The keys that must name a `_target_` for this command."""
    training = [] if command in STORED_CONFIG else ["data.train", "optimizer"]
    has_val = command in ("train", "eval") and config.data.get("val") is not None
    return ["model", "task", *training, *(["data.val"] if has_val else [])]


def _require_input_and_output(options: PredictConfig) -> None:
    source = options.input
    if not (
        options.predictions
        and ((isinstance(source, str) and source) or "_target_" in (source if isinstance(source, dict) else ()))
    ):
        raise Refusal("predict needs an input, and a file to write.", "Add input=PATH predictions=OUT.csv.")
    if options.split:
        raise Refusal("predict has no use for split.", "Leave it out; eval.py writes the predictions of a split.")


def spec_at(config: Config, key: str) -> dict[str, Any] | None:
    """The section under a key such as `data.val`, or None."""
    section, _, name = key.partition(".")
    spec = getattr(config, section).get(name) if name else getattr(config, section)
    return spec if isinstance(spec, dict) else None


def _make_absolute(composed: DictConfig, key: str) -> None:
    value = OmegaConf.select(composed, key)
    for at in range(len(value)) if isinstance(value, ListConfig) else ():
        _make_absolute(composed, f"{key}.{at}")
    is_name = key == "model.name" or key.endswith(".tokenizer")
    if isinstance(value, str) and (not is_name or any(Path(value).expanduser().glob("*config.json"))):
        located = os.path.abspath(os.path.expanduser(value))
        if key == "checkpoint.mirror" or not os.path.exists(located):  # hydra.job.chdir may have left the user's folder
            located = os.path.abspath(project.current().start / os.path.expanduser(value))
        if not re.match(r"\w\w+:", value) and (
            key == "checkpoint.mirror" or os.path.exists(located) or re.search(r"[*?[]|\{\d+\.\.", value)
        ):
            OmegaConf.update(composed, key, located.replace("${", r"\${"))


def _with_references(raw: Any, value: Any) -> Any:
    if isinstance(raw, dict):
        return {key: _with_references(raw[key], value[key]) for key in raw}
    if isinstance(raw, str) and "${" in raw and "${" not in _REFERENCE.sub("", raw):
        return raw
    return value.replace("${", r"\${") if isinstance(value, str) else value


def _refuse_idle_data_keys(raw: dict[str, Any]) -> None:
    """A key beside `train` and `val` does something only if another key refers to it."""
    data = raw["data"] if isinstance(raw.get("data"), dict) else {}
    texts = " ".join(str(value) for value in flatten(raw).values() if "${" in str(value))
    used = {
        "train",
        "val",
        "val_sets",
        "collate",
        "allow_change",
        *(["test"] if isinstance(data.get("test"), dict | None) else []),
        *re.findall(r"(?:data\.|\$\{\.+)(\w+)", texts),
    }
    for key in data if isinstance(data.get("train"), dict) else ():
        if key == "test" and key not in used and not str(data[key]).startswith("${"):
            raise Refusal(
                "data.test is not a dataset.", "Give it a _target_, or what differs from data.val: data.test.root=PATH."
            )
        if key not in used and key != "test":
            hint = pointers.pointer(f"data.{key}") or suggest(f"data.{key}", (f"data.{name}" for name in used))
            raise Refusal(f"data.{key} would have no effect: nothing refers to it as ${{data.{key}}}.", hint)
