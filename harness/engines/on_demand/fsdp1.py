"""The on-demand engine on torch's FullyShardedDataParallel (FSDP1), which cuts a flat parameter into equal parts.

FSDP1 has no public way to tell which elements a rank holds, or to unshard and reduce outside its own hooks. So this
module uses its private names. tests/compat/test_private_names.py fails when one of those names moves.

A *unit* is a module whose parameters are unsharded together. FSDP1 wraps a `UnitParamGroup` in place of each unit.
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

from harness.compat.host_memory import pinning_optional
from harness.compat.torch_names import reduce_scatter_single
from harness.distributed.cpu import shared_memory
from harness.engines import support
from harness.engines.on_demand.gradients import flat_gradient
from harness.engines.on_demand.sharded import ShardedEngine, UnitParamGroup
from harness.engines.on_demand.unsharding import UnitState
from harness.engines.shards import FlatBuffer, ParamSlice, take_grad


class Fsdp1(ShardedEngine):
    """The on-demand engine that shards with FSDP1. Each unit has a wrapper, nested inside the root's wrapper."""

    root: Any

    def _wrap(self, param_group: UnitParamGroup) -> nn.Module:
        mixed = MixedPrecision(self.precision.dtype, reduce_dtype=torch.float32)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # FSDP1 warns that it does not shard on one rank
            return FullyShardedDataParallel(
                param_group,
                device_id=self.world.device,
                use_orig_params=not support.flattens(self.config),
                mixed_precision=mixed if self.precision.is_mixed else None,
                cpu_offload=CPUOffload(self.config.cpu_offload),
                process_group=self.mesh.group("dp_shard"),
                sharding_strategy=ShardingStrategy.FULL_SHARD,  # for grad_op, the engine just reshards later
            )

    def _initialize_library(self) -> None:
        root = self.root
        with pinning_optional(self.world.device):  # under offload, FSDP1 moves the shards to pinned memory
            runtime._lazy_init(root, root)
        shards_on_cpu = self.world.device.type == "cpu" and self.group_size > 1
        if self._replicate_group is not None or shards_on_cpu:
            root.register_comm_hook(None, self._reduce_scatter)
        if shards_on_cpu:
            # Replace gloo's all-gather with the harness's own. After gloo's all-gather, one of gloo's threads holds
            # views of the result for a while. The engine does not reshard a unit while the user's code holds views of
            # its weights, and it would mistake gloo's views for the user's.
            for handle in root._all_handles:
                handle._all_gather_flat_param = partial(_all_gather_on_cpu, handle.flat_param, handle.process_group)

    def _reduce_scatter(self, _state: None, full: Tensor, shard: Tensor) -> None:
        """Collective. Reduce-scatter `full` into `shard`, and sum over any replicas. This is FSDP1's comm hook."""
        reduce_scatter = shared_memory.reduce_scatter if full.is_cpu else reduce_scatter_single
        reduce_scatter(shard, full, group=self.root.process_group)
        if self._replicate_group is not None:
            self.all_reduce_across_replicas(shard)

    def _list_buffers(self, state: UnitState) -> list[FlatBuffer]:
        handle = state.param_group._handle
        state.param_group._gradient_predivide_factor = state.param_group._gradient_postdivide_factor = 1
        flat = handle.flat_param
        starts = itertools.accumulate(flat._numels_with_padding, initial=0)
        state.offsets = [start for start, pads in zip(starts, flat._is_padding_mask, strict=False) if not pads]
        params = [binding.info for binding in state.bindings]
        slices = [
            ParamSlice(param, part.intra_param_start_idx or 0, part.offset_in_shard or 0, part.numel_in_shard or 0)
            for param, part in zip(params, flat._shard_param_infos, strict=True)
        ]
        handle.reshard(False)  # this points the flat parameter at its shard
        handle._skip_writeback_check = True  # no other code ever assigns to a parameter group's parameters
        return [FlatBuffer(flat._local_shard, slices, partial(_take_gradient, flat))]

    def _wait_for_update(self) -> None:
        root = self.root
        current = root._device_handle.current_stream()
        runtime._wait_for_computation_stream(current, root._unshard_stream, root._pre_unshard_stream)

    def start_unshard(self, param_group: Any) -> None:
        """Collective. Start the all-gather on FSDP1's own streams, under its limit on all-gathers in flight."""
        runtime._unshard(param_group, param_group._handle, param_group._unshard_stream, param_group._pre_unshard_stream)

    def finish_unshard(self, param_group: Any) -> list[Tensor]:
        """Wait for the all-gather, and return the unsharded flat parameter."""
        param_group._device_handle.current_stream().wait_stream(param_group._unshard_stream)
        flat = param_group._handle.flat_param.data
        if flat.is_cuda and not param_group._handle.uses_sharded_strategy:
            flat.record_stream(torch.cuda.current_stream())  # under offload, it was allocated on another stream
        return [flat]

    def reshard(self, param_group: Any) -> None:
        """Free the storage of the unsharded flat parameter."""
        runtime._reshard(param_group, param_group._handle, param_group._handle.uses_sharded_strategy)

    def unshard_outputs(self, param_group: Any) -> list[Tensor]:
        """Return the padded flat parameter or, where one rank holds the whole unit, its half-precision copy."""
        handle = param_group._handle
        return [handle.flat_param._full_param_padded if handle.uses_sharded_strategy else handle.flat_param._mp_shard]

    def _reduce(self, state: UnitState, gradients: dict[int, Tensor | None]) -> None:
        wrapper = state.param_group
        handle, device_module = wrapper._handle, wrapper._device_handle
        flat = handle.flat_param
        length = flat._local_shard.numel() * self.group_size
        gradient = flat_gradient(gradients, state.offsets, length, self.world.device)
        if state.unsharded is not None:
            handle.reshard(False)  # FSDP1 checks the reduced gradient against the flat parameter's shape
        data = flat.data
        flat.data = gradient  # a gradient must have the shape and the device of its parameter
        flat.grad = gradient.detach()
        flat.data = data
        wrapper.training_state = TrainingState.FORWARD_BACKWARD
        handle._training_state = HandleTrainingState.BACKWARD_POST
        wrapper._post_backward_stream.wait_stream(device_module.current_stream())
        with device_module.stream(wrapper._post_backward_stream):
            if handle.uses_sharded_strategy:
                runtime._reduce_grad(wrapper, handle)
            else:  # a single rank has nothing to reduce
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


def _all_gather_on_cpu(flat: Tensor, group: Any, full: Tensor) -> Tensor:
    shared_memory.all_gather(full, flat, group)
    return full


def _take_gradient(flat: Any) -> Tensor | None:
    """Remove the reduced gradient from the flat parameter `flat`, and return it."""
    gradient = vars(flat).pop("_saved_grad_shard")
    for original in flat._params or []:  # with use_orig_params, these hold views of the same gradient
        original.grad = None
    # Under offload every reduction overwrites the same host buffer, so the gradient must be copied.
    return flat._cpu_grad.clone() if hasattr(flat, "_cpu_grad") else gradient
