"""torch's `fully_shard`: each parameter is cut along its first dimension.

It has no public way to reduce given gradients, so this file uses the private names of its parameter groups.
tests/compat/test_private_names.py fails when one moves.
"""

import math
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from harness.engines import collectives
from harness.engines.on_demand.flattening import main_dtype
from harness.engines.on_demand.gathering import UnitState
from harness.engines.on_demand.sharded import Carrier, ShardedEngine
from harness.engines.shards import FlatBuffer, ParamSlice, take_grad

_SMALL_MODEL = 32_000_000  # parameters whose full fp32 gradient (128 MB) any device can spare


class Fsdp2(ShardedEngine):
    """The engine on torch's `fully_shard`."""

    copies_on_one_rank = True

    @cached_property
    def _is_small(self) -> bool:
        return sum(param.shape.numel() for param in self.layout.params if not param.never_trains) <= _SMALL_MODEL

    def _wrap(self, carrier: Carrier) -> nn.Module:
        on_cuda = self.world.device.type == "cuda"
        half = self.precision.dtype if self.precision.is_mixed else None
        sharded: Any = fully_shard(
            carrier,
            mesh=self.mesh.device_mesh["dp_shard"],
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(half, reduce_dtype=torch.float32),
            offload_policy=CPUOffloadPolicy(pin_memory=on_cuda) if self.config.cpu_offload else OffloadPolicy(),
        )
        sharded.set_reshard_after_backward(False, recurse=False)
        collectives.configure_fsdp2(sharded, self.world)
        if self._replicas is not None:
            sharded.set_all_reduce_hook(self.all_reduce_across_replicas)
        return sharded

    def _prepare(self) -> None:
        self._library: Any = self.root._get_fsdp_state()  # type: ignore[operator]
        self._library._lazy_init()
        self._groups = {it.carrier: it.carrier._get_fsdp_state()._fsdp_param_group for it in self._states}

    def _list_buffers(self, state: UnitState) -> list[FlatBuffer]:
        buffers = []
        for binding, sharded in zip(state.bindings, state.carrier.parameters(recurse=False), strict=True):
            param, values = binding.info, _local(sharded).detach().view(-1)
            rows_before = self.mesh.coordinate("dp_shard") * math.ceil((param.shape or [1])[0] / self.group_size)
            start = min(rows_before * param.shape[1:].numel(), param.shape.numel())
            buffers.append(FlatBuffer(values, [ParamSlice(param, start, 0, values.numel())], partial(_take, sharded)))
        return buffers

    def _postpones(self) -> bool:
        return self._is_small or self.config.sharding == "grad_op"

    def _wait_for_update(self) -> None:
        streams, current = self._library._comm_ctx, self._library._device_handle.current_stream()
        streams.all_gather_copy_in_stream.wait_stream(current)
        streams.all_gather_stream.wait_stream(current)

    def start_gather(self, carrier: Any) -> None:
        """Collective. On the library's own streams, as it prefetches in backward."""
        group = self._groups[carrier]
        group._prefetch_unshard(group, "backward")

    def finish_gather(self, carrier: Any) -> list[Tensor]:
        """One tensor for each parameter."""
        group = self._groups[carrier]
        group.wait_for_unshard()
        return [param.unsharded_param.data for param in group.fsdp_params]

    def free(self, carrier: Any) -> None:
        """Shrink the gathered tensors' storage."""
        self._groups[carrier].reshard()

    def gather_targets(self, carrier: Any) -> list[Tensor]:
        """The library's own tensors on that storage."""
        return [
            it
            for param in self._groups[carrier].fsdp_params
            for it in (*param.all_gather_outputs, param.unsharded_param)
        ]

    def _reduce(self, state: UnitState, gradients: dict[int, Tensor | None]) -> None:
        group = self._groups[state.carrier]
        if not hasattr(group.fsdp_params[0], "_unsharded_param"):  # it passes over a unit that it has never gathered
            self.start_gather(state.carrier)
            self.finish_gather(state.carrier)
            self.free(state.carrier)
        dtype = main_dtype(gradients)  # it casts them to fp32 itself
        for position in list(gradients):
            param, gradient = group.fsdp_params[position], gradients.pop(position)
            if gradient is None:
                gradient = torch.zeros(param.unsharded_param.shape, dtype=dtype, device=self.world.device)
            elif gradient.dtype != dtype or not gradient.dim():
                gradient = gradient.to(dtype).reshape(param.unsharded_param.shape)
            param.unsharded_accumulated_grad = gradient
        gradient = None
        group.post_backward()

    def _finish_reductions(self) -> None:
        self._library._root_post_backward_final_callback()


def _local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor  # type: ignore[attr-defined]  # to_local() adds an autograd node a tensor and step


def _take(parameter: Tensor) -> Tensor | None:
    gradient = take_grad(parameter)
    return None if gradient is None else _local(gradient)
