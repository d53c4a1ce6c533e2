"""Parameters that the model changes in place while it runs, such as CLIP's temperature or MoCo's teacher.

A *pass* is one run of the model. Once a training pass has changed a parameter, the parameter is *replicated*: every
rank keeps its full values in fp32. After each pass the ranks merge their changes into the shards. The merge is well
defined in two cases:

- All ranks have made the same change.
- The parameter is an embedding, and each rank has changed only the rows that it looked up, as `max_norm` does.

Any other change has no single right answer, and is refused.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from harness.distributed.world import World
from harness.engines.on_demand.bindings import ParamBinding
from harness.engines.shards import Shard, gather_whole
from harness.errors import Refusal

_TOLERANCE = 1e-5  # the relative difference that still counts as the same change, since GPU sums are not reproducible


class InPlaceChanges:
    """Keeps the replicated parameters, and merges or undoes the changes that a pass made to any parameter.

    Args:
        shards: This rank's shard of each parameter.
        world: The job's ranks.

    Attributes:
        replicated: The full values of each replicated parameter. None means that the next pass must gather them.
    """

    def __init__(self, shards: list[Shard], world: World) -> None:
        self._shards, self._world = shards, world
        self.replicated: dict[ParamBinding, Tensor | None] = {}
        self._backups: dict[ParamBinding, Tensor] = {}
        self._aliased_storage: dict[ParamBinding, Tensor] = {}

    def replicate(self, binding: ParamBinding, storage: Tensor | None = None) -> None:
        """Replicate the parameter of `binding` from the next pass on.

        Other tensors may be views of the parameter's memory, and must then keep showing its present values. In that
        case, pass that memory as `storage`. The full values always stay in it, and it is called the parameter's
        *aliased storage*.
        """
        self.replicated.setdefault(binding)
        if storage is not None:
            self._aliased_storage.setdefault(binding, storage)

    def refresh_aliased_storage(self) -> None:
        """Collective. Copy the present values from the shards into each aliased storage."""
        for binding, storage in self._aliased_storage.items():
            shard = self._shards[binding.info.index]
            if storage.data_ptr() != shard.values.data_ptr():
                storage.copy_(gather_whole(shard, shard.values, self._world))

    def invalidate(self, bindings: list[ParamBinding]) -> None:
        """Drop the replicated values of `bindings`, because their shards have changed or are about to change."""
        for binding in bindings:
            if binding in self.replicated:
                self.replicated[binding] = None

    def begin_pass(self) -> None:
        """Collective. Bind each replicated parameter to its full values, and gather those that are out of date."""
        self._backups.clear()
        for binding, values in self.replicated.items():
            values = self._aliased_storage.get(binding, values)
            if values is None:
                shard = self._shards[binding.info.index]
                self.replicated[binding] = values = gather_whole(shard, shard.values, self._world)
            binding.bind(values)
            self.back_up(binding)

    def back_up(self, binding: ParamBinding) -> None:
        """Keep a copy of the shard of `binding`, if a change to the parameter would overwrite that shard.

        Under DDP or on a single rank, the shard is the full parameter, so the model may compute with the shard's own
        memory. A change then overwrites the master weights, and could not be undone without the copy. Call this before
        the pass first changes the parameter.
        """
        shard = self._shards[binding.info.index]
        if binding not in self._backups and binding.values.data_ptr() == shard.values.data_ptr():
            self._backups[binding] = shard.values.clone()

    def discard(self, binding: ParamBinding) -> None:
        """Undo a change to `binding` that must not count, such as one made in validation."""
        self.invalidate([binding])
        if binding in self._backups:
            self._shards[binding.info.index].values.copy_(self._backups[binding])

    def merge(self, binding: ParamBinding, counts: bool, place: str) -> None:
        """Collective. Write the ranks' changes to one parameter to its shards.

        Args:
            binding: The parameter, which at least one rank has changed.
            counts: False if this rank has no samples and has run a stand-in batch. Its change is then ignored.
            place: The user's line that made the change, for the error message.

        Raises:
            Refusal: If the ranks' changes conflict.
        """
        shard, world = self._shards[binding.info.index], self._world
        values = binding.values.reshape(-1) if binding.is_changed and counts else None
        is_original_lost = False
        if values is not None and values.data_ptr() == shard.values.data_ptr():  # the model wrote to the shard itself
            if binding in self._backups:
                values = values.clone()
            else:
                is_original_lost = True
        if not is_original_lost:
            self.discard(binding)
        if world.size > 1 and len(set(world.gather(None if values is None else fingerprint(values)))) > 1:
            values = self._combine(binding, values, is_original_lost, counts, place)
        if values is not None:
            new = shard.region.take(values).to(shard.values.device)
            # `values` may be in half precision. Write only the changed elements, so that the others are not rounded.
            shard.values.copy_(torch.where(new != shard.values.to(new.dtype), new, shard.values))
            if values.dtype == torch.float32 and binding in self.replicated:
                self.replicated[binding] = values.view(shard.shape)

    def require_equal_replicas(self, shard: Shard, place: str) -> None:
        """Collective. Refuse a change between passes that has left the replicas of `shard` with different values.

        `place` is the user's line that made the change.
        """
        if shard.replica_count > 1:
            fingerprints = self._world.gather(fingerprint(shard.values))
            first_replica = fingerprints[: self._world.size // shard.replica_count]
            if fingerprints != first_replica * shard.replica_count:
                raise _conflict_refusal(shard.name, place)

    def _combine(
        self, binding: ParamBinding, local: Tensor | None, is_original_lost: bool, counts: bool, place: str
    ) -> Tensor:
        """Collective. Return the flat full values with the changes of all ranks, or refuse changes that conflict.

        `local` is this rank's changed values, or None. `is_original_lost` means that the change has overwritten the
        shard, which had no backup. There are then no earlier values to compare with, so every element counts as
        changed.
        """
        shard = self._shards[binding.info.index]
        before = gather_whole(shard, shard.values, self._world).view(-1)
        after = before if local is None else local
        changed = (after != before.to(after.dtype)) | is_original_lost
        after = after.float()
        # One all-reduce finds each element's highest and lowest value among the ranks that changed that element.
        bounds = torch.stack([after, -after]).masked_fill_(~changed, -torch.inf)
        dist.all_reduce(bounds, dist.ReduceOp.MAX)
        highest, lowest = bounds[0], -bounds[1]
        changed_by_any = highest != -torch.inf
        # A rank that only looked up rows of an embedding is not affected by changes to the other rows. But a rank that
        # read the whole parameter must itself have made every change that any other rank made.
        reads_all = counts and binding.is_read_whole
        margin = _TOLERANCE * highest.abs() + _TOLERANCE / 100
        differs = (highest - lowest > margin) | (((highest - after).abs() > margin) & reads_all)
        if any(self._world.gather(bool((differs & changed_by_any).any()))):
            raise _conflict_refusal(binding.info.name, place)
        return torch.where(changed_by_any, highest, before)


def fingerprint(values: Tensor) -> tuple[int, str]:
    """Return two numbers by which ranks can compare their `values` without exchanging them.

    The first is the sum of the bit patterns, and the second is a weighted sum that depends on the elements' order.
    """
    flat = values.reshape(-1).float()
    weights = torch.arange(len(flat), device=flat.device, dtype=torch.float32).sin_()
    return int(flat.view(torch.int32).sum()), float(flat.nan_to_num(0, 0, 0).dot(weights)).hex()


def _conflict_refusal(name: str, place: str) -> Refusal:
    return Refusal(
        f"{name} is changed in place, and differently on different ranks" + (f", at {place}" if place else "."),
        "One process would compute that change from the whole batch. All-reduce what the change depends on, and draw "
        "any random numbers from one seed; or make the tensor a buffer, of which each rank has its own.",
    )
