"""One value for buffers that drift apart across ranks, as BatchNorm's statistics do."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from harness.engines.base import Engine


class RankBuffers:
    """This rank's copy of the model's buffers."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.notes: list[str] = []
        self.has_seen_data = False  # whether this rank has had a sample that was not padding

    def record_data(self, seen: bool = True) -> None:
        """Note whether this rank's buffers reflect any samples, and so count in the mean."""
        self.has_seen_data = seen

    def own(self) -> dict[str, Tensor]:
        """Copies of the values on this rank."""
        return {name: buffer.clone() for name, buffer in self._engine.layout.buffers.items()}

    def agreed(self) -> dict[str, Tensor]:
        """Collective. Floats are averaged over the ranks that have had samples; other buffers are rank 0's."""
        world, buffers = self._engine.world, self._engine.layout.buffers
        if world.size == 1 or not buffers:
            return self.own()
        voters = max(1.0, world.all_reduce_sum([self.has_seen_data])[0])
        result: dict[str, Tensor] = {}
        for dtype in dict.fromkeys(buffer.dtype for buffer in buffers.values()):
            alike = {name: buffer for name, buffer in buffers.items() if buffer.dtype == dtype}
            own = torch.cat([buffer.reshape(-1) for buffer in alike.values()])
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
        """Collective. Use the agreed values inside the block; each rank then gets its own back."""
        own = self.own()
        self.assign(self.agreed())
        try:
            yield
        finally:
            self.assign(own)

    def assign(self, values: dict[str, Tensor]) -> None:
        """Overwrite the buffers that `values` names."""
        for name, buffer in self._engine.layout.buffers.items():
            if name in values:
                buffer.data.copy_(values[name])
