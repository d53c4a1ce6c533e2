"""The base config of `eval` and `predict`: a checkpoint's stored config, to which Hydra applies the overrides.

The base is needed before Hydra runs, so this module reads a few overrides from the command line itself.
"""

import contextlib
import dataclasses
import os
import re
import sys
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from harness.checkpoint import trust
from harness.checkpoint.remote import downloads
from harness.checkpoint.stored_settings import StoredSettings
from harness.cli import data_entries, resuming
from harness.cli.settings import STORED_CONFIG
from harness.config.parse import parse
from harness.config.schema import Config, EvalConfig
from harness.distributed import environment
from harness.errors import Refusal

# If the command line chooses one of these as `data`, then `data.val_fraction` exists even if the run's data had none.
_WITH_FRACTION = ("image_folder", "image_table", "webdataset", "text", "chat", "mask_folder", "coco")


def base_for(command: str, arguments: list[str]) -> tuple[dict[str, Any], list[str], StoredSettings | None]:
    """Return the base config of `eval` or `predict`, the arguments to pass to Hydra, and the checkpoint.

    Args:
        command: "eval" or "predict".
        arguments: The command line. If it asks for help, it need not name a checkpoint, and the base config is the
            schema's defaults.

    Raises:
        Refusal: The arguments name no checkpoint that has a usable config.
    """
    given = dict(argument.lstrip("+").split("=", 1) for argument in arguments if "=" in argument)
    option_defaults = dataclasses.asdict(STORED_CONFIG[command]())
    # `input` is left out of the base, so that an override may set it either to a path or to a section.
    option_defaults.pop("input", None)
    defaults = dataclasses.asdict(Config()) | option_defaults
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
    stored = StoredSettings(path, content)
    base = stored.sanitized(content["template"] | {"callbacks": {}, "loggers": {}}) | option_defaults
    for key, text in stored.dependents_of(given.keys()).items():
        resuming.put(base, key, text)
    # The run's launch settings suited the machine that it trained on, so they are reset. The exception is a CPU run,
    # which keeps its number of ranks if this machine has enough cores.
    base["launch"] = defaults["launch"]
    if content["device"] == "cpu" and content["world_size"] <= environment.cores() and "launch.device" not in given:
        base["launch"] |= {"device": "cpu", "nproc": content["world_size"]}
    # Turn off tensor, context and expert parallelism, whose sizes might not divide this job's number of ranks.
    base["engine"] |= {"tp_size": 1, "cp_size": 1, "ep_size": 1}
    if "engine.tp_size" not in given:
        base["engine"]["tp_plan"] = {}
    for group in given.keys() & {"engine", "precision", "model", "data", "task"}:
        # An override such as `engine.name=ddp` may have changed what the run's choice stood for.
        is_renamed = group in ("engine", "precision") and given[group] not in (base[group]["name"], "auto")
        if given[group] == content["template"]["choices"].get(group) and not is_renamed:
            # Drop an argument such as `data=text` that repeats the run's choice. Hydra would otherwise reset the
            # settings that the run had changed in that group.
            arguments = [argument for argument in arguments if argument != f"{group}={given[group]}"]
        else:  # A different choice starts from the defaults. Only `engine.wrap` is kept, since it describes the model.
            base[group] = defaults[group] | ({"wrap": base[group]["wrap"]} if group == "engine" else {})
    if any(re.fullmatch(r"data(\.(root|\w*path))?", key) for key in given):
        base["trainer"]["max_val_samples"] = None  # The run's limit was meant for its own data.
    data = content["config"]["data"]
    if "data.train_path" in given and "data.val_path" not in given:
        if not data.get("val_path"):
            note = "note: only the held-out rows of data.train_path are evaluated; for a whole file, set data.val_path."
            print(note, file=sys.stderr)
        elif _is_new_path("train_path", given, data):
            raise Refusal("the run's val_path would be evaluated, and not data.train_path.", "Set data.val_path=FILE.")
    if (
        "val_root" in data
        and "data" not in given
        and any(_is_new_path(key, given, data) for key in ("path", "val_path"))
    ):
        base["data"] |= data_entries.roots_for_new_annotations(base["data"])
    return base, _with_all_of_new_data(arguments, given, data), stored


def _with_all_of_new_data(arguments: list[str], given: dict[str, str], data: dict[str, Any]) -> list[str]:
    """Add `data.val_fraction=1` to the arguments if they name other data than the run's.

    The run has trained on no part of that data, so all of it can be evaluated.
    """
    if "data.val_fraction" in given or not ("val_fraction" in data or given.get("data") in _WITH_FRACTION):
        return arguments
    # For COCO, which is the data that has a `val_root`, another `root` only says where the same images are now.
    for key in ("path",) if "val_root" in data else ("root", "path"):
        if _is_new_path(key, given, data):
            print(
                f"note: data.{key} is not the run's own: its validation split is evaluated, or all of it if it has "
                "none. If it is the same data, moved, add the run's data.val_fraction.",
                file=sys.stderr,
            )
            no_val_path = ["data.val_path=null"] if data.get("val_path") and "data.val_path" not in given else []
            return ["data.val_fraction=1", *no_val_path, *arguments]
    return arguments


def _is_new_path(key: str, given: dict[str, str], data: dict[str, Any]) -> bool:
    """Return whether the overrides in `given` set `data.<key>` to other paths than the run's section `data` has."""
    if f"data.{key}" not in given:
        return False
    paths = [os.path.abspath(str(path)) for path in _as_list(_value(key, given[f"data.{key}"]))]
    return paths != _as_list(data.get(key))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _value(key: str, text: str) -> Any:
    """Return an override's value as Hydra would parse it, or its text if it is malformed.

    Refuse a value that would start a sweep, such as `a,b`.
    """
    with contextlib.suppress(HydraException):
        override = OverridesParser.create().parse_override(f"{key}={text}")
        if override.is_sweep_override():
            raise Refusal(f"this command takes one {key} at a time.", "Run the command once for each value.")
        return override.value()
    return text
