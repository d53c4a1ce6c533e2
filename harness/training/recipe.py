"""What to train: the arguments of a Trainer, checked and brought into one form.

Each part may be given as the thing itself, as the Python API usually does, or as a `_target_` spec, as commands do.
"""

import dataclasses
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from omegaconf import OmegaConf
from torch import nn

from harness import credentials
from harness.config import param_groups, secrets, targets
from harness.config.param_groups import Rule
from harness.config.parse import differences, flatten, parse
from harness.config.schema import Config, LoraConfig, Spec
from harness.distributed.world import World
from harness.engines import support
from harness.errors import Refusal, listing, suggest
from harness.optim import schedules
from harness.training import data_sets

_TASKS = {
    "classification": "harness.tasks.classification.Classification",
    "causal_lm": "harness.tasks.causal_lm.CausalLM",
    "multilabel": "harness.tasks.multilabel.MultiLabel",
    "regression": "harness.tasks.regression.Regression",
    "segmentation": "harness.tasks.segmentation.Segmentation",
    "seq2seq": "harness.tasks.seq2seq.Seq2Seq",
    "dpo": "harness.tasks.dpo.DPO",
}
_LOGGERS = {
    "tensorboard": "harness.reporting.loggers.tensorboard.TensorBoard",
    "wandb": "harness.reporting.loggers.wandb.WandB",
    "mlflow": "harness.reporting.loggers.mlflow.MLflow",
}
_CHOSEN_BY_NAME = ("engine", "precision", "scheduler")
_DATA_KEYS = ("train", "val", "val_sets", "test", "collate", "allow_change")


@dataclass(frozen=True)
class Recipe:
    """`config` describes all of it in plain values, with an `_object_` entry for each thing given ready-made."""

    config: Config
    changed: frozenset[str]  # the dotted keys whose values are not the defaults
    given: frozenset[str]  # the dotted keys and the whole sections that were passed, whatever their values
    model: Callable[[], nn.Module] | Spec
    task: Any
    has_own_task: bool  # whether a task was named at all
    optimizer: Callable[..., torch.optim.Optimizer] | Spec
    rules: list[Rule]  # of param_groups
    scheduler: Callable[[torch.optim.Optimizer], Any] | Spec | None  # a torch scheduler
    data: dict[str, Any]
    callbacks: dict[str, Any]
    loggers: dict[str, Any]

    @property
    def is_all_specs(self) -> bool:
        """Whether `eval.py` could rebuild the model, the task and the validation data from the config."""
        parts = [self.model, self.task, *(data_sets.datasets_in(self.data).values() or [self.data.get("train")])]
        return all(map(targets.is_spec, parts)) and not callable(self.data.get("collate"))

    def changed_among(self, *keys: str) -> list[str]:
        """Those of these settings that are not at their defaults."""
        return [key for key in keys if key in self.changed]


def read_arguments(model: Any, task: Any, optimizer: Any, settings: Mapping[str, Any], has_folder: bool) -> Recipe:
    """Check a Trainer's arguments as the commands check a config."""
    if isinstance(settings.get("scheduler"), torch.optim.lr_scheduler.LRScheduler):
        raise Refusal("the scheduler must be built by the Trainer.", "Pass a function from an optimizer to one.")
    if isinstance(model, nn.Module) or isinstance(optimizer, torch.optim.Optimizer):
        raise Refusal(
            "the model and the optimizer must be built by the Trainer, which shards them as they are made.",
            "Do not pass the objects: pass functions that build them, such as lambda: Net().",
        )
    given = {"optimizer"} if optimizer else set()
    optimizer = param_groups.by_name(plain(optimizer or torch.optim.AdamW), "optimizer")
    for key, value in (("model", model), ("optimizer", optimizer)):
        if not (callable(value) or targets.is_spec(value)):
            raise Refusal(f"{key} is {value!r}.", "Pass a function that builds it, or a dict with a _target_.")
    settings = {key: os.fspath(it) if isinstance(it, os.PathLike) else plain(it) for key, it in settings.items()}
    given |= {"scheduler.custom"} if targets.is_spec(settings.get("scheduler")) else set()
    given |= set(flatten({key: it for key, it in settings.items() if key not in ("data", "callbacks", "loggers")}))
    defaults = Config().loggers if has_folder else {}
    parts = {
        "model": plain(model),
        "task": _by_name("task", plain("classification" if task is None else task), _TASKS),
        "optimizer": optimizer,
        "rules": param_groups.read_rules(groups := _as_list(settings.pop("param_groups", None))),
        "data": _data(settings.pop("data", None)),
        "callbacks": _named("callbacks", settings.pop("callbacks", None), {}, {}),
        "loggers": _named("loggers", settings.pop("loggers", None), _LOGGERS, defaults),
    }
    sections = {
        key: {"name": it} if key in _CHOSEN_BY_NAME and isinstance(it, str) else it for key, it in settings.items()
    }
    described = {key: _describe(parts[key]) for key in ("model", "task", "optimizer")}
    described |= {
        key: {name: _describe(it) for name, it in parts[key].items()} for key in ("data", "callbacks", "loggers")
    }
    described["param_groups"] = [{key: _describe(it) for key, it in group.items()} for group in groups]
    scheduler: Any = {"custom": it} if callable(it := sections.get("scheduler")) else it
    function = scheduler.get("custom") if isinstance(scheduler, Mapping) else None
    if callable(function):
        sections["scheduler"] = {**scheduler, "custom": _describe(function)}
    config = parse(Config, sections | described)
    parts["scheduler"] = function if callable(function) else config.scheduler.custom
    for key, url in (("checkpoint.mirror", config.checkpoint.mirror), ("resume", config.resume)):
        credentials.refuse_in(url, key)
    check_optimizing(config)
    support.check(config.engine)
    if config.lora.rank is None and config.lora != LoraConfig():
        raise Refusal("there are lora settings, but lora.rank is null, which turns LoRA off.", "Set lora.rank=8.")
    for key in ("model", "task", "callbacks", "loggers"):
        targets.check(getattr(config, key), key)
    changed = frozenset(differences(dataclasses.asdict(Config()), dataclasses.asdict(config)))
    return Recipe(config, changed, frozenset(given), has_own_task=task is not None, **parts)


def check_optimizing(config: Config) -> None:
    """Refuse an optimizer or a scheduler that does not import, or whose arguments do not fit."""
    targets.check(config.optimizer, "optimizer", supplied=1)
    for number, group in enumerate(config.param_groups):
        key = f"param_groups.{number}.optimizer"
        targets.check(param_groups.by_name(group.get("optimizer"), key), key, supplied=1)
    if (custom := config.scheduler.custom) is not None:
        if config.scheduler.name != "constant" or not ("_target_" in custom or "_object_" in custom):
            raise Refusal("scheduler.custom is set by the harness.", "Write scheduler._target_ and its arguments.")
        warm_up = {
            key: 0 for key in ("warmup_steps", "warmup_ratio") if "_target_" in custom and targets.accepts(custom, key)
        }
        targets.check(custom | warm_up, "scheduler", supplied=1)


def refuse_unusable_settings(recipe: Recipe, world: World, has_folder: bool, saves_on_stop: bool) -> None:
    """Refuse what this Trainer could not honour."""
    config = recipe.config
    if keys := sorted(key for key in recipe.changed if key.startswith(("verify.", "plan."))):
        raise Refusal(f"a Trainer has no use for {listing(keys)}.", "Leave it out: it is for the command of that name.")
    in_effect = {"nproc": world.local_size, "device": world.device.type, "threads": torch.get_num_threads()}
    for name, value in vars(config.launch).items():
        if f"launch.{name}" in recipe.changed and value not in (vars(world.launch)[name], in_effect.get(name)):
            raise Refusal(
                f"the ranks are running already, and not with launch.{name}={value}.", "Pass it to harness.launch."
            )
    needs_folder = {
        "resume=auto": config.resume == "auto",
        "checkpoint.mirror": config.checkpoint.mirror,
        "log.profile_steps": config.log.profile_steps,
        "the TensorBoard logger": any(it == Config().loggers["tensorboard"] for it in config.loggers.values()),
    }
    if not has_folder and (wanted := [name for name, is_set in needs_folder.items() if is_set]):
        raise Refusal(f"{wanted[0]} needs a run's folder.", "Pass folder=... to the Trainer.")
    if has_folder and saves_on_stop:
        raise Refusal("both folder and save_on_stop are given.", "Leave out save_on_stop: a stop saves in the folder.")
    has_length = config.trainer.max_steps or config.trainer.max_epochs or recipe.data.get("train") is not None
    if schedules.needs_length(config.scheduler) and not has_length:
        raise Refusal("this scheduler needs the run's length.", "Pass trainer={'max_steps': N} or {'max_epochs': N}.")


def plain(value: Any) -> Any:
    """A section of the user's own Hydra config is as good as a dict."""
    if OmegaConf.is_config(value) or type(value) is dict:
        secrets.remember_those_of(value if OmegaConf.is_config(value) else _describe(value))
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _as_list(value: Any) -> list[Any]:
    return [plain(it) for it in value] if isinstance(value, list | tuple) else [] if value is None else [value]


def _by_name(key: str, value: Any, known: Mapping[str, str]) -> Any:
    if isinstance(value, str) and value not in known:
        hint = suggest(value, known) or "Pass the object itself, or a dict with a _target_."
        raise Refusal(f"there is no {key.removesuffix('s')} called {value}.", hint)
    return {"_target_": known[value]} if isinstance(value, str) else value


def _named(key: str, given: Any, known: Mapping[str, str], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A mapping, a list or one item, as a mapping on top of `defaults`. An entry of None removes that name."""
    if not isinstance(given, Mapping) or targets.is_spec(given):
        items, given = given if isinstance(given, list | tuple) else [] if given is None else [given], {}
        for item in items:
            name = item if isinstance(item, str) else _qualified_name(item).rpartition(".")[2]
            given[name if name not in given else f"{name}_{len(given)}"] = item
    for name, value in given.items():
        if isinstance(value, Mapping) and not targets.is_spec(value):
            raise Refusal(f"{key}.{name} has no _target_.", f"Add +{key}.{name}._target_=MODULE.CLASS.")
    merged = {**defaults, **given}
    return {str(name): _by_name(key, value, known) for name, value in merged.items() if value is not None}


def _data(given: Any) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise Refusal(f"data is a {type(given).__name__}.", "Pass data={'train': ..., 'val': ...}, or give it to fit.")
    if given and not any(targets.is_spec(given.get(key)) for key in _DATA_KEYS):  # beside specs, others are variables
        for key in (key for key in given if key not in _DATA_KEYS):
            raise Refusal(f"data.{key} is not a setting.", suggest(key, _DATA_KEYS))
    data_sets.val_sets_in(given or {})
    return dict(given or {})


def _describe(value: Any) -> Any:
    """Plain values and specs as they are. Of any other object, its name, and a partial's plain arguments."""
    if targets.is_spec(value) or _is_plain(value) or (type(value) is dict and all(map(_is_plain, value.values()))):
        return value
    if type(value) is dict and any(
        it is None or targets.is_spec(it) or hasattr(it, "__len__") for it in value.values()
    ):
        return {key: _describe(it) for key, it in value.items()}
    arguments = value.keywords if isinstance(value, partial) else {}
    return {"_object_": _qualified_name(value), **{key: it for key, it in arguments.items() if _is_plain(it)}}


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple) and len(value) <= 16:
        return all(isinstance(item, str | int | float | None) for item in value)
    return isinstance(value, str | int | float | None)


def _qualified_name(value: Any) -> str:
    if targets.is_spec(value):
        return str(value["_target_"])
    named = value.func if isinstance(value, partial) else value
    named = named if hasattr(named, "__qualname__") else type(named)
    return f"{named.__module__}.{named.__qualname__}"
