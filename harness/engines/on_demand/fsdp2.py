"""The on-demand engine on torch's `fully_shard` (FSDP2), which shards each parameter along its first dimension.

FSDP2 has no public way to reduce given gradients, so this module uses the private names of its `FSDPParamGroup`.
tests/compat/test_private_names.py fails when one of those names moves.

A *unit* is a module whose parameters are unsharded together. FSDP2 wraps a `UnitParamGroup` in place of each unit.
"""

import math
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from harness.engines import collectives
from harness.engines.on_demand.gradients import main_dtype
from harness.engines.on_demand.sharded import ShardedEngine, UnitParamGroup
from harness.engines.on_demand.unsharding import UnitState
from harness.engines.shards import FlatBuffer, ParamSlice, take_grad

_SMALL_MODEL = 32_000_000  # in elements; any device can spare the 128 MB that such a model's full gradient takes


class Fsdp2(ShardedEngine):
    """The on-demand engine that shards with FSDP2."""

    copies_on_one_rank = True

    @cached_property
    def _is_small(self) -> bool:
        """Whether the full gradients of the model are small enough to accumulate on each rank, under `no_sync`."""
        return sum(param.shape.numel() for param in self.layout.params if not param.never_trains) <= _SMALL_MODEL

    def _wrap(self, param_group: UnitParamGroup) -> nn.Module:
        half = self.precision.dtype if self.precision.is_mixed else None
        sharded = collectives.summing_fsdp2(
            param_group,
            self.world,
            self.config.cpu_offload,
            mesh=self.mesh.device_mesh["dp_shard"],
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(half, reduce_dtype=torch.float32),
        )
        sharded.set_reshard_after_backward(False, recurse=False)
        if self._replicate_group is not None:
            sharded.set_all_reduce_hook(self.all_reduce_across_replicas)
        return sharded

    def _initialize_library(self) -> None:
        self._fsdp_state: Any = self.root._get_fsdp_state()  # type: ignore[operator]
        self._fsdp_state._lazy_init()
        modules = [state.param_group for state in self._states]
        self._fsdp_groups = {module: module._get_fsdp_state()._fsdp_param_group for module in modules}

    def _list_buffers(self, state: UnitState) -> list[FlatBuffer]:
        buffers = []
        for binding, sharded in zip(state.bindings, state.param_group.parameters(recurse=False), strict=True):
            param = binding.info
            values = _local(sharded).detach().view(-1)
            rows_before = self.mesh.coordinate("dp_shard") * math.ceil((param.shape or [1])[0] / self.group_size)
            start = min(rows_before * param.shape[1:].numel(), param.shape.numel())
            part = ParamSlice(param, start, 0, values.numel())
            buffers.append(FlatBuffer(values, [part], partial(_take_gradient, sharded)))
        return buffers

    def _uses_no_sync(self) -> bool:
        return self._is_small or self.config.sharding == "grad_op"

    def _wait_for_update(self) -> None:
        streams, current = self._fsdp_state._comm_ctx, self._fsdp_state._device_handle.current_stream()
        streams.all_gather_copy_in_stream.wait_stream(current)
        streams.all_gather_stream.wait_stream(current)

    def start_unshard(self, param_group: Any) -> None:
        """Collective. Start the all-gather on FSDP2's own streams, as its backward prefetch does."""
        group = self._fsdp_groups[param_group]
        group._prefetch_unshard(group, "backward")

    def finish_unshard(self, param_group: Any) -> list[Tensor]:
        """Wait for the all-gather, and return one unsharded tensor for each parameter."""
        group = self._fsdp_groups[param_group]
        group.wait_for_unshard()
        return [param.unsharded_param.data for param in group.fsdp_params]

    def reshard(self, param_group: Any) -> None:
        """Free the storage of the unsharded parameters."""
        self._fsdp_groups[param_group].reshard()

    def unshard_outputs(self, param_group: Any) -> list[Tensor]:
        """Return the all-gather outputs and the unsharded parameters."""
        params = self._fsdp_groups[param_group].fsdp_params
        return [tensor for param in params for tensor in (*param.all_gather_outputs, param.unsharded_param)]

    def _reduce(self, state: UnitState, gradients: dict[int, Tensor | None]) -> None:
        group = self._fsdp_groups[state.param_group]
        # FSDP2 does not reduce the gradients of a group that has never been unsharded, so unshard such a group once.
        if not hasattr(group.fsdp_params[0], "_unsharded_param"):
            self.start_unshard(state.param_group)
            self.finish_unshard(state.param_group)
            self.reshard(state.param_group)
        dtype = main_dtype(gradients)  # FSDP2 needs one dtype, and casts to fp32 itself
        for position in list(gradients):
            param, gradient = group.fsdp_params[position], gradients.pop(position)
            if gradient is None:
                gradient = torch.zeros(param.unsharded_param.shape, dtype=dtype, device=self.world.device)
            elif gradient.dtype != dtype or not gradient.dim():
                gradient = gradient.to(dtype).reshape(param.unsharded_param.shape)
            param.unsharded_accumulated_grad = gradient
        gradient = None  # drop the loop's reference, so that FSDP2 can free the last gradient too
        group.post_backward()

    def _finish_reductions(self) -> None:
        self._fsdp_state._root_post_backward_final_callback()


def _local(tensor: Tensor) -> Tensor:
    """Return a DTensor's local tensor. `to_local()` would add an autograd node for each tensor in each step."""
    return tensor._local_tensor  # type: ignore[attr-defined]


def _take_gradient(parameter: Tensor) -> Tensor | None:
    gradient = take_grad(parameter)
    return None if gradient is None else _local(gradient)
