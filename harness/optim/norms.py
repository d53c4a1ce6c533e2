"""Computes the norms and histograms of tensors that are sharded like the parameters, such as gradients.

Several ranks may hold replicas of the same shard, as under DDP or hybrid sharding. Each of those ranks then counts only
its own slice of the shard, `Shard.owned_slice`, so that every element is counted once.
"""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from harness.compat.torch_names import foreach_norm
from harness.distributed.world import World
from harness.engines.shards import Shard

# Each pair is a parameter's shard and a flat tensor with the same elements, such as the shard's gradient.
ShardedTensors = list[tuple[Shard, Tensor]]
_SMALL_NUMEL = 2**13
_BINS = 64


def sum_of_squares(tensors: ShardedTensors) -> Tensor:
    """Return this rank's term of the squared norm of all `tensors`. The sum over the ranks is the squared norm."""
    if not tensors or not tensors[0][1].is_cpu:
        return _squared_norms(tensors).sum()
    # On CPU, one call for each small tensor would take longer than concatenating them.
    small_by_replica: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
    large = []
    for shard, tensor in tensors:
        if tensor.numel() <= _SMALL_NUMEL:
            small_by_replica[shard.replica_count, shard.replica_index].append(tensor)
        else:
            large.append((shard, tensor))
    terms = [_squared_norms(large).sum()] if large else []
    for (count, index), small in small_by_replica.items():
        counted = torch.cat(small) if count == 1 else torch.cat(small).tensor_split(count)[index]
        terms.append(counted.dot(counted))
    return sum(terms[1:], terms[0])


def norms_by_name(tensors: ShardedTensors, shards: list[Shard], world: World) -> dict[str, float]:
    """Collective. Return the norm of each of `tensors` over all ranks of `world`, by parameter name.

    The result has an entry for each of `shards`, which is 0 if no rank has a tensor for that parameter.
    """
    positions = {shard.name: position for position, shard in enumerate(shards)}
    squares = torch.zeros(len(shards), device=world.device)
    squares[[positions[shard.name] for shard, _ in tensors]] = _squared_norms(tensors).to(world.device)
    dist.all_reduce(squares)
    return dict(zip(positions, squares.sqrt().tolist(), strict=True))


def histograms_by_name(
    tensors: ShardedTensors, shards: list[Shard], world: World
) -> dict[str, tuple[list[float], list[float]]]:
    """Collective. Return the counts and the bins' edges for the finite values of each of `tensors`, by parameter name.

    The histograms cover all ranks of `world`. A parameter of `shards` is left out if no rank has a finite value for it.
    """
    own = {shard.name: tensor[shard.owned_slice] for shard, tensor in tensors}
    empty = torch.zeros(0)

    def finite_values(shard: Shard) -> Tensor:
        values = own.get(shard.name, empty)
        return values[values.isfinite()].double()

    extremes = torch.full((len(shards), 2), -torch.inf, dtype=torch.float64, device=world.device)
    for row, values in zip(extremes, map(finite_values, shards), strict=True):
        if len(values):
            row[0], row[1] = -values.min(), values.max()
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    # If all values are equal, the bins lie around that value.
    ranges = [(-low, high) if -low != high else (high - 0.5, high + 0.5) for low, high in extremes.tolist()]
    counts = torch.zeros(len(shards), _BINS, dtype=torch.float64, device=world.device)
    for row, values, (low, high) in zip(counts, map(finite_values, shards), ranges, strict=True):
        if len(values):
            row.copy_(((values - low) * (_BINS / (high - low))).long().clamp(0, _BINS - 1).bincount(minlength=_BINS))
    dist.all_reduce(counts)
    return {
        shard.name: (row, torch.linspace(low, high, _BINS + 1, dtype=torch.float64).tolist())
        for shard, row, (low, high) in zip(shards, counts.tolist(), ranges, strict=True)
        if any(row)
    }


def _squared_norms(tensors: ShardedTensors) -> Tensor:
    """Return, for each tensor, the squared norm of the slice that this rank counts."""
    counted = [tensor if shard.replica_count == 1 else tensor[shard.owned_slice] for shard, tensor in tensors]
    if not counted:
        return torch.zeros(0)
    if counted[0].is_cpu:  # On CPU, `dot` is faster than `norm`, and more accurate on long tensors.
        return torch.stack([torch.dot(tensor, tensor) for tensor in counted])
    return torch.stack(foreach_norm(counted)).square()
