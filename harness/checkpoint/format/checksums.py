"""Checksums of tensors that do not depend on how the tensors are sharded.

A checksum is a sum over the elements, modulo 2**64. An element's *term* in the sum is its fp32 bit pattern, read as an
integer, times an odd number that depends on the element's position in the whole tensor. So the checksums of a tensor's
shards add up to the checksum of the whole tensor.
"""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from harness.distributed.world import World
from harness.engines.boxes import Region
from harness.engines.shards import Shard
from harness.liveness import heartbeat

_CHUNK = 2**20  # The number of elements that are summed at once, which bounds the temporary memory.


def of_tensor(tensor: Tensor) -> int:
    """Return the checksum of a whole `tensor`."""
    return _of_region(Region.whole(tensor.shape), tensor.reshape(-1))


def of_shard(shard: Shard, values: Tensor | None = None) -> int:
    """Return this rank's part of the checksum of the parameter that `shard` belongs to.

    If `values` is given, it is used in place of the shard's own values, and must be sharded in the same way.
    """
    values = shard.values if values is None else values
    return _of_region(shard.owned_region, values[shard.owned_slice])


def _of_region(region: Region, values: Tensor) -> int:
    """Return the sum of the terms of the flat `values`, which fill `region` of their tensor."""
    total = 0
    for box, piece in region.narrow(0, region.numel, _CHUNK).pieces(values):
        positions = torch.zeros((), dtype=torch.long, device=piece.device)
        for offset, size, length in zip(*box, region.shape, strict=True):
            positions = positions[..., None] * length + torch.arange(offset, offset + size, device=piece.device)
        total += int((piece.float().contiguous().view(torch.int32).long() * (positions * 2 + 1)).sum())
        heartbeat()
    return total % 2**64


def sum_over_ranks(own: Mapping[str, int], world: World) -> dict[str, int]:
    """Collective. Return each tensor's checksum by name, by adding up the parts of all ranks in `world`.

    `own` has this rank's part of each checksum.
    """
    ranks = world.gather(own)
    return {name: sum(rank.get(name, 0) for rank in ranks) % 2**64 for name in own}


def digest(checksums: Mapping[str, int]) -> str:
    """Return one short hash of all the named `checksums`."""
    return hashlib.sha256(repr(sorted(checksums.items())).encode()).hexdigest()[:16]
