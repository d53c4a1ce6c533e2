"""A checkpoint's stored config as the base on which the overrides of `eval` and `predict` apply."""

import contextlib
import dataclasses
import os
import re
import sys
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf

from harness.checkpoint import downloads, trust
from harness.checkpoint.stored_settings import Stored
from harness.cli import project
from harness.cli.settings import STORED_CONFIG
from harness.config.parse import parse
from harness.config.schema import Config, EvalConfig
from harness.distributed import environment
from harness.errors import Refusal

_WITH_FRACTION = ("image_folder", "image_table", "webdataset", "text", "chat")


def base_for(command: str, arguments: list[str]) -> tuple[dict[str, Any], list[str], Stored | None]:
    """The base config; the arguments, less those that choose again what the run had chosen; and the checkpoint."""
    given = dict(argument.lstrip("+").split("=", 1) for argument in arguments if "=" in argument)
    own = {key: it for key, it in dataclasses.asdict(STORED_CONFIG[command]()).items() if key != "input"}
    defaults = dataclasses.asdict(Config()) | own
    if {"-h", "--help", "--hydra-help"} & set(arguments):
        return defaults, arguments, None
    if not given.get("checkpoint"):
        raise Refusal(
            "there is nothing to evaluate." if command == "eval" else "there is no model to predict with.",
            "Add checkpoint=PATH, where PATH is a checkpoint or a run folder.",
        )
    options = parse(EvalConfig, {key: _value(key, given[key]) for key in ("checkpoint", "which") if key in given})
    path, content = downloads.manifest_at(options.checkpoint, options.which)
    if "template" not in content:
        raise Refusal(
            f"{path} was saved through the Python API, with no config.", "Use Trainer.load and Trainer.validate."
        )
    trust.trust_all(_value("trust", given.get("trust", "false")) is True)
    stored, choices = Stored(path, content), content["template"]["choices"]
    base = stored.usable(content["template"] | {"callbacks": {}, "loggers": {}})
    # The run's own launch settings belong to the machine that it ran on.
    fits = content["device"] == "cpu" and content["world_size"] <= environment.cores()
    on_cpu = {"device": "cpu", "nproc": content["world_size"]} if fits and "launch.device" not in given else {}
    base |= {"launch": defaults["launch"] | on_cpu}
    base |= own
    _add_new_data_keys(base["data"], choices.get("data"))
    for group in ("engine", "precision", "model", "data", "task"):
        if group in given and given[group] == choices.get(group):
            arguments = [argument for argument in arguments if argument != f"{group}={given[group]}"]
        elif group in given:
            base[group] = defaults[group] | ({"wrap": base[group]["wrap"]} if group == "engine" else {})
    if any(re.fullmatch(r"data(\.(root|\w*path))?", key) for key in given):
        base["trainer"] = base["trainer"] | {"max_val_samples": None}
    if "data.train_path" in given and "data.val_path" not in given:
        print(
            "note: data.train_path gives only its held-out rows; to evaluate a file, set data.val_path.",
            file=sys.stderr,
        )
    return base, _whole_of_other_data(arguments, given, content["config"]["data"]), stored


def _add_new_data_keys(data: dict[str, Any], choice: str | None) -> None:
    """Let the settings that a shipped data config has gained since the run be set. Left open, they are as the run's."""
    shipped = project.SHIPPED / "data" / f"{choice}.yaml"
    present: Any = OmegaConf.to_container(OmegaConf.load(shipped)) if shipped.is_file() else {}
    for split in ("train", "val"):
        if isinstance(data.get(split), dict) and data[split].get("_target_") == present.get(split, {}).get("_target_"):
            for key in (key for key in present.get(split, ()) if key not in data[split] and key in present):
                data.setdefault(key, present[key])
                data[split][key] = present[split][key]


def _whole_of_other_data(arguments: list[str], given: dict[str, str], data: dict[str, Any]) -> list[str]:
    """Other data has no part that training saw, so none of it is held back."""
    for key in ("root", "path") if "data.val_fraction" not in given else ():
        if f"data.{key}" not in given or not ("val_fraction" in data or given.get("data") in _WITH_FRACTION):
            continue
        places = [it if isinstance(it, list) else [it] for it in (_value(key, given[f"data.{key}"]), data.get(key))]
        if [os.path.abspath(str(it)) for it in places[0]] != places[1]:
            print(
                f"note: data.{key} is not the run's own: its validation split is evaluated, or all of it if it has "
                "none. If it is the same data, moved, add the run's data.val_fraction.",
                file=sys.stderr,
            )
            own_val = ["data.val_path=null"] if data.get("val_path") and "data.val_path" not in given else []
            return ["data.val_fraction=1", *own_val, *arguments]
    return arguments


def _value(key: str, text: str) -> Any:
    with contextlib.suppress(HydraException):
        override = OverridesParser.create().parse_override(f"{key}={text}")
        if override.is_sweep_override():
            raise Refusal(f"eval takes one {key} at a time.", "Call it once for each.")
        return override.value()
    return text
