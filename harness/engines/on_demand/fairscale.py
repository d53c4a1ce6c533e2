"""fairscale's FullyShardedDataParallel, nested: one wrapper a unit, inside one for the root.

fairscale is frozen at 0.4.13, and has no public way to reach a rank's shard, or to gather and reduce outside its own
hooks, so this file uses its private names. tests/compat/test_private_names.py fails when one moves.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from fairscale.nn.data_parallel import fully_sharded_data_parallel as library
from fairscale.nn.data_parallel.fully_sharded_data_parallel import FullyShardedDataParallel, TrainingState
from torch import Tensor, nn

from harness.compat import fairscale_patches
from harness.compat.fairscale_scaler import MendedScaler
from harness.compat.host_memory import pinning_optional
from harness.engines import support
from harness.engines.on_demand.flattening import flat_gradient, split_flat
from harness.engines.on_demand.gathering import UnitState
from harness.engines.on_demand.sharded import Carrier, ShardedEngine
from harness.engines.shards import FlatBuffer, aligned, aligned_offsets, slices_of_flat, take_grad

_WORTH_A_GATHER = 2**19  # elements
_MOST_IN_FLIGHT = 2  # as under FSDP1's limit_all_gathers


class Fairscale(ShardedEngine):
    """The engine on fairscale's FSDP."""

    root: Any

    def _wrap(self, carrier: Carrier) -> nn.Module:
        fairscale_patches.install(self.world.device.type)
        self._flattens = support.flattens(self.config)
        for parameter in carrier.parameters(recurse=False):
            if self._flattens:
                padding = aligned(parameter.numel()) - parameter.numel()
                parameter.data = nn.functional.pad(parameter.data.view(-1), (0, padding)) if padding else parameter.data
            if self.config.cpu_offload:
                parameter.data = parameter.data.cpu()
        return _Wrapper(
            carrier,
            process_group=dist.group.WORLD,
            # On CUDA, fairscale's default second group lets reductions overlap with gathers.
            **({} if self.world.device.type == "cuda" else {"process_group_reduce_scatter": dist.group.WORLD}),
            flatten_parameters=self._flattens,
            mixed_precision=self.precision.is_mixed,
            fp32_reduce_scatter=self.precision.is_mixed,
            compute_dtype=self.precision.dtype,
            compute_device=self.world.device,
            move_params_to_cpu=self.config.cpu_offload,
            bucket_cap_mb=0,  # a flat parameter is a bucket already, and for others _UnitReducer makes one
        )

    def _prepare(self) -> None:
        self._freed: deque[torch.cuda.Event] = deque(maxlen=_MOST_IN_FLIGHT)
        for wrapper in library.get_fsdp_instances(self.root):  # the root first
            with pinning_optional(self.world.device):  # under offload it moves the shards to pinned memory
                wrapper._lazy_init()
            wrapper.gradient_predivide_factor = wrapper.gradient_postdivide_factor = 1
            if not self._flattens:
                wrapper._reducer = _UnitReducer()
        self._offsets = {
            state: aligned_offsets(it.info.shape.numel() for it in state.bindings)[:-1] for state in self._states
        }

    def _list_buffers(self, state: UnitState) -> list[FlatBuffer]:
        params, buffers = [binding.info for binding in state.bindings], []
        for position, parameter in enumerate(state.carrier.params):
            values = parameter._fp32_shard.view(-1)
            held = params if self._flattens else [params[position]]
            slices = slices_of_flat(held, self.world.rank * values.numel(), values.numel(), pads=True)
            buffers.append(FlatBuffer(values, slices, partial(_take, parameter)))
        return buffers

    def _wait_for_update(self) -> None:
        self.root._wait_for_previous_optim_step()

    def start_gather(self, carrier: Any) -> None:
        """Collective. On the library's own stream, and with at most two freed units whose work is still queued."""
        if len(self._freed) >= _MOST_IN_FLIGHT:
            self._freed.popleft().synchronize()
        with library.torch.cuda.stream(carrier._streams["all_gather"]):  # or it would make the current stream wait
            carrier._rebuild_full_params()

    def finish_gather(self, carrier: Any) -> list[Tensor]:
        """The flat parameter, or one tensor for each parameter."""
        library.torch.cuda.current_stream().wait_stream(carrier._streams["all_gather"])
        gathered = [parameter.data for parameter in carrier.params]
        carrier._use_fp32_param_shard()
        return gathered

    def split(self, state: UnitState, buffers: list[Tensor]) -> list[Tensor]:
        """A view of the gathered tensors for each of the unit's parameters."""
        if self._flattens:
            return split_flat(buffers[0], self._offsets[state], state.bindings)
        return super().split(state, buffers)

    def free(self, carrier: Any) -> None:
        """Shrink the gathered tensors' storage."""
        carrier._free_full_params()
        if self.world.device.type == "cuda" and (self.world.size > 1 or self.precision.is_mixed):
            # The allocator reuses that memory only once the GPU has come this far. A host that ran on without limit
            # would meanwhile allocate memory for one unit after another.
            self._freed.append(torch.cuda.current_stream().record_event())

    def gather_targets(self, carrier: Any) -> list[Tensor]:
        """The library's own tensors on that storage."""
        return [it._full_param_padded if it._is_sharded else it._fp16_shard for it in carrier.params]

    def _reduce(self, state: UnitState, gradients: dict[int, Tensor | None]) -> None:
        wrapper, device = state.carrier, self.world.device
        if self._flattens:
            length = wrapper.params[0]._fp32_shard.numel() * self.world.size
            gradients = {0: flat_gradient(gradients, self._offsets[state], length, device)}
        wrapper.training_state = TrainingState.BACKWARD_PRE
        wrapper.is_reducing = True
        try:
            for position in list(gradients):
                parameter, gradient = wrapper.params[position], gradients.pop(position)
                gradient = torch.zeros(parameter._orig_size, device=device) if gradient is None else gradient
                gradient = gradient if gradient.dim() else gradient.view(1)
                if self.world.size == 1 and not self._flattens:  # it is kept as it is, and may share another's memory
                    gradient = gradient.clone()
                parameter.data = gradient  # a gradient must have the shape and the device of its parameter
                parameter.grad = gradient
                wrapper._post_backward_hook(parameter)
            with library.torch.cuda.stream(wrapper._streams["post_backward"]):
                wrapper._reducer.flush()
        finally:
            wrapper.is_reducing = False

    def _finish_reductions(self) -> None:
        """fairscale's own end of a backward insists that every unit took part in it."""
        current = library.torch.cuda.current_stream()
        current.wait_stream(self.root._streams["post_backward"])
        if self.config.cpu_offload:
            current.synchronize()

    def make_scaler(self) -> torch.amp.GradScaler:
        """torch's scaler or fairscale's, as `engine.scaler` says."""
        if self.config.scaler == "torch":
            return super().make_scaler()
        return MendedScaler(self.world.device, self.precision.config.init_scale, self.precision.config.growth_interval)


def _take(parameter: Any) -> Tensor | None:
    gradient = vars(parameter).pop("_saved_grad_shard", None) if parameter._is_sharded else take_grad(parameter)
    if gradient is not None and hasattr(parameter, "_cpu_grad"):  # one buffer that every reduction overwrites
        return parameter._cpu_grad.clone()
    return gradient


class _UnitReducer:
    """Reduces a unit that is not flat in one collective, after one copy. fairscale's own buckets take three."""

    def __init__(self) -> None:
        self._waiting: list[tuple[list[Tensor], Callable[[Tensor], None]]] = []
        self._group: Any = None

    def reduce_scatter_async(self, chunks: list[Tensor], group: Any, callback_fn: Callable[[Tensor], None]) -> None:
        """Take a gradient, as a chunk for each rank."""
        self._group = group
        self._waiting.append((chunks, callback_fn))

    @torch.no_grad()
    def flush(self) -> None:
        """Collective."""
        if not self._waiting:
            return
        sizes, callbacks = [chunks[0].numel() for chunks, _ in self._waiting], [it for _, it in self._waiting]
        joined = torch.cat([chunks[rank] for rank in range(self._group.size()) for chunks, _ in self._waiting])
        self._waiting = []
        own = joined.new_empty(sum(sizes))
        library.dist._reduce_scatter_base(own, joined, group=self._group)
        for callback, gradient in zip(callbacks, own.split(sizes), strict=True):
            callback(gradient)


class _Wrapper(FullyShardedDataParallel):
    """fairscale frees a unit when it reduces its gradient, though the unit may still be in use."""

    is_reducing = False

    def _free_full_params(self, params: Any = None) -> None:
        if not self.is_reducing:
            super()._free_full_params(params)

    def _free_fp16_param_shard(self, params: Any = None) -> None:
        if not self.is_reducing:
            super()._free_fp16_param_shard(params)

    @torch.no_grad()
    def _rebuild_full_params(self, force_full_precision: bool = False) -> Any:
        """Gather the small parameters of a unit that is not flat in one collective; fairscale makes one for each."""
        if len(self.params) > 1 and self.world_size > 1 and not (self.has_full_params or force_full_precision):
            with library.torch.cuda.stream(self._streams["all_gather"]):
                casts = self.mixed_precision or self.move_params_to_cpu
                if casts:
                    self._cast_fp32_param_shards_to_fp16()
                shards = [parameter._fp16_shard if casts else parameter._fp32_shard for parameter in self.params]
                small = []
                for parameter, shard in zip(self.params, shards, strict=True):
                    full = parameter._full_param_padded
                    full.untyped_storage().resize_(full.numel() * full.element_size())
                    if full.numel() < _WORTH_A_GATHER:
                        small.append((full.data.view(self.world_size, -1), shard))
                    else:
                        library.dist._all_gather_base(full.data, shard, group=self.process_group)
                if small:
                    own = torch.cat([shard for _, shard in small])
                    gathered = own.new_empty(self.world_size, own.numel())
                    library.dist._all_gather_base(gathered.view(-1), own, group=self.process_group)
                    sizes = [shard.numel() for _, shard in small]
                    torch.split_with_sizes_copy(gathered, sizes, dim=1, out=[full for full, _ in small])
                if casts:
                    self._free_fp16_param_shard()
            library.torch.cuda.current_stream().wait_stream(self._streams["all_gather"])
            self.has_full_params: bool = True
        return super()._rebuild_full_params(force_full_precision)
