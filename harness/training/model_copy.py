"""An unsharded copy of a model that an engine has taken over, which can be run without any effect on the original."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat.autograd_names import adopt_hooks, copy_on_write, no_torch_function
from harness.compat.deep_copies import deep_copy
from harness.compat.torch_names import parameter_slots
from harness.engines import gradient_hooks, plain_state
from harness.engines.base import Engine
from harness.engines.shards import gather_whole
from harness.pulse import heartbeat
from harness.tasks.task import TaskAdapter


def gather_parameters(engine: Engine) -> list[Tensor]:
    """Collective. Each parameter's whole values, in the type in which the model sees them."""
    engine.settle(thoroughly=True)
    return [
        gather_whole(shard, shard.values, engine.world).to(torch.float32 if it in engine.changes.kept else it.dtype)
        for shard, it in zip(engine.shards, engine.bindings, strict=True)
    ]


def copy_with_task(
    engine: Engine, values: list[Tensor], task: TaskAdapter, trainer: Any
) -> tuple[nn.Module, TaskAdapter]:
    """The copies have these `values`, and none of the engine's checkpointing or compilation. They share the trainer."""
    memo: dict[int, Any] = {id(trainer): trainer}
    memo |= {id(buffer): copy_on_write(buffer.detach()) for buffer in engine.tree.buffers()}
    memo |= task.shared_parts()
    memo |= {id(it.parameter): it.plain_parameter(tensor) for it, tensor in zip(engine.bindings, values, strict=True)}
    for binding in engine.bindings:
        twin = memo[id(binding.parameter)]
        for view in binding.views:
            base, start = twin if view.requires_grad else twin.data, view.storage_offset()
            memo[id(view)] = base.as_strided(view.shape, view.stride(), start)
    with torch.no_grad():
        model, task = deep_copy((engine.tree, task), memo)
    for unit in engine.layout.units:
        memo.get(id(unit.module), model).register_forward_hook(lambda *_: heartbeat())
    for binding in engine.bindings:
        twin = memo[id(binding.parameter)]
        for path, _, attribute in (name.rpartition(".") for name in binding.info.names):
            parameter_slots(model.get_submodule(path))[attribute] = twin  # TorchScript makes copies of its own
        vars(twin).update(deep_copy(dict(vars(twin)), memo))
        with no_torch_function():
            adopt_hooks(twin, deep_copy(gradient_hooks.users_tables(binding.parameter), memo))
    return model, task


class Globals:
    """The variables of the user's own classes of these objects, and of the files that define those."""

    def __init__(self, *objects: Any) -> None:
        classes = {kind for it in objects for kind in type(it).__mro__ if plain_state.is_users_class(kind)}
        self._holders = [*classes, *{sys.modules[kind.__module__] for kind in classes}]
        generators = (value for _, _, value in self._variables() if isinstance(value, plain_state.GENERATORS))
        self._rewind = list(map(plain_state.remember, generators))

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undo what the block does to them. In it, random generators start from where they were at construction."""
        saved = [(holder, name, value, plain_state.remember(value)) for holder, name, value in self._variables()]
        for rewind in self._rewind:
            rewind()
        try:
            yield
        finally:
            for holder, name, value, put_back in saved:
                if vars(holder).get(name) is not value:
                    setattr(holder, name, value)
                put_back()

    def _variables(self) -> list[tuple[Any, str, Any]]:
        return [
            (it, name, value) for it in self._holders for name, value in vars(it).items() if not name.startswith("__")
        ]
