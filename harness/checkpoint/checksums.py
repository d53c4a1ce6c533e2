"""Checksums of tensors that come out the same however the tensors are sharded."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor

from harness.distributed.world import World
from harness.engines.shards import Shard
from harness.pulse import heartbeat

_CHUNK = 2**20  # elements


def of_range(values: Tensor, start: int = 0) -> int:
    """The elements' bits in fp32, each times an odd number that depends on its place. Those of ranges add up."""
    total, values = 0, values.reshape(-1)
    for at in range(0, len(values), _CHUNK):
        bits = values[at : at + _CHUNK].float().contiguous().view(torch.int32).long()
        total += int((bits * (torch.arange(start + at, start + at + len(bits), device=bits.device) * 2 + 1)).sum())
        heartbeat()
    return total % 2**64


def of_shard(shard: Shard, values: Tensor | None = None) -> int:
    """This rank's term of the parameter's checksum; or of other `values` that are sharded alike."""
    values = shard.values if values is None else values
    return of_range(values[shard.owned_slice], shard.start + shard.owned_slice.start)


def joined(own: Mapping[str, int], world: World) -> dict[str, int]:
    """Collective. Each tensor's checksum, from the ranks' terms."""
    ranks = world.gather(own)
    return {name: sum(rank.get(name, 0) for rank in ranks) % 2**64 for name in own}


def digest(checksums: Mapping[str, int]) -> str:
    """One short text for them all."""
    return hashlib.sha256(repr(sorted(checksums.items())).encode()).hexdigest()[:16]
