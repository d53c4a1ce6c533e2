"""An unsharded copy of a model that an engine has taken over, which can be run without any effect on the original."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat.autograd_names import copy_on_write
from harness.engines import plain_state
from harness.engines.base import Engine
from harness.engines.shards import gather_whole
from harness.pulse import heartbeat
from harness.tasks.task import TaskAdapter


def gather_parameters(engine: Engine) -> list[Tensor]:
    """Collective. Each parameter's whole values, in the type in which the model sees them."""
    engine.settle(thoroughly=True)
    kept = {param.index for param in engine.kept_whole}
    dtypes = [torch.float32 if param.index in kept else engine.dtype_of(param) for param in engine.layout.params]
    return [
        gather_whole(it, it.values, engine.world).to(dtype) for it, dtype in zip(engine.shards, dtypes, strict=True)
    ]


def copy_with_task(
    engine: Engine, values: list[Tensor], task: TaskAdapter, trainer: Any
) -> tuple[nn.Module, TaskAdapter]:
    """The copies have these `values`, and none of the engine's checkpointing or compilation. They share the trainer."""
    memo: dict[int, Any] = {id(trainer): trainer}
    memo |= {id(buffer): copy_on_write(buffer.detach()) for buffer in engine.tree.buffers()}
    memo |= task.shared_parts()
    model, task = engine.plain_copy(values, task, memo)
    for unit in engine.layout.units:
        memo.get(id(unit.module), model).register_forward_hook(lambda *_: heartbeat())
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
