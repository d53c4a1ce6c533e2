"""torch's `fully_shard`: each parameter is cut along its first dimension."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from harness.compat import cpu_collectives, fsdp2_patches
from harness.engines.base import Engine, Footprint
from harness.engines.layout import Unit
from harness.engines.shards import FlatBuffer, ParamSlice, take_grad

_SMALL_MODEL = 32_000_000  # parameters whose full fp32 gradient (128 MB) any device can spare


class Fsdp2(Engine):
    """The engine on torch's `fully_shard`."""

    footprint = Footprint(gather_copies=1.0, gradient_copies=1.5)
    _all_gathered_once = False

    @cached_property
    def mesh(self) -> DeviceMesh:
        """The ranks' device mesh, made once for all units."""
        return self._mesh()

    def _wrap(self, unit: Unit, module: nn.Module) -> nn.Module:
        on_cuda = self.world.device.type == "cuda"
        half = self.precision.dtype if self.precision.is_mixed else None
        sharded: Any = fully_shard(
            module,
            mesh=self.mesh,
            reshard_after_forward=self.config.sharding != "grad_op" and bool(unit.path),
            mp_policy=MixedPrecisionPolicy(half, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pin_memory=on_cuda) if self.config.cpu_offload else OffloadPolicy(),
        )
        if on_cuda:
            fsdp2_patches.wait_for_unused_prefetch()
        else:
            sharded.set_custom_all_gather(_AllGather())
            sharded.set_custom_reduce_scatter(_ReduceScatter())
        return sharded

    def _list_buffers(self) -> list[FlatBuffer]:
        buffers = []
        for param in self.layout.params:
            values = _local(param.tensor).detach().view(-1)
            rows_before = self.world.rank % self.group_size * math.ceil((param.shape or [1])[0] / self.group_size)
            start = min(rows_before * param.shape[1:].numel(), param.shape.numel())
            buffers.append(
                FlatBuffer(values, [ParamSlice(param, start, 0, values.numel())], partial(_take, param.tensor))
            )
        return buffers

    def _drop_gathered(self) -> None:
        for module in self.root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _postponing_reduction(self) -> AbstractContextManager[Any] | None:
        small = sum(param.shape.numel() for param in self.layout.params) <= _SMALL_MODEL
        return self._without_sync() if small or self.config.sharding == "grad_op" else None

    @contextmanager
    def _without_sync(self) -> Iterator[None]:
        root: Any = self.root
        if not self._all_gathered_once:  # without sync, FSDP2 fails on a unit that has never run
            self._all_gathered_once = True
            for module in (module for module in root.modules() if isinstance(module, FSDPModule)):
                module.unshard()
                module.reshard()
        root.set_requires_gradient_sync(False)
        yield
        root.set_requires_gradient_sync(True)


def _local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor  # type: ignore[attr-defined]  # to_local() adds an autograd node a tensor and step


def _take(parameter: Tensor) -> Tensor | None:
    gradient = take_grad(parameter)
    return None if gradient is None else _local(gradient)


class _Buffers:
    def allocate(self, size: tuple[int, ...], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class _AllGather(_Buffers):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> None:
        cpu_collectives.all_gather(output_tensor, input_tensor, group)


class _ReduceScatter(_Buffers):
    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, op: Any, async_op: bool = False
    ) -> None:
        cpu_collectives.reduce_scatter(output_tensor, input_tensor, group)
        if op == dist.ReduceOp.AVG:
            output_tensor /= group.size()
