"""Finding the modules and parameters that a task holds, and giving them their initial values.

The task's modules are sharded together with the model, in a ModuleTree, under names that start with `task.`. A module
of the task that never trains is a *teacher*: it has no gradients or optimizer state, and checkpoints leave it out.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from harness.checkpoint.format.manifest import Manifest
from harness.compat.torch_names import module_slots, parameter_slots
from harness.compat.torchmetrics_names import is_metric
from harness.config.parse import matches
from harness.config.sections import ModelSettings
from harness.distributed.world import World
from harness.engines import registry
from harness.engines.base import Engine
from harness.engines.layout import Layout, list_parameters
from harness.engines.shards import Shard
from harness.engines.tree import ModuleTree, Teacher
from harness.errors import BlockingNote, Refusal, byte_size, listing
from harness.init import weights
from harness.init.construction import Factory
from harness.init.state_dicts import ModuleOnEngine
from harness.init.teachers import EMATeacher, build_frozen, mark_of
from harness.init.weights import PretrainedWeights
from harness.liveness import heartbeat
from harness.pretrained.description import hints_of


def show_model_to_task(
    task: Any,
    model: nn.Module,
    factory: Factory,
    config: ModelSettings,
    dtype: torch.dtype,
    stored: Manifest | None = None,
) -> list[str]:
    """Check that the task suits the model, and call the task's `expect_model` method if it has one. Return notes.

    `expect_model` also gets a function that builds a frozen copy of the model as it was when the run began. DPO uses
    that copy as its reference model.

    Args:
        task: The task object.
        model: The model, before it is sharded.
        factory: Builds the frozen copy.
        config: The run's settings.
        dtype: The dtype in which the frozen copy is kept.
        stored: The manifest of the checkpoint from which the run resumes, if any.

    Raises:
        Refusal: The task does not suit the model.
    """
    target = str(config.spec.get("_target_"))
    is_built_in = type(task).__module__.startswith("harness.")
    if target == "harness.models.hf.seq2seq" and is_built_in and type(task).__name__ != "Seq2Seq":
        raise Refusal(f"{type(model).__name__} is an encoder-decoder model.", "Use task=seq2seq.")
    notes = _notes_on_lightning(model, is_built_in)
    if target.startswith("harness.models.hf.") and {"dtype", "torch_dtype"} & config.spec.keys():
        notes.append("model.dtype has no effect; choose the number format with precision=NAME")
    if hasattr(task, "expect_model"):
        init, start = config.init, (stored or {}).get("start")
        # On a resume, the copy needs the weights that this run began with. But `init.weights` may name the folder of
        # another run, which has since saved more checkpoints. The manifest has the original `init.weights` as
        # `start["given"]`, and the checkpoint that it then resolved to as `start["source"]`. Use that checkpoint,
        # unless the user has since set `init.weights` to something else.
        if start and init.weights in (None, start["given"]):
            init = dataclasses.replace(init, weights=start["source"])
        build_copy = partial(build_frozen, factory, config.seed, init, dtype)
        notes += task.expect_model(model, build_copy, bool(init.weights))
    return notes


def _notes_on_lightning(model: nn.Module, task_is_built_in: bool) -> list[str]:
    """Return a blocking note if the model is a LightningModule that defines methods which nothing would call.

    The harness calls neither `configure_optimizers` nor `training_step`, but a user's own task may call
    `training_step`.
    """
    kind = type(model)
    lightning = next((base for base in kind.__mro__ if base.__name__ == "LightningModule"), None)
    names = ["configure_optimizers", "training_step"] if task_is_built_in else ["configure_optimizers"]
    overridden = [name for name in names if getattr(kind, name, None) not in (None, getattr(lightning, name, None))]
    if not (lightning and overridden):
        return []
    cause = f"{kind.__name__} is a LightningModule, whose {' and '.join(overridden)} would never be called."
    cure = "Move its loss to a task and its optimizer to the config, and delete those methods; see docs/tasks.md."
    return [BlockingNote(cause, cure)]


def build_module_tree(model: nn.Module, task: Any, notes: list[str]) -> nn.Module:
    """Return a ModuleTree of `model` and the modules of `task`; or the model alone, if the task needs no tree.

    The task needs a tree if it has tensors, or modules that must be switched to eval mode together with the model.
    Each EMATeacher of the task gets its copy of the model, and the task's teachers are frozen. Notes for the user are
    appended to `notes`.
    """
    for module in modules_of(task, model, [])[1].values():
        if isinstance(module, EMATeacher):
            module.follow(model)
    modules = modules_of(task, model, notes)[1]  # search again, to include the EMATeachers' copies
    if all(map(_is_stateless, modules.values())):
        return model
    tree = ModuleTree(model, modules, [])
    for param in tree.parameters():
        registry.restore_plain_parameter(param)  # the task may have been on an earlier Trainer's engine
    tree.teachers += _find_teachers(tree, notes)
    return tree


def _is_stateless(module: nn.Module) -> bool:
    """Return whether `module` is a bare container or one of torch's losses, and has no tensors of its own."""
    ignores_mode = type(module) is nn.Module or type(module).__module__ == "torch.nn.modules.loss"
    return ignores_mode and not [*module.parameters(recurse=False), *module.buffers(recurse=False)]


def modules_of(task: Any, model: nn.Module, notes: list[str]) -> tuple[nn.Module, dict[str, nn.Module]]:
    """Find the modules of `task`, which need not be a module itself.

    torchmetrics' metrics and the modules of `model` are left out. A module that cannot be sharded is left out too, and
    a note about that module is appended to `notes`.

    Returns:
        A root module that holds all of the task's modules, and a dict of the modules to shard. The dict's keys are
        paths, and its first entry is the root, as in `{"task": root, "task.teacher": teacher}`.
    """
    root = task if isinstance(task, nn.Module) else _container_of(getattr(task, "__dict__", {}))
    path = "task"
    while hasattr(model, path):
        path = "_" + path
    return root, dict(_walk(root, path, {id(module) for module in model.modules()}, notes))


def broadcast_parameters(tree: nn.Module, world: World) -> None:
    """Collective. Give the task's parameters in `tree` rank 0's values, on all ranks of `world`.

    The ranks may have different values before this call, since each rank has run the task's constructor with its own
    random generator.
    """
    if not isinstance(tree, ModuleTree) or world.size == 1:
        return
    for module in tree.task_modules.values():
        for param in module.parameters(recurse=False):
            is_meta = any(world.negotiate("share the task's parameters", param.is_meta, usual=False))
            if param.numel() and not is_meta:
                values = param.detach().to(world.device).contiguous()
                dist.broadcast(values.view(-1).view(torch.uint8), 0)
                param.data.copy_(values)
                heartbeat()


def fill_teachers(engine: Engine, ema: bool | None) -> tuple[list[str], list[PretrainedWeights]]:
    """Collective. Give the teachers on `engine` their weights, except EMATeachers, which the moving average fills.

    `ema` is `init.ema`. If a teacher is read from a checkpoint, `ema` says whether to take that checkpoint's moving
    average or its plain weights.

    Returns:
        A line of the run's start-up summary for each teacher, and the files that were read.
    """
    lines, files = [], []
    for teacher in engine.layout.teachers:
        shards = [shard for shard in engine.shards if shard.param.teacher is teacher]
        origin = "the weights that its constructor gave it"
        if teacher.follows_ema:
            origin = "the moving average"
        elif file := _fill_teacher(teacher, shards, engine, ema):
            origin = file.summary
            files.append(file)
        count = sum(shard.shape.numel() for shard in shards)
        size = byte_size(sum(shard.values.nbytes for shard in shards))
        kind = type(teacher.module).__name__
        lines.append(f"{teacher.path}: {kind}, {count:,} frozen parameters, {size} on rank 0; {origin}")
    return lines, files


def _fill_teacher(teacher: Teacher, shards: list[Shard], engine: Engine, ema: bool | None) -> PretrainedWeights | None:
    """Collective. Fill the shards of a teacher that `harness.frozen` has made. Return its weights file, if any."""
    if not (mark := mark_of(teacher.module)):
        return None
    # On the engine, the teacher's names start with its path in the task, but in the weights file they do not. So load
    # the teacher as if it were the whole model.
    alone = ModuleOnEngine(teacher.module, Layout(teacher.module, []), engine)
    by_tensor = {id(shard.param.tensor): shard for shard in shards}
    params = [param for param in alone.layout.params if id(param.tensor) in by_tensor]
    shards = [dataclasses.replace(by_tensor[id(param.tensor)], param=param) for param in params]
    cure = f"Give {teacher.path} the architecture that its weights were trained in."
    pretrained = weights.open_pretrained(alone, dataclasses.replace(mark.init, ema=ema), cure)
    head_patterns = hints_of(teacher.module).get("new", [])
    head_names = [shard.name for shard in shards if matches(shard.name, head_patterns)]
    if pretrained and (lacking := [name for name in head_names if name not in pretrained.keys]):
        cause = f"the weights of {teacher.path} lack {listing(lacking, 2)}, so its head is random, and never trains."
        engine.notes.append(BlockingNote(cause, "Name weights that have a head for these classes."))
    weights.fill(alone, shards, mark.construction, pretrained)
    mark.construction = None
    # The ddp engine may keep the teacher in a wider dtype than was asked for. Round the values to the requested dtype,
    # so that ddp gives the same results as the other engines.
    if teacher.dtype:
        for shard in shards:
            shard.values.copy_(shard.values.to(teacher.dtype))
    return pretrained


def _container_of(values: Mapping[Any, Any], depth: int = 3) -> nn.Module:
    """Return a module that holds the modules and parameters among `values`.

    Lists, tuples and dicts among `values` are searched too, down to `depth` levels of nesting.
    """
    container = nn.Module()
    for key, value in values.items():
        name = str(key).replace(".", "_")
        if isinstance(value, nn.Parameter):
            parameter_slots(container)[name] = value
        elif isinstance(value, nn.Module):
            module_slots(container)[name] = value
        elif depth and isinstance(value, list | tuple | dict):
            inner = _container_of(value if isinstance(value, dict) else dict(enumerate(value)), depth - 1)
            if module_slots(inner) or parameter_slots(inner):
                module_slots(container)[name] = inner
    return container


def _walk(module: nn.Module, path: str, seen: set[int], notes: list[str]) -> Iterator[tuple[str, nn.Module]]:
    """Yield the module and its shardable descendants, with their paths. Those whose ids are in `seen` are skipped."""
    seen.add(id(module))
    yield path, module
    for name, child in module.named_children():
        if id(child) in seen or is_metric(child):
            continue
        if _is_unshardable(child):
            notes.append(
                f"{path}.{name} is scripted, quantised or lazy, so it is used as it is, and not sharded or saved"
            )
        else:
            yield from _walk(child, f"{path}.{name}", seen, notes)


def _is_container(module: nn.Module) -> bool:
    """Return whether the module has no `forward`, and so only holds other modules or parameters."""
    return type(module).forward is nn.Module.forward


def _is_unshardable(module: nn.Module) -> bool:
    """Return whether the module is scripted, or has lazy, non-float or fp64 parameters."""
    return isinstance(module, torch.jit.ScriptModule) or any(
        isinstance(param, nn.UninitializedParameter) or not param.is_floating_point() or param.dtype == torch.float64
        for param in module.parameters(recurse=not _is_container(module))
    )


def _find_teachers(tree: ModuleTree, notes: list[str]) -> list[Teacher]:
    """Find the task's teachers, freeze them, and return them.

    The teachers are the EMATeachers' copies of the model, and the outermost modules that are frozen or in eval mode. A
    module that shares a parameter with any module outside it is not a teacher.
    """
    names_of = {id(param.tensor): param.names for param in list_parameters(tree)}
    teachers: list[Teacher] = []
    for path, module in list(tree.task_modules.items())[1:]:  # the first is the task itself
        if isinstance(module, EMATeacher):
            teachers.append(Teacher(f"{path}.copy", module.copy, follows_ema=True))
            continue
        if any(f"{path}.".startswith(f"{teacher.path}.") for teacher in teachers):
            continue
        descendants = list(module.modules())[1:]
        if _is_container(module) and any(isinstance(inner, EMATeacher) or mark_of(inner) for inner in descendants):
            continue  # take the teachers inside this container one by one, since each has its own source of weights
        params = [param for param in module.parameters() if id(param) in names_of]
        is_shared = any(not name.startswith(f"{path}.") for param in params for name in names_of[id(param)])
        trains = any(param.requires_grad for param in params)
        if not params or is_shared or (trains and module.training):
            continue
        if trains:
            notes.append(f"{path} is in eval mode, so it is frozen; to train it, call its train() in the constructor")
        mark = mark_of(module)
        teachers.append(Teacher(path, module.requires_grad_(False), mark.dtype if mark else None))
    return teachers
