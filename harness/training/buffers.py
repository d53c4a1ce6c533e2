"""One value for buffers that drift apart across ranks, as BatchNorm's statistics do."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from harness.engines.base import Engine


def agreed(engine: Engine, has_seen_data: bool) -> dict[str, Tensor]:
    """Collective. Floats are averaged over the ranks that have had samples; other buffers are rank 0's."""
    world, buffers = engine.world, engine.layout.buffers
    if world.size == 1 or not buffers:
        return {name: buffer.clone() for name, buffer in buffers.items()}
    voters = max(1.0, world.all_reduce_sum([has_seen_data])[0])
    result: dict[str, Tensor] = {}
    for dtype in dict.fromkeys(buffer.dtype for buffer in buffers.values()):
        alike = {name: buffer for name, buffer in buffers.items() if buffer.dtype == dtype}
        own = torch.cat([buffer.reshape(-1) for buffer in alike.values()])
        common = own.clone()
        dist.broadcast(common.view(torch.uint8), 0)
        if dtype.is_floating_point:
            # As a mean of differences, so that buffers which are equal already stay so to the last bit.
            differences = torch.where((own != common) & has_seen_data, own - common, 0).float()
            dist.all_reduce(differences)
            common += differences / voters
        pieces = common.split([buffer.numel() for buffer in alike.values()])
        result |= {name: piece.view(buffer.shape) for (name, buffer), piece in zip(alike.items(), pieces, strict=True)}
    return result


@contextmanager
def in_agreement(engine: Engine, has_seen_data: bool) -> Iterator[None]:
    """Collective. Use the agreed values inside the block; each rank then gets its own back."""
    own = {name: buffer.clone() for name, buffer in engine.layout.buffers.items()}
    assign(engine, agreed(engine, has_seen_data))
    try:
        yield
    finally:
        assign(engine, own)


def assign(engine: Engine, values: dict[str, Tensor]) -> None:
    for name, buffer in engine.layout.buffers.items():
        if name in values:
            buffer.data.copy_(values[name])
