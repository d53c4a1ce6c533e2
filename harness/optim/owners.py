"""Giving each parameter an owner among the ranks, and moving its pieces there and back."""

import heapq
from collections.abc import Callable, Iterator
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

ROUND_ELEMENTS = 2**25  # all owners together take about this many in one call, which bounds the staging memory


class Owners:
    """The owner of each parameter, by its index. All ranks arrive at the same."""

    def __init__(self, ranks: int) -> None:
        self.of: dict[int, int] = {}
        self._loads = [(0, rank) for rank in range(ranks)]

    def assign(self, bundles: list[dict[int, int]]) -> None:
        """Each bundle, which gives its parameters' costs, goes to the rank with the least so far, the dearest first."""
        for bundle in sorted(bundles, key=lambda it: -sum(it.values())):
            load, rank = self._loads[0]
            heapq.heapreplace(self._loads, (load + sum(bundle.values()), rank))
            self.of.update(dict.fromkeys(bundle, rank))


class Transfer(NamedTuple):
    """One tensor that is sharded like a parameter."""

    shard: Shard
    owner: int
    piece: Tensor  # this rank's, flat
    whole: Tensor | None  # on the owner


class Exchange:
    """Collective, like all its methods. Each makes one all-to-all for each round of transfers."""

    def __init__(self, shards: list[Shard], world: World) -> None:
        self._world, self._device = world, shards[0].values.device
        # Replicas hold the same boxes, and share the sending.
        self._held = _BoxTable([shard.region for shard in shards], world)
        self._sent = _BoxTable([shard.owned_region for shard in shards], world)
        # NCCL connects two ranks when they first exchange something. Later, torch's cache may hold all memory.
        greetings = torch.zeros(world.size, device=self._device)
        dist.all_to_all_single(torch.empty_like(greetings), greetings)

    def to_owners(self, transfers: list[Transfer]) -> None:
        """Fill each whole from all ranks' pieces."""
        for some in self._rounds(transfers):
            pieces = self._by_owner(some, lambda it: it.shard.owned_region.pieces(it.piece[it.shard.owned_slice]))
            self._swap(pieces, self._by_holder(some, self._sent))

    def to_holders(self, transfers: list[Transfer]) -> None:
        """Fill all ranks' pieces from each whole."""
        for some in self._rounds(transfers):
            pieces = self._by_owner(some, lambda it: it.shard.region.pieces(it.piece))
            self._swap(self._by_holder(some, self._held), pieces)

    def _rounds(self, transfers: list[Transfer]) -> Iterator[list[Transfer]]:
        rounds: dict[int, list[Transfer]] = {}
        filled = [0] * self._world.size
        for transfer in transfers:
            rounds.setdefault(filled[transfer.owner] * self._world.size // ROUND_ELEMENTS, []).append(transfer)
            filled[transfer.owner] += transfer.shard.shape.numel()
        return iter(rounds.values())

    def _by_owner(
        self, transfers: list[Transfer], split: Callable[[Transfer], list[tuple[Box, Tensor]]]
    ) -> list[list[Tensor]]:
        pieces: list[list[Tensor]] = [[] for _ in range(self._world.size)]
        for transfer in transfers:
            pieces[transfer.owner] += [piece for _, piece in split(transfer)]
        return pieces

    def _by_holder(self, transfers: list[Transfer], table: "_BoxTable") -> list[list[Tensor]]:
        pieces: list[list[Tensor]] = [[] for _ in range(self._world.size)]
        for shard, _, _, whole in transfers:
            if whole is not None:
                for rank, box in table.boxes_of(shard.param):
                    pieces[rank].append(whole[box.slices])
        return pieces

    def _swap(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> None:
        """Both have a list of tensors for each rank."""
        own = self._world.rank
        if outgoing[own]:
            foreach_copy_(incoming[own], outgoing[own])
        outgoing[own], incoming[own] = [], []
        sending, receiving = ([sum(map(Tensor.numel, some)) for some in side] for side in (outgoing, incoming))
        nothing = torch.empty(0, device=self._device)
        received = nothing.new_empty(sum(receiving))
        sent = torch.cat([piece.reshape(-1) for some in outgoing for piece in some] or [nothing])
        dist.all_to_all_single(received, sent, receiving, sending)
        if targets := [piece for some in incoming for piece in some]:
            sources = received.split([target.numel() for target in targets])
            foreach_copy_(targets, [source.view_as(target) for source, target in zip(sources, targets, strict=True)])


class _BoxTable:
    """Collective. All ranks' boxes of each parameter. They stay in an array until the parameter's owner asks."""

    def __init__(self, regions: list[Region], world: World) -> None:
        own = [
            (index, world.rank, *box.extent(region.shape))
            for index, region in enumerate(regions)
            for box in region.boxes
        ]
        self._rows = np.concatenate(world.gather(np.array(own, np.int64).reshape(-1, 4)))
        self._boxes: dict[int, list[tuple[int, Box]]] = {}

    def boxes_of(self, param: ParamInfo) -> list[tuple[int, Box]]:
        if param.index not in self._boxes:
            rows = self._rows[self._rows[:, 0] == param.index].tolist()
            self._boxes[param.index] = [(rank, Box.from_extent(param.shape, *extent)) for _, rank, *extent in rows]
        return self._boxes[param.index]


def bundles(params: list[ParamInfo], optimizer: Any, holders: dict[str, Any], pairs_up: bool) -> list[dict[int, int]]:
    """The parameters' costs, for `Owners.assign`. `holders` has the optimizer's group of each.

    A coupling shows only on a rank that has two parameters. So if it `pairs_up`, the two smallest of each group stay
    together; or the two smallest of all, if no group has two.
    """
    costs = {param.index: _cost(param, optimizer, holders.get(param.name, {})) for param in params}
    groups: dict[int, list[int]] = {}
    for param in sorted(params, key=lambda it: costs[it.index]) if pairs_up else ():
        groups.setdefault(id(holders.get(param.name)), []).append(param.index)
    pairs = [it[:2] for it in groups.values() if len(it) > 1] or [[it[0] for it in groups.values()][:2]]
    paired = [{index: costs.pop(index) for index in pair} for pair in pairs]
    return [*filter(None, paired), *({index: cost} for index, cost in costs.items())]


def _cost(param: ParamInfo, optimizer: Any, group: dict[str, Any]) -> int:
    """Muon multiplies matrices. Most others pass over the elements a few times."""
    if "Muon" in type(optimizer).__name__ and len(param.shape) > 1:
        return param.shape.numel() * min(matrix_shape(param.shape, group.get("stacked", False))[1:])
    return param.shape.numel()
