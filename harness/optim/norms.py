"""Norms of tensors that are sharded like the parameters."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from harness.compat.torch_names import foreach_norm
from harness.distributed.world import World
from harness.engines.shards import Shard

Sharded = list[tuple[Shard, Tensor]]  # flat tensors, each with the shard that it matches
_SMALL = 2**13  # elements


def sum_of_squares(tensors: Sharded) -> Tensor:
    """This rank's share of the squared norm of them all."""
    if not tensors or not tensors[0][1].is_cpu:
        return _squares(tensors).sum()
    # A call for each small tensor would take longer than copying them into one.
    small: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
    large = []
    for shard, tensor in tensors:
        if tensor.numel() <= _SMALL:
            small[shard.replica_count, shard.replica_index].append(tensor)
        else:
            large.append((shard, tensor))
    terms = [_squares(large).sum()] if large else []
    for (count, index), alike in small.items():
        owned = torch.cat(alike) if count == 1 else torch.cat(alike).tensor_split(count)[index]
        terms.append(owned.dot(owned))
    return sum(terms[1:], terms[0])


def norms_by_name(tensors: Sharded, shards: list[Shard], world: World) -> dict[str, float]:
    """Collective. The norm of each parameter of `shards` in `tensors`; 0 where no rank has any of it."""
    places = {shard.name: place for place, shard in enumerate(shards)}
    squares = torch.zeros(len(shards), device=world.device)
    squares[[places[shard.name] for shard, _ in tensors]] = _squares(tensors).to(world.device)
    dist.all_reduce(squares)
    return dict(zip(places, squares.sqrt().tolist(), strict=True))


def _squares(tensors: Sharded) -> Tensor:
    owned = [it if shard.replica_count == 1 else it[shard.owned_slice] for shard, it in tensors]
    if not owned:
        return torch.zeros(0)
    if owned[0].is_cpu:  # where dot is faster than norm, and loses less on long tensors
        return torch.stack([torch.dot(tensor, tensor) for tensor in owned])
    return torch.stack(foreach_norm(owned)).square()
