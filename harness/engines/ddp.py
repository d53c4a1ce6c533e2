"""torch's DistributedDataParallel: every rank holds the whole model."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from harness.engines.base import Engine, Footprint
from harness.engines.layout import Unit
from harness.engines.shards import Block, Piece, take_grad


class Ddp(Engine):
    footprint = Footprint(gathers=False)

    def _wrap(self, unit: Unit, module: nn.Module) -> nn.Module:
        if not any(entry.trainable for entry in unit.entries):
            return module  # DDP refuses a model with nothing to train, which evaluation may have
        # Ranks start from the same weights already, and buffers are reconciled only when they are read.
        return DistributedDataParallel(module, broadcast_buffers=False, init_sync=False, gradient_as_bucket_view=True)

    def _list_blocks(self) -> list[Block]:
        return [
            Block(
                entry.tensor.data.view(-1), [Piece(entry, 0, 0, entry.shape.numel())], partial(take_grad, entry.tensor)
            )
            for entry in self.layout.entries
        ]

    def release(self) -> None:
        """Nothing is ever gathered."""

    def _postponing_reduction(self) -> AbstractContextManager[Any]:
        return self.root.no_sync()  # type: ignore[operator]

    def describe(self) -> str:
        return super().describe().replace("sharding=full", "not sharded")
