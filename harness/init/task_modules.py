"""Finding the modules and parameters that a task holds, and giving them their first values."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from harness.checkpoint.manifest import Manifest
from harness.compat.torch_names import module_slots, parameter_slots
from harness.compat.torchmetrics_names import is_metric
from harness.config.schema import Config
from harness.distributed.world import World
from harness.engines import registry
from harness.engines.base import Engine
from harness.engines.layout import Layout
from harness.engines.tree import Teacher, Tree
from harness.errors import Refusal, byte_size
from harness.init import weights
from harness.init.construction import Factory
from harness.init.state_dicts import Part
from harness.init.teachers import EMATeacher, Mark, mark_of, starting_model
from harness.init.weights import Pretrained
from harness.pulse import heartbeat, phase


def introduce(
    task: Any, model: nn.Module, factory: Factory, config: Config, dtype: torch.dtype, stored: Manifest | None = None
) -> list[str]:
    """Let a built-in task see the model, and make a frozen copy of it as the run began. Returns notes."""
    init, start, target = config.init, (stored or {}).get("start"), config.model.get("_target_")
    if start and init.weights in (None, start["given"]):  # that may be a run which has gone on since
        init = dataclasses.replace(init, weights=start["source"])
    is_ours = type(task).__module__.startswith("harness.")
    if target == "harness.models.hf.seq2seq" and is_ours and type(task).__name__ != "Seq2Seq":
        raise Refusal(f"{type(model).__name__} is an encoder-decoder model.", "Use task=seq2seq.")
    notes = []
    if str(target).startswith("harness.models.hf.") and {"dtype", "torch_dtype"} & config.model.keys():
        notes.append("model.dtype has no effect; choose the number format with precision=NAME")
    copy = partial(starting_model, factory, config.seed, init, dtype)
    return notes + (task.expect_model(model, copy, bool(init.weights)) if hasattr(task, "expect_model") else [])


def join(model: nn.Module, task: Any, notes: list[str]) -> nn.Module:
    """The tree of the model and the task's modules; or the model alone, if the task has no tensors."""
    for follower in [it for it in modules_of(task, model, [])[1].values() if isinstance(it, EMATeacher)]:
        follower.follow(model)
    modules = modules_of(task, model, notes)[1]
    if not any([*it.parameters(recurse=False), *it.buffers(recurse=False)] for it in modules.values()):
        return model
    tree = Tree(model, modules, [])
    for parameter in tree.parameters():
        registry.take_back(parameter)
    tree.teachers += _teachers(tree, notes)
    return tree


def modules_of(task: Any, model: nn.Module, notes: list[str]) -> tuple[nn.Module, dict[str, nn.Module]]:
    """A module that holds all of the task's; and those of them that an engine is to take over, by name."""
    root, path = task if isinstance(task, nn.Module) else _holder(getattr(task, "__dict__", {})), "task"
    while hasattr(model, path):
        path = "_" + path
    return root, dict(_walk(root, path, {id(it) for it in model.modules()}, notes))


def take_rank_zeros_values(tree: nn.Module, world: World) -> None:
    """Collective. A task that the user has built drew its parameters from each rank's own generator."""
    modules = tree.task_modules.values() if isinstance(tree, Tree) and world.size > 1 else ()
    for parameter in (it for module in modules for it in module.parameters(recurse=False)):
        if not any(world.poll("share the task's parameters", parameter.is_meta, usual=False)) and parameter.numel():
            values = parameter.detach().to(world.device).contiguous()
            dist.broadcast(values.view(-1).view(torch.uint8), 0)
            parameter.data.copy_(values)
            heartbeat()


def fill_teachers(engine: Engine, left_on_meta: set[str]) -> tuple[list[str], list[Pretrained]]:
    """Collective. Give each its weights. Returns a start-up line for each, and the files that were read."""
    lines, files = [], []
    for teacher in engine.layout.teachers:
        own = {id(it.param.tensor): it for it in engine.shards if it.param.teacher is teacher}
        count, nbytes = sum(it.shape.numel() for it in own.values()), sum(it.values.nbytes for it in own.values())
        origin = "the moving average" if teacher.follows_ema else "the weights that its constructor gave it"
        if not teacher.follows_ema and (file := _fill(teacher, own, engine, left_on_meta)):
            origin = file.summary
            files.append(file)
        kind = type(teacher.module).__name__
        lines.append(f"{teacher.path}: {kind}, {count:,} frozen parameters, {byte_size(nbytes)} on rank 0; {origin}")
    return lines, files


def _fill(teacher: Teacher, own: dict[int, Any], engine: Engine, left_on_meta: set[str]) -> Pretrained | None:
    """Under the names that the teacher has by itself, which are those of its weights file."""
    part, mark = Part(teacher.module, Layout(teacher.module, []), engine), mark_of(teacher.module)
    for shard in (it for it in own.values() if it.name in left_on_meta):
        shard.values.fill_(torch.nan)  # so that require_sound names it, if nothing fills it
    shards = [dataclasses.replace(own[id(it.tensor)], param=it) for it in part.layout.params if id(it.tensor) in own]
    cure = f"Give {teacher.path} the architecture that its weights were trained in."
    pretrained = weights.open_pretrained(part, mark.init, cure) if mark else None
    if mark and mark.construction:
        mark.construction.fill([it for it in shards if not pretrained or it.name not in pretrained.keys], engine.world)
        mark.construction = None
    if pretrained:
        with phase("load"):
            pretrained.load(shards, part.layout, engine.world.device)
            pretrained.load_added(part, shards)
    for shard in shards if teacher.dtype else ():  # ddp may keep it in a wider type, and must give the same answer
        shard.values.copy_(shard.values.to(teacher.dtype))
    return pretrained


def _holder(values: Mapping[Any, Any], depth: int = 3) -> nn.Module:
    """A module that lists the modules and parameters among these values, and in their lists and dicts."""
    holder = nn.Module()
    for key, value in values.items():
        name = str(key).replace(".", "_")
        if isinstance(value, nn.Parameter):
            parameter_slots(holder)[name] = value
        elif isinstance(value, nn.Module):
            module_slots(holder)[name] = value
        elif depth and isinstance(value, list | tuple | dict):
            inner = _holder(value if isinstance(value, dict) else dict(enumerate(value)), depth - 1)
            if module_slots(inner) or parameter_slots(inner):
                module_slots(holder)[name] = inner
    return holder


def _walk(module: nn.Module, path: str, seen: set[int], notes: list[str]) -> Iterator[tuple[str, nn.Module]]:
    seen.add(id(module))
    yield path, module
    for name, child in module.named_children():
        if id(child) in seen or is_metric(child):
            continue
        if _is_unshardable(child):
            notes.append(f"{path}.{name} is scripted, quantised or lazy, so it is not sharded, moved, trained or saved")
        else:
            yield from _walk(child, f"{path}.{name}", seen, notes)


def _is_unshardable(module: nn.Module) -> bool:
    def is_odd(it: nn.Parameter) -> bool:
        return isinstance(it, nn.UninitializedParameter) or not it.is_floating_point() or it.dtype == torch.float64

    is_container = type(module).forward is nn.Module.forward
    return isinstance(module, torch.jit.ScriptModule) or any(map(is_odd, module.parameters(recurse=not is_container)))


def _teachers(tree: Tree, notes: list[str]) -> list[Teacher]:
    """The outermost modules that are frozen or in eval mode, and share no parameter with anything else."""
    names: dict[int, list[str]] = {}
    for name, parameter in tree.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    found: list[Teacher] = []
    for path, module in list(tree.task_modules.items())[1:]:
        if isinstance(module, EMATeacher):
            found.append(Teacher(f"{path}.copy", module.copy, follows_ema=True))
        parameters = [it for it in module.parameters() if id(it) in names]
        is_inside = any(f"{path}.".startswith(f"{it.path}.") for it in found) or isinstance(module, EMATeacher)
        is_separate = all(name.startswith(f"{path}.") for it in parameters for name in names[id(it)])
        is_container = type(module).forward is nn.Module.forward and any(
            isinstance(it, EMATeacher) or mark_of(it) for it in list(module.modules())[1:]
        )
        trains = any(it.requires_grad for it in parameters)
        if is_inside or is_container or not (parameters and is_separate) or (trains and module.training):
            continue
        if trains:
            notes.append(f"{path} is in eval mode, so it is frozen; to train it, call its train() in the constructor")
        found.append(Teacher(path, module.requires_grad_(False), (mark_of(module) or Mark()).dtype))
    return found
