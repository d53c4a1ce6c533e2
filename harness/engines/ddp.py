"""torch's DistributedDataParallel: every rank holds the whole model."""

import warnings
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.compat import cpu_collectives
from harness.engines.base import Engine, Footprint
from harness.engines.layout import Unit
from harness.engines.shards import FlatBuffer, ParamSlice, take_grad


class Ddp(Engine):
    """The engine that shards nothing, and only averages gradients."""

    footprint = Footprint(gathers=False)

    def _wrap(self, unit: Unit, module: nn.Module) -> nn.Module:
        if not any(param.trainable for param in unit.params):
            return module  # DDP refuses a model with nothing to train, which evaluation may have
        # Ranks start from the same weights already, and buffers are reconciled only when they are read.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # torch 2.11 lacks the new name of broadcast_buffers
            ddp = DistributedDataParallel(
                module, broadcast_buffers=False, init_sync=False, gradient_as_bucket_view=True
            )
        if self.world.device.type == "cpu" and 1 < self.world.size == self.world.local_size:
            ddp.register_comm_hook(None, _average_in_shared_memory)
        return ddp

    def _list_buffers(self) -> list[FlatBuffer]:
        return [
            FlatBuffer(
                it.tensor.data.view(-1),
                [ParamSlice(it, 0, 0, it.shape.numel())],
                partial(_take, it.tensor, it.tensor.data),
            )
            for it in self.layout.params
        ]

    def _drop_gathered(self) -> None:
        """Nothing is ever gathered."""

    def _postponing_reduction(self) -> AbstractContextManager[Any]:
        return self.root.no_sync()  # type: ignore[operator]

    def describe(self) -> str:
        """The same line as for the others, but saying that nothing is sharded."""
        return super().describe().replace("sharding=full", "not sharded")


def _average_in_shared_memory(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    cpu_collectives.average(bucket.buffer())
    done: torch.futures.Future[Tensor] = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def _take(parameter: Tensor, storage: Tensor) -> Tensor | None:
    if parameter.data_ptr() != storage.data_ptr():  # the model assigned to .data, as max-norm layers do
        parameter.data = storage.copy_(parameter.data)
    return take_grad(parameter)
