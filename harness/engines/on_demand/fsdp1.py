"""torch's FullyShardedDataParallel: each unit is one flat parameter, cut into equal parts.

It has no public way to say which elements a rank holds, or to gather and reduce outside its own hooks, so this file
uses its private names. tests/compat/test_private_names.py fails when one moves.
"""

import itertools
import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffload, FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp import _runtime_utils as runtime
from torch.distributed.fsdp._common_utils import HandleTrainingState, TrainingState

from harness.compat import cpu_collectives
from harness.compat.host_memory import pinning_optional
from harness.compat.torch_names import reduce_scatter_single
from harness.engines import support
from harness.engines.on_demand.flattening import flat_gradient, split_flat
from harness.engines.on_demand.gathering import UnitState
from harness.engines.on_demand.sharded import Carrier, ShardedEngine
from harness.engines.shards import FlatBuffer, ParamSlice, take_grad


class Fsdp1(ShardedEngine):
    """The engine on torch's older FSDP, nested: one wrapper a unit, inside one for the root."""

    root: Any

    def _wrap(self, carrier: Carrier) -> nn.Module:
        mixed = MixedPrecision(self.precision.dtype, reduce_dtype=torch.float32)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about one rank
            return FullyShardedDataParallel(
                carrier,
                device_id=self.world.device,
                use_orig_params=not support.flattens(self.config),
                mixed_precision=mixed if self.precision.is_mixed else None,
                cpu_offload=CPUOffload(self.config.cpu_offload),
                process_group=self.mesh.group("dp_shard"),
                sharding_strategy=ShardingStrategy.FULL_SHARD,  # under grad_op, it is asked to free later
            )

    def _prepare(self) -> None:
        root = self.root
        with pinning_optional(self.world.device):  # under offload it moves the shards to pinned memory
            runtime._lazy_init(root, root)
        if self._replicas is not None or (self.world.device.type == "cpu" and self.group_size > 1):
            root.register_comm_hook(None, self._reduce_scatter)
        # Not only for speed: gloo's own all-gather leaves views of the result with a thread for a while, which would
        # upset the count of the tensors on a gathered storage.
        for handle in root._all_handles if self.world.device.type == "cpu" and self.group_size > 1 else ():
            handle._all_gather_flat_param = partial(_gather_on_gloo, handle.flat_param, handle.process_group)
        self._offsets: dict[UnitState, list[int]] = {}

    def _reduce_scatter(self, _state: None, full: Tensor, shard: Tensor) -> None:
        (cpu_collectives.reduce_scatter if full.is_cpu else reduce_scatter_single)(
            shard, full, group=self.root.process_group
        )
        if self._replicas is not None:
            self.all_reduce_across_replicas(shard)

    def _list_buffers(self, state: UnitState) -> list[FlatBuffer]:
        handle = state.carrier._handle
        state.carrier._gradient_predivide_factor = state.carrier._gradient_postdivide_factor = 1
        flat = handle.flat_param
        starts = itertools.accumulate(flat._numels_with_padding, initial=0)
        self._offsets[state] = [start for start, pads in zip(starts, flat._is_padding_mask, strict=False) if not pads]
        slices = [
            ParamSlice(it.info, part.intra_param_start_idx or 0, part.offset_in_shard or 0, part.numel_in_shard or 0)
            for it, part in zip(state.bindings, flat._shard_param_infos, strict=True)
        ]
        handle.reshard(False)  # points it at the shards
        handle._skip_writeback_check = True  # nothing else ever assigns to a carrier's parameters
        return [FlatBuffer(flat._local_shard, slices, partial(_take, flat))]

    def _wait_for_update(self) -> None:
        root = self.root
        current = root._device_handle.current_stream()
        runtime._wait_for_computation_stream(current, root._unshard_stream, root._pre_unshard_stream)

    def start_gather(self, carrier: Any) -> None:
        """Collective. On the library's own streams, and under its limit on gathers in flight."""
        runtime._unshard(carrier, carrier._handle, carrier._unshard_stream, carrier._pre_unshard_stream)

    def finish_gather(self, carrier: Any) -> list[Tensor]:
        """The flat parameter."""
        carrier._device_handle.current_stream().wait_stream(carrier._unshard_stream)
        flat = carrier._handle.flat_param.data
        if flat.is_cuda and not carrier._handle.uses_sharded_strategy:
            flat.record_stream(torch.cuda.current_stream())  # under offload, a copy that was made on another stream
        return [flat]

    def split(self, state: UnitState, buffers: list[Tensor]) -> list[Tensor]:
        """A view of the flat parameter for each of the unit's parameters."""
        return split_flat(buffers[0], self._offsets[state], state.bindings)

    def free(self, carrier: Any) -> None:
        """Shrink the flat parameter's storage."""
        runtime._reshard(carrier, carrier._handle, carrier._handle.uses_sharded_strategy)

    def gather_targets(self, carrier: Any) -> list[Tensor]:
        """The library's own tensors on that storage."""
        handle = carrier._handle
        return [handle.flat_param._full_param_padded if handle.uses_sharded_strategy else handle.flat_param._mp_shard]

    def _reduce(self, state: UnitState, gradients: dict[int, Tensor | None]) -> None:
        wrapper = state.carrier
        handle, streams = wrapper._handle, wrapper._device_handle
        flat = handle.flat_param
        length = flat._local_shard.numel() * self.group_size
        gradient = flat_gradient(gradients, self._offsets[state], length, self.world.device)
        if state.buffers is not None:
            handle.reshard(False)  # it checks the gradient against the shard
        held = flat.data
        flat.data = gradient  # a gradient must have the shape and the device of its parameter
        flat.grad, flat.data = gradient.detach(), held
        wrapper.training_state, handle._training_state = (
            TrainingState.FORWARD_BACKWARD,
            HandleTrainingState.BACKWARD_POST,
        )
        wrapper._post_backward_stream.wait_stream(streams.current_stream())
        with streams.stream(wrapper._post_backward_stream):
            if handle.uses_sharded_strategy:
                runtime._reduce_grad(wrapper, handle)
            else:  # one rank, which has nothing to reduce
                flat._saved_grad_shard = take_grad(flat)
                runtime._offload_grad(wrapper, handle, gradient)
        if gradient.is_cuda:
            gradient.record_stream(wrapper._post_backward_stream)
        wrapper.training_state, handle._training_state = TrainingState.IDLE, HandleTrainingState.IDLE

    def _finish_reductions(self) -> None:
        if self.world.device.type == "cuda":
            current = torch.cuda.current_stream()
            current.wait_stream(self.root._post_backward_stream)
            if self.config.cpu_offload:
                current.synchronize()


def _gather_on_gloo(flat: Tensor, group: Any, full: Tensor) -> Tensor:
    cpu_collectives.all_gather(full, flat, group)
    return full


def _take(flat: Any) -> Tensor | None:
    gradient = vars(flat).pop("_saved_grad_shard")
    for original in flat._params or []:  # with use_orig_params, views of the same gradient
        original.grad = None
    # Under offload there is one buffer, which every reduction overwrites.
    return flat._cpu_grad.clone() if hasattr(flat, "_cpu_grad") else gradient
