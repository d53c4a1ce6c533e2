"""Parameters that the model changes while it runs, as CLIP clamps its temperature and MoCo moves its teacher.

Once that has been seen, the parameter is kept whole and in fp32 on every rank. After each pass the ranks merge their
changes into the shards. That is well defined if all made the same change, or if each changed only the rows that it
looked up. Anything else has no single right answer, and is refused.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from harness.distributed.world import World
from harness.engines.on_demand.bindings import Binding
from harness.engines.shards import Shard, gather_whole
from harness.errors import Refusal

_TOLERANCE = 1e-5  # relative; a GPU's sums need not give the same bits twice


class Changes:
    """The parameters that are kept whole, and what a pass has changed of any parameter."""

    def __init__(self, shards: list[Shard], world: World) -> None:
        self._shards, self._world = shards, world
        self.kept: dict[Binding, Tensor | None] = {}  # None while the shards are newer
        self._before: dict[Binding, Tensor] = {}
        self._homes: dict[Binding, Tensor] = {}

    def keep(self, binding: Binding, home: Tensor | None = None) -> None:
        """Give the model this parameter whole from the next pass on; in `home`, if other tensors are views of that."""
        self.kept.setdefault(binding)
        if home is not None:
            self._homes.setdefault(binding, home)

    def refresh_homes(self) -> None:
        """Collective. Bring those views up to date."""
        for binding, home in self._homes.items():
            shard = self._shards[binding.info.index]
            if home.data_ptr() != shard.values.data_ptr():
                home.copy_(gather_whole(shard, shard.values, self._world))

    def outdate(self, bindings: list[Binding]) -> None:
        """Hear that their shards have changed, or are about to."""
        self.kept.update((binding, None) for binding in bindings if binding in self.kept)

    def begin_pass(self) -> None:
        """Collective. Bind the kept parameters."""
        self._before.clear()
        for binding, values in self.kept.items():
            values = self._homes.get(binding, values)
            if values is None:
                shard = self._shards[binding.info.index]
                self.kept[binding] = values = gather_whole(shard, shard.values, self._world)
            binding.bind(values)
            self.remember(binding)

    def remember(self, binding: Binding) -> None:
        """Call before a change: where a rank holds a whole parameter, the model may write to the shard itself."""
        shard = self._shards[binding.info.index]
        if binding not in self._before and binding.values.data_ptr() == shard.values.data_ptr():
            self._before[binding] = shard.values.clone()

    def discard(self, binding: Binding) -> None:
        """Drop a change that must not count, as one made in validation."""
        self.outdate([binding])
        if binding in self._before:
            self._shards[binding.info.index].values.copy_(self._before[binding])

    def merge(self, binding: Binding, counts: bool, place: str) -> None:
        """Collective. Write the ranks' changes to the shards. Those of a rank with only padding do not `count`."""
        shard, world = self._shards[binding.info.index], self._world
        own = binding.values.reshape(-1) if binding.is_changed and counts else None
        is_original_lost = own is not None and own.data_ptr() == shard.values.data_ptr()
        if is_original_lost and binding in self._before:
            own, is_original_lost = own.clone(), False  # type: ignore[union-attr]
        if not is_original_lost:
            self.discard(binding)
        if world.size > 1 and len(set(world.gather(None if own is None else fingerprint(own)))) > 1:
            own = self._combine(binding, own, is_original_lost, counts, place)
        if own is not None:
            new = shard.region.take(own).to(shard.values.device)
            # Only the changed elements, since the others may have been rounded to half precision.
            shard.values.copy_(torch.where(new != shard.values.to(new.dtype), new, shard.values))
            if own.dtype == torch.float32 and binding in self.kept:
                self.kept[binding] = own.view(shard.shape)

    def require_equal_replicas(self, shard: Shard, place: str) -> None:
        """Collective. Refuse a change between passes that has left ranks with different copies of one range."""
        if shard.replica_count > 1:
            prints, group_size = self._world.gather(fingerprint(shard.values)), self._world.size // shard.replica_count
            if any(own != prints[rank % group_size] for rank, own in enumerate(prints)):
                raise _differing_change(shard.name, place)

    def _combine(
        self, binding: Binding, own: Tensor | None, is_original_lost: bool, counts: bool, place: str
    ) -> Tensor:
        shard = self._shards[binding.info.index]
        before = gather_whole(shard, shard.values, self._world).view(-1)
        after = before if own is None else own
        changed = (after != before.to(after.dtype)) | is_original_lost
        after = after.float()
        bounds = torch.stack([after, -after]).masked_fill_(~changed, -torch.inf)
        dist.all_reduce(bounds, dist.ReduceOp.MAX)
        highest, lowest, by_any = bounds[0], -bounds[1], bounds[0] != -torch.inf
        # A rank that read all of it computed with every element, so those that it left must be right too.
        reads_all = counts and binding.is_read_whole
        margin = _TOLERANCE * highest.abs() + _TOLERANCE / 100
        differs = (highest - lowest > margin) | (((highest - after).abs() > margin) & reads_all)
        if any(self._world.gather(bool((differs & by_any).any()))):
            raise _differing_change(binding.info.name, place)
        return torch.where(by_any, highest, before)


def fingerprint(values: Tensor) -> tuple[int, str]:
    """Two numbers that tell tensors apart: the sum of their bits, and a sum that depends on the order."""
    flat = values.reshape(-1).float()
    weights = torch.arange(len(flat), device=flat.device, dtype=torch.float32).sin_()
    return int(flat.view(torch.int32).sum()), float(flat.nan_to_num(0, 0, 0).dot(weights)).hex()


def _differing_change(name: str, place: str) -> Refusal:
    return Refusal(
        f"{name} is changed in place, and differently on different ranks" + (f", at {place}" if place else "."),
        "One process would compute that change from the whole batch. All-reduce what it depends on, and draw any "
        "random numbers from one seed; or make the tensor a buffer, of which each rank has its own.",
    )
