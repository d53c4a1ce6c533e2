"""torch's FullyShardedDataParallel: each unit is one flat parameter, cut into equal parts.

It has no public way to say which elements a rank holds, so this file reads the flat parameter's private fields.
tests/compat/test_private_names.py fails when one moves.
"""

import warnings
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp._runtime_utils import _lazy_init

from harness.compat import cpu_collectives
from harness.compat.host_memory import cpu_with_synchronisable_stream, pinning_optional
from harness.engines.base import Engine, Footprint
from harness.engines.layout import Unit
from harness.engines.shards import FlatBuffer, ParamSlice, take_grad


class Fsdp1(Engine):
    """The engine on torch's older FSDP, nested: one wrapper a unit, inside one for the root."""

    footprint = Footprint(gather_copies=1.0, gradient_copies=1.0)

    @cached_property
    def _placement(self) -> dict[str, Any]:
        if self.group_size < self.world.size:
            return {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": self._mesh()}
        keeps = self.config.sharding == "grad_op"
        return {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP if keeps else ShardingStrategy.FULL_SHARD}

    def _wrap(self, unit: Unit, module: nn.Module) -> nn.Module:
        self._thaw_for_flattening(unit)
        mixed = MixedPrecision(self.precision.dtype, reduce_dtype=torch.float32, cast_root_forward_inputs=False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about one rank, and about frozen parameters beside trainable ones
            return FullyShardedDataParallel(
                module,
                device_id=self.world.device,
                use_orig_params=not self.flattens,
                mixed_precision=mixed if self.precision.is_mixed else None,
                cpu_offload=CPUOffload(self.config.cpu_offload),
                **self._placement,
            )

    def _list_buffers(self) -> list[FlatBuffer]:
        root: Any = self.root
        # Otherwise the first forward does this, and under offload it moves the shards to pinned memory.
        with pinning_optional(self.world.device):
            _lazy_init(root, root)
        if self.world.device.type == "cpu" and self.config.cpu_offload:
            root._device_handle = cpu_with_synchronisable_stream(root._device_handle)
        if self.world.device.type == "cpu" and 1 < self.group_size == self.world.size:
            root.register_comm_hook(None, self._reduce_on_gloo)
            for handle in root._all_handles:
                handle._all_gather_flat_param = partial(_gather_on_gloo, handle.flat_param)
        params = {(id(module), name): param for param in self.layout.params for module, name in param.sites}
        buffers = []
        for handle in root._all_handles:
            flat = handle.flat_param
            slices = [
                ParamSlice(
                    params[id(where.module), where.param_name],
                    part.intra_param_start_idx or 0,
                    part.offset_in_shard or 0,
                    part.numel_in_shard or 0,
                )
                for where, part in zip(flat._param_infos, flat._shard_param_infos, strict=True)
            ]
            flat.data = flat._local_shard
            if not self.flattens:
                handle._use_sharded_views()
            buffers.append(FlatBuffer(flat._local_shard, slices, partial(_take, handle)))
        return buffers

    def _drop_gathered(self) -> None:
        for handle in self.root._all_handles:  # type: ignore[union-attr]
            if handle.uses_sharded_strategy and not handle.needs_unshard():
                handle._free_unsharded_flat_param()

    def _reduce_on_gloo(self, _state: None, full: Tensor, shard: Tensor) -> None:
        cpu_collectives.reduce_scatter(shard, full)
        shard /= self.world.size


def _gather_on_gloo(flat: Tensor, full: Tensor) -> Tensor:
    cpu_collectives.all_gather(full, flat)
    return full


def _take(handle: Any) -> Tensor | None:
    flat = handle.flat_param
    if flat._params and not (flat.requires_grad or handle.uses_sharded_strategy):
        # On one rank, backward leaves a frozen unit's modules holding plain views. The next forward would take those
        # for parameters that the user has put there, and fail on a tied one.
        handle._use_sharded_views()
    gradient = take_grad(flat)
    for original in flat._params or []:  # with use_orig_params, views of the same gradient
        original.grad = None
    if hasattr(flat, "_cpu_grad"):  # under offload, one buffer that every backward overwrites
        gradient = flat._cpu_grad.clone()
        flat._cpu_grad.zero_()
    return gradient
