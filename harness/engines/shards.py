"""`Shard`, which describes this rank's part of a parameter on any engine, and helpers for engines with flat buffers.

The optimizer, gradient clipping, initialisation and checkpoints work on shards alone, and so work on every engine.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from harness.distributed.world import World
from harness.engines.boxes import Region
from harness.engines.layout import ParamInfo

_ALIGNMENT = 8  # in elements; 8 elements take 16 bytes in half precision


@dataclass(frozen=True)
class Shard:
    """This rank's part of one parameter, which may be empty.

    Attributes:
        param: The parameter.
        region: The elements of the parameter that this rank holds.
        values: A flat view of the master weights in the region. They are fp32, unless the parameter never trains.
        replica_index: This rank's position among the ranks that hold the same region.
        replica_count: The number of ranks that hold the same region, which exceeds 1 under DDP and hybrid sharding.
    """

    param: ParamInfo
    region: Region
    values: Tensor
    replica_index: int = 0
    replica_count: int = 1

    @property
    def name(self) -> str:
        """The parameter's name."""
        return self.param.name

    @property
    def shape(self) -> torch.Size:
        """The shape of the full parameter."""
        return self.param.shape

    @property
    def nbytes(self) -> int:
        """The memory that the shard takes."""
        return self.values.nbytes

    @contextmanager
    def writing(self) -> Iterator[Tensor]:
        """Yield a flat tensor that the caller must fill completely. Its content becomes the shard's values.

        Code that may be given a quantised shard must write through this method, since the `values` of such a shard are
        only a copy.
        """
        yield self.values

    def rounded(self, values: Tensor) -> Tensor:
        """Return `values`, rounded to the precision in which this shard is stored."""
        return values.to(self.values.dtype)

    @cached_property
    def owned_slice(self) -> slice:
        """The part of `values` that this rank writes to a checkpoint, and includes in sums over the ranks.

        Ranks that hold the same region divide it among themselves. So the owned slices of all ranks cover the parameter
        exactly once.
        """
        numel, index = self.region.numel, self.replica_index
        return slice(numel * index // self.replica_count, numel * (index + 1) // self.replica_count)

    @cached_property
    def owned_region(self) -> Region:
        """The region of the elements in `owned_slice`."""
        return self.region.narrow(self.owned_slice.start, self.owned_slice.stop)


@dataclass(frozen=True)
class ParamSlice:
    """A range of one flattened parameter, and the place of that range in a flat buffer.

    Attributes:
        param: The parameter.
        start: The range's first element in the flattened parameter.
        offset: The position of that element in the buffer.
        length: The number of elements.
    """

    param: ParamInfo
    start: int
    offset: int
    length: int


@dataclass(frozen=True)
class FlatBuffer:
    """A flat tensor in which an engine keeps this rank's shard of one parameter, or of several together.

    Attributes:
        values: The master weights.
        slices: Where each parameter's elements lie in `values`.
        take_gradient: Removes the buffer's reduced gradient from the library and returns it, or None if there is none.
    """

    values: Tensor
    slices: list[ParamSlice]
    take_gradient: Callable[[], Tensor | None]


def list_shards(params: list[ParamInfo], buffers: list[FlatBuffer], group_size: int, world: World) -> list[Shard]:
    """Return this rank's shard of each of `params`, as views of the engine's `buffers`.

    `group_size` is the number of ranks of `world` that together hold one copy of the model. The sharding libraries
    reject a parameter that has no elements. Such a parameter may therefore be in no buffer, and gets an empty shard.
    """
    replica = world.rank // group_size, world.size // group_size
    shards = {}
    for buffer in buffers:
        for part in buffer.slices:
            region = Region.of_range(part.param.shape, part.start, part.start + part.length)
            values = buffer.values.narrow(0, part.offset, part.length)
            shards[part.param.index] = Shard(part.param, region, values, *replica)
    empty = torch.empty(0, device=buffers[0].values.device)
    return [shards.get(param.index) or Shard(param, Region.whole(param.shape), empty, *replica) for param in params]


def aligned(count: int) -> int:
    """Round a `count` of elements up, since inductor wants each weight in a flat tensor aligned to 16 bytes."""
    return -(-count // _ALIGNMENT) * _ALIGNMENT


def aligned_offsets(counts: Iterable[int]) -> list[int]:
    """Return where tensors with these element `counts` start in one flat tensor, followed by that tensor's length.

    Each tensor starts at an aligned offset. For example, the counts 3 and 10 give `[0, 8, 24]`.
    """
    return list(itertools.accumulate(map(aligned, counts), initial=0))


def slices_of_flat(params: list[ParamInfo], first: int, count: int, pads: bool = False) -> list[ParamSlice]:
    """Return the part of each parameter that lies in one range of a flat parameter.

    Args:
        params: The parameters that are concatenated in the flat parameter.
        first: The first element of the range.
        count: The length of the range.
        pads: Whether each parameter is padded to its `aligned` size.
    """
    slices, position = [], 0
    for param in params:
        size = param.shape.numel()
        start = min(max(first - position, 0), size)
        stop = min(max(first + count - position, 0), size)
        slices.append(ParamSlice(param, start, position + start - first if stop > start else 0, stop - start))
        position += aligned(size) if pads else size
    return slices


def gather_whole(shard: Shard, values: Tensor, world: World) -> Tensor:
    """Collective. Return the full tensor of which this rank holds `values`, as a new tensor on the device.

    The tensor must be divided among the ranks of `world` in the same way as the parameter of `shard`, as that
    parameter's gradient is. If every rank holds the whole tensor, there is no communication.
    """
    if shard.replica_count == world.size:
        return values.to(world.device, copy=True).view(shard.shape)
    whole = torch.zeros(shard.shape, device=world.device)
    shard.owned_region.put(whole, values.view(-1)[shard.owned_slice])
    world.all_reduce_(whole)
    return whole


def take_grad(parameter: Tensor) -> Tensor | None:
    """Return the gradient of `parameter`, and set its `.grad` to None."""
    gradient, parameter.grad = parameter.grad, None
    return gradient
