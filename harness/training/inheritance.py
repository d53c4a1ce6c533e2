"""The arguments of a Trainer that resumes a run: the run's own settings, with only what is passed now changed."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from harness.checkpoint import stored_settings, trust
from harness.checkpoint.stored_settings import Stored
from harness.config import param_groups, targets
from harness.config.parse import map_texts
from harness.distributed.world import World
from harness.engines import support
from harness.errors import Refusal
from harness.training.recipe import plain
from harness.training.run_folder import RunSpec

_SECTIONS = ("engine", "precision", "scheduler", "trainer", "loader", "init", "lora", "extra")
_OF_A_FOLDER = ("checkpoint", "log")
_WARM_UP = ("warmup_steps", "warmup_ratio", "interval")
_DEFAULT_OPTIMIZER = {"_object_": "torch.optim.adamw.AdamW"}


def completed(arguments: dict[str, Any], run: RunSpec | None, world: World) -> dict[str, Any]:
    """Collective. `arguments` has the Trainer's `task`, `optimizer` and settings, less those that are None."""
    given = {key: plain(it) for key, it in arguments.items()}
    stored = _resumed_checkpoint(given, run, world)
    if stored is None or "config" not in stored.manifest:
        return arguments
    own = stored.usable(stored.manifest["config"])
    if not stored.is_in_own_folder:
        own["checkpoint"]["mirror"] = None
    taken = {key: _without(own[key], key, given.get(key)) for key in (*_SECTIONS, *(_OF_A_FOLDER if run else ()))}
    taken |= {key: own[key] for key in ("seed", "param_groups", "task", "optimizer") if key not in given}
    if isinstance(optimizer := param_groups.by_name(given.get("optimizer"), "optimizer"), Mapping):
        given["optimizer"] = optimizer
        if optimizer.get("_target_") == own["optimizer"].get("_target_"):
            taken["optimizer"] = {key: it for key, it in own["optimizer"].items() if key not in optimizer}
    if taken.get("optimizer") == _DEFAULT_OPTIMIZER:
        del taken["optimizer"]
    for key in (key for key, it in taken.items() if "'_object_'" in repr(it)):
        raise Refusal(f"the run was given an object of your own as its {key}.", "Pass it again.")
    for key in (key for key in ("data", "callbacks", *(["loggers"] if run else [])) if key not in given):
        if "'_object_'" not in repr(own[key]) and (key != "data" or targets.is_spec(own[key].get("train"))):
            taken[key] = own[key] | ({} if key != "loggers" or "tensorboard" in own[key] else {"tensorboard": None})
    taken = {key: _resolved(it) for key, it in taken.items()}
    stored.require_fit_for_use(taken, [key for key in taken if key != "extra"], ())
    return given | {key: _joined(it, given[key]) if key in given else it for key, it in taken.items()}


def _resumed_checkpoint(given: dict[str, Any], run: RunSpec | None, world: World) -> Stored | None:
    trust.trust_all(given.get("trust") is True)
    resume = os.fspath(it) if isinstance(it := given.get("resume"), str | os.PathLike) else None
    mirror = it.get("mirror") if isinstance(it := given.get("checkpoint"), Mapping) else None
    folder, restarted = Path(run.folder) if run else None, bool(run and run.restarted) or world.attempt > 0
    if resume is None and not restarted:
        return None
    return world.broadcast_from_main(
        lambda: stored_settings.to_resume(resume, folder, mirror and str(mirror), restarted)
    )


def _without(own: dict[str, Any], section: str, given: Any) -> dict[str, Any]:
    """A stored section, less what is given now and what does not go with that."""
    given = _as_section(given)
    dropped = set(given)
    if section == "engine" and given.get("name") in (*support.ENGINES, "auto") and given["name"] != own["name"]:
        dropped.update(support.not_carried_over(own, given["name"]))
    if section == "scheduler" and {"custom", "_target_"} & given.keys():
        dropped.update(own.keys() - set(_WARM_UP))
    if section == "scheduler" and "name" in given:
        dropped.add("custom")
    return {key: it for key, it in own.items() if key not in dropped}


def _joined(taken: dict[str, Any], given: Any) -> Any:
    """A value that is no section is passed on as it is, for the usual error."""
    return taken | _as_section(given) if isinstance(given, str | Mapping) or callable(given) else given


def _as_section(given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return dict(given)
    return {"name": given} if isinstance(given, str) else {"custom": given} if callable(given) else {}


def _resolved(value: Any) -> Any:
    """With the environment's values in place of the references to them."""
    if "${oc.env:" not in repr(value):
        return value
    escaped = map_texts(value, lambda text: text if "${oc.env:" in text else text.replace("${", r"\${"))
    return plain(OmegaConf.create({"value": escaped}))["value"]
