"""The one thing that every engine exposes: this rank's region of each parameter, and its values."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from harness.distributed.world import World
from harness.engines.boxes import Region
from harness.engines.layout import ParamInfo

_ALIGNMENT = 8  # elements, which are 16 bytes in half precision


@dataclass(frozen=True)
class Shard:
    """This rank's region of one parameter, perhaps empty. `values` is a flat view of the fp32 master weights."""

    param: ParamInfo
    region: Region
    values: Tensor
    replica_index: int = 0  # under DDP or hybrid sharding, which of the ranks with this same region this one is
    replica_count: int = 1

    @property
    def name(self) -> str:
        """The parameter's name."""
        return self.param.name

    @property
    def shape(self) -> torch.Size:
        """The shape of the whole parameter."""
        return self.param.shape

    @cached_property
    def owned_slice(self) -> slice:
        """The part of `values` that this rank saves and counts. Over all ranks, these cover the parameter once."""
        count = self.values.numel()
        return slice(
            count * self.replica_index // self.replica_count, count * (self.replica_index + 1) // self.replica_count
        )

    @cached_property
    def owned_region(self) -> Region:
        """The region of that part."""
        return self.region.narrow(self.owned_slice.start, self.owned_slice.stop)


@dataclass(frozen=True)
class ParamSlice:
    """`length` elements of a parameter, from `start`, which lie at `offset` in a block."""

    param: ParamInfo
    start: int
    offset: int
    length: int

    @property
    def region(self) -> Region:
        """Those elements, as boxes of the parameter."""
        return Region.of_range(self.param.shape, self.start, self.start + self.length)


@dataclass(frozen=True)
class FlatBuffer:
    """A flat tensor that an engine keeps on this rank: a shard of one parameter, or of several flattened together.

    `take_gradient` returns its reduced gradient, if it has one, and leaves the engine with none.
    """

    values: Tensor
    slices: list[ParamSlice]
    take_gradient: Callable[[], Tensor | None]


def list_shards(params: list[ParamInfo], buffers: list[FlatBuffer], group_size: int, world: World) -> list[Shard]:
    """This rank's shard of each parameter. One with no elements is in no buffer, as no library takes it."""
    replica = world.rank // group_size, world.size // group_size
    shards = {
        part.param.index: Shard(part.param, part.region, buffer.values.narrow(0, part.offset, part.length), *replica)
        for buffer in buffers
        for part in buffer.slices
    }
    empty = torch.empty(0, device=buffers[0].values.device)
    return [shards.get(param.index) or Shard(param, Region.whole(param.shape), empty, *replica) for param in params]


def aligned(count: int) -> int:
    """The room that so many elements get in a flat tensor, as inductor wants each weight at a multiple of 16 bytes."""
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def aligned_offsets(counts: Iterable[int]) -> list[int]:
    """Where tensors of so many elements start in a flat tensor, and then its length."""
    return list(itertools.accumulate(map(aligned, counts), initial=0))


def slices_of_flat(params: list[ParamInfo], first: int, count: int, pads: bool = False) -> list[ParamSlice]:
    """What falls in `count` elements, from `first`, of these parameters laid end to end; if it `pads`, aligned."""
    slices, position = [], 0
    for param in params:
        size = param.shape.numel()
        start = min(max(first - position, 0), size)
        stop = min(max(first + count - position, 0), size)
        slices.append(ParamSlice(param, start, position + start - first if stop > start else 0, stop - start))
        position += aligned(size) if pads else size
    return slices


def gather_whole(shard: Shard, values: Tensor, world: World) -> Tensor:
    """Collective, unless each rank holds all of it. A copy, on the device, of a tensor that is sharded like `shard`."""
    if shard.replica_count == world.size:
        return values.to(world.device, copy=True).view(shard.shape)
    whole = torch.zeros(shard.shape, device=world.device)
    shard.owned_region.put(whole, values.view(-1)[shard.owned_slice])
    world.all_reduce_(whole)
    return whole


def take_grad(parameter: Tensor) -> Tensor | None:
    """The parameter's gradient, which it then no longer has."""
    gradient, parameter.grad = parameter.grad, None
    return gradient
