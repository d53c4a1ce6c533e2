"""Assigns parameters to owner ranks, and moves tensors between the shards and the owners.

An optimizer such as Muon needs full parameters. To avoid computing the same update on every rank, each parameter has
one *owner*: the rank that receives its full weight and gradient, keeps its optimizer state, and sends the new weight
back.

The elements in a rank's shard are described by a few *boxes*. A `Box` is a rectangle of the parameter's full shape.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from harness.compat.torch_names import foreach_copy_
from harness.distributed.world import World
from harness.engines.boxes import Box, Region
from harness.engines.layout import ParamInfo
from harness.engines.shards import Shard
from harness.optim.muon import matrix_shape

# In one all-to-all, an owner receives about `ROUND_ELEMENTS / world size` elements, or one parameter if that is more.
# The limit bounds the size of the staging buffers.
ROUND_ELEMENTS = 2**25
# A bundle is a set of parameters that must have the same owner. It maps each parameter's index to the cost of its
# update.
Bundle = dict[int, int]
TensorsByRank = list[list[Tensor]]


class Owners:
    """Balances parameters over `ranks` ranks. Every rank computes the same assignment, without communication.

    Attributes:
        of: The owner's rank, by the parameter's index.
    """

    def __init__(self, ranks: int) -> None:
        self.of: dict[int, int] = {}
        self._loads = [0] * ranks  # the total cost of each rank's parameters

    def assign(self, bundles: list[Bundle]) -> None:
        """Give each of `bundles` to the rank with the lowest total cost so far, starting with the costliest bundle."""
        for bundle in sorted(bundles, key=lambda costs: -sum(costs.values())):
            rank = self._loads.index(min(self._loads))
            self._loads[rank] += sum(bundle.values())
            self.of.update(dict.fromkeys(bundle, rank))

    def assign_to_main(self, params: list[ParamInfo]) -> None:
        """Give all `params` to rank 0."""
        self._loads[0] += sum(param.shape.numel() for param in params)
        self.of.update({param.index: 0 for param in params})


class Transfer(NamedTuple):
    """A weight or a gradient that is to be moved between the shards and the owner."""

    shard: Shard  # this rank's shard of the parameter
    owner: int
    local: Tensor  # this rank's flat part of the tensor
    full: Tensor | None  # the full tensor on the owner, and None on the other ranks


class Exchange:
    """Collective. Moves tensors between the shards and the owners, in one all-to-all for each round of transfers.

    Args:
        shards: This rank's shard of every parameter, in the order of their indices.
        world: The ranks that take part.
    """

    def __init__(self, shards: list[Shard], world: World) -> None:
        self._world, self._device = world, shards[0].values.device
        # If several ranks hold replicas of a shard, each replica receives the whole shard, but sends only its own slice
        # of the shard.
        self._held_boxes = _BoxTable([shard.region for shard in shards], world)
        self._sent_boxes = _BoxTable([shard.owned_region for shard in shards], world)
        # NCCL allocates GPU memory when two ranks first exchange data. This exchange makes NCCL do so now, before
        # torch's caching allocator has taken all free memory.
        warm_up = torch.zeros(world.size, device=self._device)
        dist.all_to_all_single(torch.empty_like(warm_up), warm_up)

    def to_owners(self, transfers: list[Transfer]) -> None:
        """Collective. Fill the full tensor of each of `transfers` from all ranks' local parts."""
        for batch in self._rounds(transfers):
            outgoing = self._by_owner(batch, lambda shard, local: shard.owned_region.pieces(local[shard.owned_slice]))
            self._all_to_all(outgoing, self._by_shard_rank(batch, self._sent_boxes))

    def to_shards(self, transfers: list[Transfer]) -> None:
        """Collective. Fill all ranks' local parts of each of `transfers` from the full tensor."""
        for batch in self._rounds(transfers):
            incoming = self._by_owner(batch, lambda shard, local: shard.region.pieces(local))
            self._all_to_all(self._by_shard_rank(batch, self._held_boxes), incoming)

    def _rounds(self, transfers: list[Transfer]) -> Iterable[list[Transfer]]:
        """Divide the transfers into rounds that give each owner about `ROUND_ELEMENTS / world size` elements."""
        rounds = defaultdict(list)
        elements = [0] * self._world.size
        for transfer in transfers:
            rounds[elements[transfer.owner] * self._world.size // ROUND_ELEMENTS].append(transfer)
            elements[transfer.owner] += transfer.shard.shape.numel()
        return rounds.values()

    def _by_owner(
        self, transfers: list[Transfer], split: Callable[[Shard, Tensor], list[tuple[Box, Tensor]]]
    ) -> TensorsByRank:
        """Split this rank's local tensors into a view for each box, and list the views under their owner's rank."""
        views: TensorsByRank = [[] for _ in range(self._world.size)]
        for shard, owner, local, _ in transfers:
            views[owner] += [view for _, view in split(shard, local)]
        return views

    def _by_shard_rank(self, transfers: list[Transfer], table: "_BoxTable") -> TensorsByRank:
        """Split this rank's full tensors into one view per box, and list the views by the rank that has the box."""
        views: TensorsByRank = [[] for _ in range(self._world.size)]
        for shard, _, _, full in transfers:
            if full is not None:
                for rank, box in table.boxes_of(shard.param):
                    views[rank].append(full[box.slices])
        return views

    def _all_to_all(self, outgoing: TensorsByRank, incoming: TensorsByRank) -> None:
        """Collective. Send `outgoing[rank]` to each rank, and fill `incoming[rank]` with what that rank sends."""
        rank = self._world.rank
        if outgoing[rank]:  # What stays on this rank needs no staging buffer.
            foreach_copy_(incoming[rank], outgoing[rank])
        outgoing[rank], incoming[rank] = [], []
        send_counts = [sum(map(Tensor.numel, views)) for views in outgoing]
        receive_counts = [sum(map(Tensor.numel, views)) for views in incoming]
        empty = torch.empty(0, device=self._device)
        received = empty.new_empty(sum(receive_counts))
        sent = torch.cat([view.reshape(-1) for views in outgoing for view in views] or [empty])
        dist.all_to_all_single(received, sent, receive_counts, send_counts)
        if targets := [view for views in incoming for view in views]:
            sources = received.split([target.numel() for target in targets])
            foreach_copy_(targets, [source.view_as(target) for source, target in zip(sources, targets, strict=True)])


class _BoxTable:
    """Collective. Records which boxes of each parameter each rank has. A box is a rectangle of the full shape.

    The boxes stay in a compact array. Python objects are made only for the parameters that this rank owns.
    """

    def __init__(self, regions: list[Region], world: World) -> None:
        rows = [
            (index, world.rank, *box.extent(region.shape))
            for index, region in enumerate(regions)
            for box in region.boxes
        ]
        self._rows = np.concatenate(world.gather(np.array(rows, np.int64).reshape(-1, 4)))
        self._boxes: dict[int, list[tuple[int, Box]]] = {}

    def boxes_of(self, param: ParamInfo) -> list[tuple[int, Box]]:
        """Return `(rank, box)` for every box of `param`."""
        if param.index not in self._boxes:
            rows = self._rows[self._rows[:, 0] == param.index].tolist()
            self._boxes[param.index] = [(rank, Box.from_extent(param.shape, *extent)) for _, rank, *extent in rows]
        return self._boxes[param.index]


def bundles(params: list[ParamInfo], optimizer: Any, groups: dict[str, Any], keeps_pairs: bool) -> list[Bundle]:
    """Return the bundles for `Owners.assign`. Most hold a single parameter.

    Args:
        params: The parameters that need an owner.
        optimizer: Their optimizer, whose class decides what an update costs.
        groups: The optimizer's parameter group for each parameter's name.
        keeps_pairs: Whether to put the two cheapest parameters of each group into one bundle, so that they get the same
            owner. If no group has two parameters, the two cheapest of all `params` are bundled. `guard.py` needs such
            pairs: it checks that one parameter's update does not depend on another parameter, and can see such a
            dependence only on a rank that owns both.
    """
    costs = {param.index: _cost(param, optimizer, groups.get(param.name, {})) for param in params}
    pairs = []
    if keeps_pairs and params:
        by_group = defaultdict(list)
        for param in sorted(params, key=lambda param: costs[param.index]):
            by_group[id(groups.get(param.name))].append(param.index)
        pairs = [indices[:2] for indices in by_group.values() if len(indices) > 1]
        pairs = pairs or [sorted(costs, key=costs.__getitem__)[:2]]
    paired = [{index: costs.pop(index) for index in pair} for pair in pairs]
    return paired + [{index: cost} for index, cost in costs.items()]


def _cost(param: ParamInfo, optimizer: Any, group: dict[str, Any]) -> int:
    """Estimate the work of one update. Muon multiplies matrices, while most optimizers are linear in the elements."""
    if "Muon" in type(optimizer).__name__ and len(param.shape) > 1:
        return param.shape.numel() * min(matrix_shape(param.shape, group.get("stacked", False))[1:])
    return param.shape.numel()
