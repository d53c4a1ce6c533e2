"""One value for buffers that drift apart across ranks, as BatchNorm's statistics do, and for modules' extra state."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from harness.checkpoint import objects
from harness.engines import blocks
from harness.engines.base import Engine
from harness.engines.on_demand.changes import fingerprint
from harness.errors import Refusal, listing
from harness.init.state_dicts import ExtraStates


class RankBuffers:
    """This rank's copy of the model's buffers."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._extra = engine, ExtraStates(engine.tree)
        self.notes: list[str] = []
        self.has_seen_data = False  # whether this rank has had a sample that was not padding

    def record_data(self, seen: bool = True) -> None:
        """Note whether this rank's buffers reflect any samples, and so count in the mean."""
        self.has_seen_data = seen

    def require_dense(self) -> None:
        """Refuse a buffer that could be neither saved nor compared between ranks."""
        if sparse := [name for name, it in self._engine.layout.buffers.items() if it.layout != torch.strided]:
            raise Refusal(
                f"sparse buffers cannot be saved: {listing(sparse)}.",
                "Register them with persistent=False, or densely.",
            )

    def own(self) -> dict[str, Tensor]:
        """Copies of the values on this rank."""
        return {name: buffer.clone() for name, buffer in self._engine.layout.buffers.items()}

    def agreed(self) -> dict[str, Tensor]:
        """Collective. Floats are averaged over the ranks that have had samples; other buffers are rank 0's.

        One that ranks have in different shapes, or that some lack, is that of the first rank that has it.
        """
        world, buffers = self._engine.world, self._engine.layout.buffers
        if world.size == 1:
            return self.own()
        kinds = tuple((name, buffer.shape, buffer.dtype) for name, buffer in buffers.items())
        all_kinds = world.poll("compare the buffers", kinds, usual=())
        result: dict[str, Tensor] = {}
        shared = set.intersection(*map(set, all_kinds))
        even = [name for name, *kind in all_kinds[0] if (name, *kind) in shared]
        if len(all_kinds) > 1:
            for uneven in reversed(world.gather({name: it.cpu() for name, it in buffers.items() if name not in even})):
                result |= {name: it.to(world.device) for name, it in uneven.items()}
        voters = max(1.0, world.all_reduce_sum([self.has_seen_data])[0]) if even else 1.0
        for dtype in dict.fromkeys(buffers[name].dtype for name in even):
            alike = {name: buffers[name] for name in even if buffers[name].dtype == dtype}
            own = torch.cat([buffer.detach().reshape(-1) for buffer in alike.values()])
            common = own.clone()
            dist.broadcast(common.view(torch.uint8), 0)
            if dtype.is_floating_point:
                # As a mean of differences, so that buffers which are equal already stay so to the last bit.
                differences = torch.where((own != common) & self.has_seen_data, own - common, 0).float()
                dist.all_reduce(differences)
                common += differences / voters
            pieces = common.split([buffer.numel() for buffer in alike.values()])
            result |= {name: piece.view(it.shape) for (name, it), piece in zip(alike.items(), pieces, strict=True)}
        return result

    @contextmanager
    def in_agreement(self) -> Iterator[None]:
        """Collective. Use the agreed values and rank 0's extra state inside the block; each rank then gets its own."""
        world, extra = self._engine.world, copy.deepcopy(self._extra.get())
        put_back_buffers = self._engine.layout.remember_buffers()
        try:
            self.assign(self.agreed())
            if self._extra and world.size > 1:
                self._extra.set(objects.decode(world.broadcast_from_main(lambda: objects.encode(extra)), world.device))
            yield
        finally:
            self._extra.set(extra)
            put_back_buffers()

    def assign(self, values: dict[str, Tensor]) -> None:
        """Overwrite the buffers that `values` names."""
        for name, tensor in values.items():
            self._engine.layout.set_buffer(name, tensor, self._engine.world.device)

    def note_changes(self, before: dict[str, Tensor], passes: int) -> None:
        """Collective. Say if a step of so many micro-batches has changed buffers otherwise than one forward would."""
        world, statistics = self._engine.world, set(map(id, blocks.running_statistics(self._engine.tree)))
        changed = tuple(
            (name, fingerprint(buffer))
            for name, buffer in self._engine.layout.buffers.items()
            if id(buffer) not in statistics
            and buffer.layout == torch.strided
            and not (name in before and torch.equal(buffer, before[name]))
        )
        ranks = [set(it) for it in world.poll("compare the buffers", changed, usual=())]
        if differing := sorted({name for name, _ in set.union(*ranks) - set.intersection(*ranks)}):
            self.notes.append(
                f"each rank changes its own copy of {listing(differing, 3)}, from its own samples. Validation and "
                "checkpoints use the mean over the ranks, or rank 0's where there is none"
            )
        if passes > 1 and (names := sorted({name for name, _ in set.union(*ranks)})):
            self.notes.append(f"each of a step's {passes} micro-batches changes {listing(names, 3)}")
