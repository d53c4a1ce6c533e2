"""Checksums of tensors that come out the same however the tensors are sharded."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from harness.distributed.world import World
from harness.engines.boxes import Region
from harness.engines.shards import Shard
from harness.pulse import heartbeat

_CHUNK = 2**20  # elements


def of_tensor(tensor: Tensor) -> int:
    """The checksum of a whole tensor."""
    return _of_region(Region.whole(tensor.shape), tensor.reshape(-1))


def of_shard(shard: Shard, values: Tensor | None = None) -> int:
    """This rank's term of the parameter's checksum; or of other `values` that are sharded alike."""
    values = shard.values if values is None else values
    return _of_region(shard.owned_region, values[shard.owned_slice])


def _of_region(region: Region, values: Tensor) -> int:
    """The elements' bits in fp32, each times an odd number that depends on its place. Those of regions add up."""
    total = 0
    for box, piece in region.narrow(0, region.numel, _CHUNK).pieces(values):
        places = torch.zeros((), dtype=torch.long, device=piece.device)
        for offset, size, length in zip(*box, region.shape, strict=True):
            places = places[..., None] * length + torch.arange(offset, offset + size, device=piece.device)
        total += int((piece.float().contiguous().view(torch.int32).long() * (places * 2 + 1)).sum())
        heartbeat()
    return total % 2**64


def joined(own: Mapping[str, int], world: World) -> dict[str, int]:
    """Collective. Each tensor's checksum, from the ranks' terms."""
    ranks = world.gather(own)
    return {name: sum(rank.get(name, 0) for rank in ranks) % 2**64 for name in own}


def digest(checksums: Mapping[str, int]) -> str:
    """One short text for them all."""
    return hashlib.sha256(repr(sorted(checksums.items())).encode()).hexdigest()[:16]
