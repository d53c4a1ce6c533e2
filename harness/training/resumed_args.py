"""Completing the arguments of a Trainer that resumes a run, from the settings in the run's checkpoint.

A resumed run keeps its stored settings, except for those that the user passes now. This module merges the two for the
Python API, and `cli/resuming.py` merges them for the commands.
"""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from harness.checkpoint import stored_settings, trust
from harness.checkpoint.stored_settings import StoredSettings
from harness.config import param_groups, secrets, targets
from harness.config.parse import map_strings
from harness.config.schema import BESIDE_A_TORCH_SCHEDULER, Config
from harness.distributed.world import World
from harness.engines import support
from harness.errors import Refusal
from harness.runs.run_folder import RunSpec
from harness.training.trainer_args import plain

_SECTIONS = ("engine", "precision", "scheduler", "trainer", "loader", "init", "lora", "extra")
_OF_A_FOLDER = ("checkpoint", "log")
_DEFAULT_OPTIMIZER = {"_object_": "torch.optim.adamw.AdamW"}


def completed(arguments: dict[str, Any], run: RunSpec | None, world: World) -> dict[str, Any]:
    """Collective. Return the Trainer's arguments, with the resumed run's value for each setting that is not passed.

    Args:
        arguments: The Trainer's `task`, `optimizer` and settings, without those that are None.
        run: The run's folder, if the Trainer has one.
        world: The job's ranks.

    Raises:
        Refusal: The run was given a Python object that is not passed again, or its settings are not trusted.
    """
    given = {key: plain(value) for key, value in arguments.items()}
    stored = _resumed_checkpoint(given, run, world)
    if stored is None or "config" not in stored.manifest:
        return arguments
    stored_config = stored.sanitized(stored.manifest["config"])
    if not stored.is_in_own_folder:
        stored_config["checkpoint"]["mirror"] = None
    taken = {
        key: _without(stored_config[key], key, given.get(key)) for key in (*_SECTIONS, *(_OF_A_FOLDER if run else ()))
    }
    taken |= {key: stored_config[key] for key in ("seed", "param_groups", "task", "optimizer") if key not in given}
    if isinstance(optimizer := param_groups.resolve_optimizer_name(given.get("optimizer"), "optimizer"), Mapping):
        given["optimizer"] = optimizer
        if optimizer.get("_target_") == stored_config["optimizer"].get("_target_"):
            taken["optimizer"] = {
                key: value for key, value in stored_config["optimizer"].items() if key not in optimizer
            }
    if taken.get("optimizer") == _DEFAULT_OPTIMIZER:
        del taken["optimizer"]
    for key, value in taken.items():
        if _holds_an_object(value):
            raise Refusal(f"the run was given an object of your own as its {key}.", "Pass it again.")
    if "data" not in given and targets.is_spec(stored_config["data"].get("train")):
        taken["data"] = stored_config["data"]
    if "callbacks" not in given:
        taken["callbacks"] = stored_config["callbacks"]
    if "loggers" not in given and run:
        taken["loggers"] = {"tensorboard": None} | stored_config["loggers"]
    taken = {key: value for key, value in taken.items() if not _holds_an_object(value)}
    stored.require_own_destinations(taken, {"loggers": Config().loggers})
    taken = {key: _resolved(value) for key, value in taken.items()}
    used = [key for key in taken if key != "extra"]
    secrets.require_present(taken, used)
    stored.require_known(taken, used, ())
    return given | {key: _joined(value, given[key]) if key in given else value for key, value in taken.items()}


def _holds_an_object(section: Any) -> bool:
    """Return whether a stored section names a Python object that the user passed, which cannot be built again."""
    return "'_object_'" in repr(section)


def _resumed_checkpoint(given: dict[str, Any], run: RunSpec | None, world: World) -> StoredSettings | None:
    """Collective. Return the settings of the checkpoint that the Trainer will resume from, or None for a new run."""
    trust.trust_all(given.get("trust") is True)
    resume = os.fspath(given["resume"]) if isinstance(given.get("resume"), str | os.PathLike) else None
    section = given.get("checkpoint")
    mirror = section["mirror"] or "" if isinstance(section, Mapping) and "mirror" in section else None
    folder, restarted = Path(run.folder) if run else None, bool(run and run.restarted) or world.attempt > 0
    if resume is None and not restarted:
        return None
    return world.broadcast_from_main(
        lambda: stored_settings.find_for_resume(resume, folder, mirror and str(mirror), restarted)
    )


def _without(stored_config: dict[str, Any], section: str, given: Any) -> dict[str, Any]:
    """Return a stored section without the keys that are `given` now, and without keys that conflict with them.

    For example, if another engine is given, the options that only the stored engine has are dropped.
    """
    given = _as_section(given)
    dropped = set(given)
    name = given.get("name")
    if section == "engine" and name in (*support.ENGINES, "auto") and name != stored_config["name"]:
        dropped.update(support.options_to_drop(stored_config, given["name"]))
    if section == "scheduler" and {"custom", "_target_"} & given.keys():
        dropped.update(stored_config.keys() - set(BESIDE_A_TORCH_SCHEDULER))
    if section == "scheduler" and "name" in given:
        dropped.add("custom")
    return {key: value for key, value in stored_config.items() if key not in dropped}


def _joined(taken: dict[str, Any], given: Any) -> Any:
    """Return the stored section `taken`, updated with the argument that is `given` now.

    If `given` cannot be read as a section, it is returned unchanged, so that the Trainer's own checks see it.
    """
    return taken | _as_section(given) if isinstance(given, str | Mapping) or callable(given) else given


def _as_section(given: Any) -> dict[str, Any]:
    """Return a Trainer's argument as a config section.

    A string becomes the section's `name`, and a function becomes a custom scheduler.
    """
    if isinstance(given, Mapping):
        return dict(given)
    if isinstance(given, str):
        return {"name": given}
    return {"custom": given} if callable(given) else {}


def _resolved(value: Any) -> Any:
    """Return a stored value with each reference to an environment variable replaced by the variable's value."""
    if "${oc.env:" not in repr(value):
        return value
    escaped = map_strings(value, lambda text: text if "${oc.env:" in text else text.replace("${", r"\${"))
    return plain(OmegaConf.create({"value": escaped}))["value"]
