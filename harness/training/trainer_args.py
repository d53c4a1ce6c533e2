"""Checking the arguments of a Trainer, and bringing them into one form.

The model, the task, the optimizer, the datasets, the callbacks and the loggers may each be given as a Python object, as
scripts usually do. They may also be given as a *spec*, which is a dict with a `_target_`, as the commands do.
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
from harness.config.param_groups import ParamGroupRule
from harness.config.parse import differences, flatten, parse
from harness.config.schema import Config, LoraConfig, Spec
from harness.distributed.world import World
from harness.engines import support
from harness.errors import Refusal, listing, suggest
from harness.optim import schedules
from harness.training import evaluation_sets

_TASKS = {
    "classification": "harness.tasks.classification.Classification",
    "causal_lm": "harness.tasks.causal_lm.CausalLM",
    "multilabel": "harness.tasks.multilabel.MultiLabel",
    "regression": "harness.tasks.regression.Regression",
    "segmentation": "harness.tasks.segmentation.Segmentation",
    "detection": "harness.tasks.detection.Detection",
    "gan": "harness.tasks.generative.Adversarial",
    "diffusion": "harness.tasks.generative.Diffusion",
    "seq2seq": "harness.tasks.seq2seq.Seq2Seq",
    "token_classification": "harness.tasks.token_classification.TokenClassification",
    "question_answering": "harness.tasks.question_answering.QuestionAnswering",
    "speech": "harness.tasks.speech.Speech",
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
class TrainerArgs:
    """The checked arguments of a Trainer.

    Each field that is not listed below, such as `model`, holds the Trainer's argument of that name, as objects or
    specs.

    Attributes:
        config: All arguments as plain values, which checkpoints store. A Python object appears as a dict that has the
            object's qualified name under `_object_`.
        changed: The dotted keys whose values are not the defaults.
        given: The names of the settings that the caller passed, even with their default values. A name is a dotted
            key, such as "trainer.max_steps", or a section that was passed as one value, such as "engine" for
            `engine="ddp"`. The model, task, data, callbacks and loggers are not listed.
        has_own_task: Whether a task was passed.
        rules: The items of `param_groups`.
        scheduler: A function or spec that builds a torch scheduler, or None for a built-in schedule.
    """

    config: Config
    changed: frozenset[str]
    given: frozenset[str]
    model: Callable[[], nn.Module] | Spec
    task: Any
    has_own_task: bool
    optimizer: Callable[..., torch.optim.Optimizer] | Spec
    rules: list[ParamGroupRule]
    scheduler: Callable[[torch.optim.Optimizer], Any] | Spec | None
    data: dict[str, Any]
    callbacks: dict[str, Any]
    loggers: dict[str, Any]

    @property
    def is_all_specs(self) -> bool:
        """Whether `harness eval` could build the model, the task and the validation data again from the config."""
        parts = [self.model, self.task, *(evaluation_sets.datasets_in(self.data).values() or [self.data.get("train")])]
        return all(map(targets.is_spec, parts)) and not callable(self.data.get("collate"))

    def changed_among(self, *keys: str) -> list[str]:
        """Return the dotted `keys` whose values are not the defaults."""
        return [key for key in keys if key in self.changed]


def read_arguments(model: Any, task: Any, optimizer: Any, settings: Mapping[str, Any], has_folder: bool) -> TrainerArgs:
    """Check a Trainer's arguments, as the commands check a config.

    Args:
        model: The Trainer's `model`.
        task: The Trainer's `task`, or None.
        optimizer: The Trainer's `optimizer`, or None.
        settings: The Trainer's other keywords, each of which is a section of the config.
        has_folder: Whether the run has a folder, and so logs to TensorBoard by default.

    Raises:
        Refusal: An argument is malformed.
    """
    if isinstance(settings.get("scheduler"), torch.optim.lr_scheduler.LRScheduler):
        raise Refusal("the scheduler must be built by the Trainer.", "Pass a function from an optimizer to one.")
    if isinstance(model, nn.Module) or isinstance(optimizer, torch.optim.Optimizer):
        raise Refusal(
            "the model and the optimizer must be built by the Trainer, which shards them as they are made.",
            "Do not pass the objects: pass functions that build them, such as lambda: Net().",
        )
    given = {"optimizer"} if optimizer else set()
    optimizer = param_groups.resolve_optimizer_name(plain(optimizer or torch.optim.AdamW), "optimizer")
    for key, value in (("model", model), ("optimizer", optimizer)):
        if not (callable(value) or targets.is_spec(value)):
            raise Refusal(f"{key} is {value!r}.", "Pass a function that builds it, or a dict with a _target_.")
    settings = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else plain(value) for key, value in settings.items()
    }
    if targets.is_spec(settings.get("scheduler")):
        given.add("scheduler.custom")
    given |= set(
        flatten({key: value for key, value in settings.items() if key not in ("data", "callbacks", "loggers")})
    )
    defaults = Config().loggers if has_folder else {}
    groups = [plain(group) for group in _as_list(settings.pop("param_groups", None))]
    parts = {
        "model": plain(model),
        "task": _by_name("task", plain("classification" if task is None else task), _TASKS),
        "optimizer": optimizer,
        "rules": param_groups.read_rules(groups),
        "data": _data(settings.pop("data", None)),
        "callbacks": _named("callbacks", settings.pop("callbacks", None), {}, {}),
        "loggers": _named("loggers", settings.pop("loggers", None), _LOGGERS, defaults),
    }
    sections = {
        key: {"name": value} if key in _CHOSEN_BY_NAME and isinstance(value, str) else value
        for key, value in settings.items()
    }
    described = {key: _describe(parts[key]) for key in ("model", "task", "optimizer")}
    described |= {
        key: {name: _describe(entry) for name, entry in parts[key].items()} for key in ("data", "callbacks", "loggers")
    }
    described["param_groups"] = [{key: _describe(value) for key, value in group.items()} for group in groups]
    scheduler: Any = sections.get("scheduler")
    if callable(scheduler):
        scheduler = {"custom": scheduler}
    function = scheduler.get("custom") if isinstance(scheduler, Mapping) else None
    if callable(function):
        sections["scheduler"] = {**scheduler, "custom": _describe(function)}
    config = parse(Config, sections | described)
    parts["scheduler"] = function if callable(function) else config.scheduler.custom
    for key, url in (("checkpoint.mirror", config.checkpoint.mirror), ("resume", config.resume)):
        credentials.refuse_url_with_credentials(url, key)
    check_optimizing(config)
    support.check(config.engine)
    if config.lora.rank is None and config.lora != LoraConfig():
        raise Refusal("there are lora settings, but lora.rank is null, which turns LoRA off.", "Set lora.rank=8.")
    for key in ("model", "task", "callbacks", "loggers"):
        targets.check(getattr(config, key), key)
    changed = frozenset(differences(dataclasses.asdict(Config()), dataclasses.asdict(config)))
    return TrainerArgs(config, changed, frozenset(given), has_own_task=task is not None, **parts)


def check_optimizing(config: Config) -> None:
    """Refuse an optimizer or a scheduler in `config` that cannot be imported, or that does not take its arguments."""
    targets.check(config.optimizer, "optimizer", supplied=1)
    for number, group in enumerate(config.param_groups):
        key = f"param_groups.{number}.optimizer"
        targets.check(param_groups.resolve_optimizer_name(group.get("optimizer"), key), key, supplied=1)
    if (custom := config.scheduler.custom) is not None:
        if config.scheduler.name != "constant" or not ("_target_" in custom or "_object_" in custom):
            raise Refusal("scheduler.custom is set by the harness.", "Write scheduler._target_ and its arguments.")
        warm_up = {
            key: 0 for key in ("warmup_steps", "warmup_ratio") if "_target_" in custom and targets.accepts(custom, key)
        }
        targets.check(custom | warm_up, "scheduler", supplied=1)


def refuse_unusable_settings(args: TrainerArgs, world: World, has_folder: bool, saves_on_stop: bool) -> None:
    """Refuse settings that are well formed, but that this Trainer could not honour.

    Args:
        args: The Trainer's arguments.
        world: The job's ranks, which are running already.
        has_folder: Whether the Trainer was given `folder`.
        saves_on_stop: Whether the Trainer was given `save_on_stop`.
    """
    config = args.config
    if keys := sorted(key for key in args.changed if key.startswith(("verify.", "plan."))):
        raise Refusal(
            f"a Trainer has no use for {listing(keys)}.",
            "Leave out verify and plan: only `harness verify` and `harness plan` read them.",
        )
    in_effect = {"nproc": world.local_size, "device": world.device.type, "threads": torch.get_num_threads()}
    for name, value in vars(config.launch).items():
        if f"launch.{name}" in args.changed and value not in (vars(world.launch)[name], in_effect.get(name)):
            raise Refusal(
                f"the ranks are running already, and not with launch.{name}={value}.", "Pass it to harness.launch."
            )
    needs_folder = {
        "resume=auto": config.resume == "auto",
        "checkpoint.mirror": config.checkpoint.mirror,
        "log.profile_steps": config.log.profile_steps,
        "the TensorBoard logger": any(logger == Config().loggers["tensorboard"] for logger in config.loggers.values()),
    }
    if not has_folder and (wanted := [name for name, is_set in needs_folder.items() if is_set]):
        raise Refusal(f"{wanted[0]} needs a run's folder.", "Pass folder=... to the Trainer.")
    if has_folder and saves_on_stop:
        raise Refusal("both folder and save_on_stop are given.", "Leave out save_on_stop: a stop saves in the folder.")
    limits = config.trainer.max_steps, config.trainer.max_epochs, config.trainer.max_tokens
    has_length = any(limits) or args.data.get("train") is not None
    if schedules.needs_length(config.scheduler) and not has_length:
        raise Refusal("this scheduler needs the run's length.", "Pass trainer={'max_steps': N} or {'max_epochs': N}.")


def plain(value: Any) -> Any:
    """Return `value`, converted to a plain dict or list if it is an OmegaConf node.

    Any secrets in the value are recorded, so that they can be masked later.
    """
    if OmegaConf.is_config(value) or type(value) is dict:
        secrets.remember_secrets(value if OmegaConf.is_config(value) else _describe(value))
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _by_name(key: str, value: Any, known: Mapping[str, str]) -> Any:
    """Return the spec for a short name `value`, such as "tensorboard". `known` maps names to `_target_` paths.

    A value that is not a string is returned as it is.
    """
    if isinstance(value, str) and value not in known:
        hint = suggest(value, known) or "Pass the object itself, or a dict with a _target_."
        raise Refusal(f"there is no {key.removesuffix('s')} called {value}.", hint)
    return {"_target_": known[value]} if isinstance(value, str) else value


def _named(key: str, given: Any, known: Mapping[str, str], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return callbacks or loggers by name, merged over the `defaults`.

    They may be `given` as a mapping, as a list or as one item. An entry of None removes the default of that name.
    """
    if not isinstance(given, Mapping) or targets.is_spec(given):
        items, given = _as_list(given), {}
        for item in items:
            name = item if isinstance(item, str) else _qualified_name(item).rpartition(".")[2]
            given[name if name not in given else f"{name}_{len(given)}"] = item
    for name, value in given.items():
        if isinstance(value, Mapping) and not targets.is_spec(value):
            raise Refusal(f"{key}.{name} has no _target_.", f"Add +{key}.{name}._target_=MODULE.CLASS.")
    merged = {**defaults, **given}
    return {str(name): _by_name(key, value, known) for name, value in merged.items() if value is not None}


def _data(given: Any) -> dict[str, Any]:
    """Check the Trainer's `data` argument, and return it as a dict."""
    if given is not None and not isinstance(given, Mapping):
        raise Refusal(f"data is a {type(given).__name__}.", "Pass data={'train': ..., 'val': ...}, or give it to fit.")
    # Unknown keys are refused only if no dataset is a spec, since a spec may refer to such a key, as in `${data.root}`.
    if given and not any(targets.is_spec(given.get(key)) for key in _DATA_KEYS):
        for key in given:
            if key not in _DATA_KEYS:
                raise Refusal(f"data.{key} is not a setting.", suggest(key, _DATA_KEYS))
    evaluation_sets.val_sets_in(given or {})
    return dict(given or {})


def _describe(value: Any) -> Any:
    """Return a description of `value` that a config can store.

    Specs, scalars and flat lists of up to 16 items stay as they are. A dict of datasets is described item by item. Any
    other object becomes `{"_object_": NAME}`. For a `functools.partial`, that dict also has the keyword arguments that
    are plain values.
    """
    if targets.is_spec(value) or _is_plain(value) or (type(value) is dict and all(map(_is_plain, value.values()))):
        return value
    if type(value) is dict and any(
        item is None or targets.is_spec(item) or hasattr(item, "__len__") for item in value.values()
    ):
        return {key: _describe(item) for key, item in value.items()}
    arguments = value.keywords if isinstance(value, partial) else {}
    return {
        "_object_": _qualified_name(value),
        **{key: argument for key, argument in arguments.items() if _is_plain(argument)},
    }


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
