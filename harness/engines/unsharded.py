"""Gathering a whole, plain copy of a sharded model on each rank, for work that runs without the engine."""

from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
from torch import Tensor, nn

from harness import liveness
from harness.distributed.world import World
from harness.engines.base import Engine
from harness.engines.shards import Shard, gather_whole
from harness.engines.tree import model_of


def free_bytes(world: World) -> float:
    """Return how much more memory this rank of `world` can take on its device."""
    if world.device.type == "cpu":
        return psutil.virtual_memory().available / world.local_size
    return torch.cuda.mem_get_info(world.device)[0]


def model_bytes(engine: Engine) -> int:
    """Return the memory that `plain_model` takes for the model of `engine`."""
    return sum(param.shape.numel() * engine.dtype_of(param).itemsize for param in engine.layout.model_params)


def gather_parameters(engine: Engine, with_teachers: bool = True) -> list[Tensor]:
    """Collective. Return the whole values of each parameter of `engine`, in the dtype in which the model sees them.

    Unless `with_teachers` is true, the parameters of the task's teachers are not gathered, and are on the meta device.
    """
    engine.writeback(thoroughly=True)
    replicated = {param.index for param in engine.replicated_params}

    def whole(shard: Shard) -> Tensor:
        liveness.heartbeat()
        if shard.param.teacher and not with_teachers:
            return torch.empty(shard.shape, dtype=engine.dtype_of(shard.param), device="meta")
        values = gather_whole(shard, shard.values, engine.world)
        return values.float() if shard.param.index in replicated else engine.as_the_model_sees(shard.param, values)

    return list(map(whole, engine.shards))


@contextmanager
def plain_model(engine: Engine) -> Iterator[nn.Module]:
    """Collective. Yield a whole copy of the model of `engine`, which each rank can run alone.

    The copy's memory is freed when the context ends.
    """
    tree, _ = engine.plain_copy(gather_parameters(engine, with_teachers=False), None, {})
    try:
        yield model_of(tree)
    finally:
        for parameter in tree.parameters():  # Reference cycles may keep the modules alive for a long time.
            parameter.data = parameter.new_empty(0)
