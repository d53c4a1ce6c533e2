"""Giving all ranks one value for the buffers and extra state that differ between them.

Each rank updates its own buffers from its own samples, so BatchNorm's statistics, for example, drift apart. Training
does not synchronise the buffers. Validation and checkpoints use the common value that `RankBuffers.agreed` computes.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from harness.checkpoint.format import objects
from harness.engines.base import Engine
from harness.engines.on_demand.changes import fingerprint
from harness.engines.transforms import blocks
from harness.errors import Refusal, listing
from harness.init.state_dicts import ExtraStates


class RankBuffers:
    """This rank's copy of the buffers of the `engine`'s model.

    Attributes:
        has_seen_data: Whether this rank has trained on any sample that was not padding. Only such ranks count in the
            mean of a buffer.
        notes: Notes for the user about buffers that differ between ranks or change with each micro-batch.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._extra = engine, ExtraStates(engine.tree)
        self.notes: list[str] = []
        self.has_seen_data = False

    def require_dense(self) -> None:
        """Refuse a sparse buffer, which could be neither saved nor compared between ranks."""
        if sparse := [name for name, buffer in self._engine.layout.buffers.items() if buffer.layout != torch.strided]:
            raise Refusal(
                f"sparse buffers cannot be saved: {listing(sparse)}.",
                "Register them with persistent=False, or convert them with to_dense().",
            )

    def own(self) -> dict[str, Tensor]:
        """Return copies of this rank's buffers, by name."""
        return {name: buffer.clone() for name, buffer in self._engine.layout.buffers.items()}

    def agreed(self, buffers: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Collective. Return a value for each of `buffers` that is the same on all ranks.

        The default is the model's buffers. A float buffer is averaged over the ranks that have seen data, and any other
        buffer gets rank 0's value. If a buffer is sparse, its shape or type differs between ranks, or some ranks lack
        it, then the value comes from the lowest rank that has the buffer.
        """
        world, buffers = self._engine.world, self._engine.layout.buffers if buffers is None else buffers
        if world.size == 1:
            return {name: buffer.clone() for name, buffer in buffers.items()}
        kinds = tuple((name, buffer.shape, buffer.dtype, buffer.layout) for name, buffer in buffers.items())
        all_kinds = world.negotiate("compare the buffers", kinds, usual=())
        result: dict[str, Tensor] = {}
        shared = set.intersection(*map(set, all_kinds))
        even = [name for name, *kind in all_kinds[0] if (name, *kind) in shared and kind[-1] == torch.strided]
        if len(all_kinds) > 1 or len(even) < len(buffers):
            own_uneven = {name: buffer.cpu() for name, buffer in buffers.items() if name not in even}
            for uneven in reversed(world.gather(own_uneven)):
                result |= {name: buffer.to(world.device) for name, buffer in uneven.items()}
        contributors = max(1.0, world.all_reduce_sum([self.has_seen_data])[0]) if even else 1.0
        for dtype in dict.fromkeys(buffers[name].dtype for name in even):
            alike = {name: buffers[name] for name in even if buffers[name].dtype == dtype}
            own = torch.cat([buffer.detach().reshape(-1) for buffer in alike.values()])
            common = own.clone()
            dist.broadcast(common.view(torch.uint8), 0)
            if dtype.is_floating_point:
                # The differences from rank 0 are averaged, so that equal buffers stay equal to the last bit.
                # No difference can be taken from an infinite value, as in a running maximum that has seen nothing yet.
                is_different = (own != common) & common.isfinite() & self.has_seen_data
                differences = torch.where(is_different, own - common, 0).float()
                dist.all_reduce(differences)
                common += differences / contributors
            pieces = common.split([buffer.numel() for buffer in alike.values()])
            result |= {name: piece.view(alike[name].shape) for name, piece in zip(alike, pieces, strict=True)}
        return result

    @contextmanager
    def in_agreement(self) -> Iterator[None]:
        """Collective. Give the model the agreed buffers and rank 0's extra state inside the block.

        Afterwards the model has this rank's own buffers and extra state again.
        """
        world, extra = self._engine.world, copy.deepcopy(self._extra.get())
        put_back_buffers = self._engine.layout.snapshot_buffers()
        try:
            self.assign(self.agreed())
            if self._extra and world.size > 1:
                self._extra.set(objects.decode(world.broadcast_from_main(lambda: objects.encode(extra)), world.device))
            yield
        finally:
            self._extra.set(extra)
            put_back_buffers()

    def assign(self, values: dict[str, Tensor]) -> None:
        """Overwrite each buffer that has an entry in `values`."""
        for name, tensor in values.items():
            self._engine.layout.set_buffer(name, tensor, self._engine.world.device)

    def note_changes(self, before: dict[str, Tensor], passes: int) -> None:
        """Collective. Add notes about the buffers that the first step has changed, other than running statistics.

        Args:
            before: This rank's buffers before the step.
            passes: The number of the step's micro-batches on each rank.
        """
        world, statistics = self._engine.world, set(map(id, blocks.running_statistics(self._engine.tree)))
        changed = tuple(
            (name, fingerprint(buffer))
            for name, buffer in self._engine.layout.buffers.items()
            if id(buffer) not in statistics
            and buffer.layout == torch.strided
            and not (name in before and torch.equal(buffer, before[name]))
        )
        ranks = [set(entries) for entries in world.negotiate("compare the buffers", changed, usual=())]
        if differing := sorted({name for name, _ in set.union(*ranks) - set.intersection(*ranks)}):
            self.notes.append(
                f"each rank changes its own copy of {listing(differing, 3)}, from its own samples. Validation and "
                "checkpoints use the mean over the ranks, or rank 0's copy of a buffer that cannot be averaged"
            )
        if passes > 1 and (names := sorted({name for name, _ in set.union(*ranks)})):
            self.notes.append(f"each of a step's {passes} micro-batches changes {listing(names, 3)}")
