"""The on-demand engine on fairscale's FullyShardedDataParallel.

fairscale is frozen at 0.4.13. It has no public way to reach a rank's shard, or to unshard and reduce outside its own
hooks, so this module uses its private names. tests/compat/test_private_names.py fails when one of those names moves.

This file reaches `torch.cuda` and `torch.distributed` through fairscale's own module, as `library.torch.cuda` and
`library.dist`. On CPU ranks, `fairscale_patches` puts stand-ins under those names.

A *unit* is a module whose parameters are unsharded together. fairscale wraps a `UnitParamGroup` in place of each unit.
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

from harness.compat.fairscale_scaler import FairscaleScaler
from harness.compat.host_memory import pinning_optional
from harness.engines import support
from harness.engines.on_demand import fairscale_patches
from harness.engines.on_demand.gradients import flat_gradient
from harness.engines.on_demand.sharded import ShardedEngine, UnitParamGroup
from harness.engines.on_demand.unsharding import UnitState
from harness.engines.shards import FlatBuffer, aligned, aligned_offsets, slices_of_flat, take_grad

_LARGE_PARAM = 2**19  # in elements; a parameter of this size gets an all-gather of its own
_MAX_IN_FLIGHT = 2  # the limit on all-gathers in flight, as with FSDP1's limit_all_gathers


class Fairscale(ShardedEngine):
    """The on-demand engine that shards with fairscale. Each unit has a wrapper, nested inside the root's wrapper."""

    root: Any

    def _wrap(self, param_group: UnitParamGroup) -> nn.Module:
        fairscale_patches.install(self.world.device.type)
        self._flattens = support.flattens(self.config)
        for parameter in param_group.parameters(recurse=False):
            padding = aligned(parameter.numel()) - parameter.numel()
            if self._flattens and padding:
                parameter.data = nn.functional.pad(parameter.data.view(-1), (0, padding))
            if self.config.cpu_offload:
                parameter.data = parameter.data.cpu()
        return _Wrapper(
            param_group,
            process_group=dist.group.WORLD,
            # On CUDA, fairscale by default makes a second process group, so that reductions overlap with all-gathers.
            **({} if self.world.device.type == "cuda" else {"process_group_reduce_scatter": dist.group.WORLD}),
            flatten_parameters=self._flattens,
            mixed_precision=self.precision.is_mixed,
            fp32_reduce_scatter=self.precision.is_mixed,
            compute_dtype=self.precision.dtype,
            compute_device=self.world.device,
            move_params_to_cpu=self.config.cpu_offload,
            bucket_cap_mb=0,  # a flattened unit needs no bucket, and other units use _UnitReducer instead
        )

    def _initialize_library(self) -> None:
        self._reshard_events: deque[torch.cuda.Event] = deque(maxlen=_MAX_IN_FLIGHT)
        for wrapper in library.get_fsdp_instances(self.root):  # the root comes first
            with pinning_optional(self.world.device):  # under offload, fairscale moves the shards to pinned memory
                wrapper._lazy_init()
            wrapper.gradient_predivide_factor = wrapper.gradient_postdivide_factor = 1
            if not self._flattens:
                wrapper._reducer = _UnitReducer()

    def _list_buffers(self, state: UnitState) -> list[FlatBuffer]:
        params = [binding.info for binding in state.bindings]
        if self._flattens:
            state.offsets = aligned_offsets(param.shape.numel() for param in params)[:-1]
        buffers = []
        for position, parameter in enumerate(state.param_group.params):
            values = parameter._fp32_shard.view(-1)
            held = params if self._flattens else [params[position]]
            slices = slices_of_flat(held, self.world.rank * values.numel(), values.numel(), pads=True)
            buffers.append(FlatBuffer(values, slices, partial(_take_gradient, parameter)))
        return buffers

    def _wait_for_update(self) -> None:
        self.root._wait_for_previous_optim_step()

    def start_unshard(self, param_group: Any) -> None:
        """Collective. Start the all-gather on fairscale's own stream.

        The host first waits until fewer than `_MAX_IN_FLIGHT` of its reshards are still queued on the GPU.
        """
        if len(self._reshard_events) >= _MAX_IN_FLIGHT:
            self._reshard_events.popleft().synchronize()
        # fairscale makes the current stream wait for the all-gather at once, but the compute stream should begin to
        # wait only in `finish_unshard`. So make the all-gather's own stream the current one during the call.
        with library.torch.cuda.stream(param_group._streams["all_gather"]):
            param_group._rebuild_full_params()

    def finish_unshard(self, param_group: Any) -> list[Tensor]:
        """Wait for the all-gather, and return the flat parameter or else one tensor for each parameter."""
        library.torch.cuda.current_stream().wait_stream(param_group._streams["all_gather"])
        gathered = [parameter.data for parameter in param_group.params]
        param_group._use_fp32_param_shard()
        return gathered

    def reshard(self, param_group: Any) -> None:
        """Free the storage of the unsharded parameters."""
        param_group._free_full_params()
        if self.world.device.type == "cuda" and (self.world.size > 1 or self.precision.is_mixed):
            # The allocator reuses the freed memory only once the GPU has reached this point. A host that ran ahead
            # without limit would meanwhile allocate new memory for one unit after another.
            self._reshard_events.append(torch.cuda.current_stream().record_event())

    def unshard_outputs(self, param_group: Any) -> list[Tensor]:
        """Return the tensors that fairscale fills when it unshards `param_group`.

        These are the padded full parameters. On one rank nothing is gathered, so they are the half-precision copies.
        """
        return [param._full_param_padded if param._is_sharded else param._fp16_shard for param in param_group.params]

    def _reduce(self, state: UnitState, gradients: dict[int, Tensor | None]) -> None:
        wrapper, device = state.param_group, self.world.device
        if self._flattens:
            length = wrapper.params[0]._fp32_shard.numel() * self.world.size
            gradients = {0: flat_gradient(gradients, state.offsets, length, device)}
        wrapper.training_state = TrainingState.BACKWARD_PRE
        wrapper.is_reducing = True
        try:
            for position in list(gradients):
                parameter, gradient = wrapper.params[position], gradients.pop(position)
                if gradient is None:
                    gradient = torch.zeros(parameter._orig_size, device=device)
                if not gradient.dim():
                    gradient = gradient.view(1)
                # On one rank fairscale keeps the tensor itself, which may share memory with another gradient.
                if self.world.size == 1 and not self._flattens:
                    gradient = gradient.clone()
                parameter.data = gradient  # a gradient must have the shape and the device of its parameter
                parameter.grad = gradient
                wrapper._post_backward_hook(parameter)
            with library.torch.cuda.stream(wrapper._streams["post_backward"]):
                wrapper._reducer.flush()
        finally:
            wrapper.is_reducing = False

    def _finish_reductions(self) -> None:
        """Wait for the reduction stream. fairscale's own final callback is avoided, as it requires all units to run."""
        current = library.torch.cuda.current_stream()
        current.wait_stream(self.root._streams["post_backward"])
        if self.config.cpu_offload:
            current.synchronize()

    def make_scaler(self) -> torch.amp.GradScaler:
        """Return torch's gradient scaler or fairscale's, as `engine.scaler` says."""
        if self.config.scaler == "torch":
            return super().make_scaler()
        config = self.precision.config
        return FairscaleScaler(self.world.device, config.init_scale, config.growth_interval)


def _take_gradient(parameter: Any) -> Tensor | None:
    """Remove the reduced gradient from one of fairscale's parameters, and return it."""
    gradient = vars(parameter).pop("_saved_grad_shard", None) if parameter._is_sharded else take_grad(parameter)
    if gradient is not None and hasattr(parameter, "_cpu_grad"):  # every reduction overwrites this host buffer
        return parameter._cpu_grad.clone()
    return gradient


class _UnitReducer:
    """A replacement for fairscale's bucketer. It reduces all gradients of an unflattened unit in one collective call.

    It copies the gradients once, where fairscale's buckets copy them three times.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[list[Tensor], Callable[[Tensor], None]]] = []
        self._group: Any = None

    def reduce_scatter_async(self, chunks: list[Tensor], group: Any, callback_fn: Callable[[Tensor], None]) -> None:
        """Queue a gradient, given as `chunks` for the ranks of `group`. `callback_fn` will get the reduced chunk."""
        self._group = group
        self._waiting.append((chunks, callback_fn))

    @torch.no_grad()
    def flush(self) -> None:
        """Collective. Reduce-scatter all queued gradients in one call, and pass each result to its callback."""
        if not self._waiting:
            return
        sizes = [chunks[0].numel() for chunks, _ in self._waiting]
        callbacks = [callback for _, callback in self._waiting]
        joined = torch.cat([chunks[rank] for rank in range(self._group.size()) for chunks, _ in self._waiting])
        self._waiting = []  # this frees the full gradients
        reduced = joined.new_empty(sum(sizes))
        library.dist._reduce_scatter_base(reduced, joined, group=self._group)
        for callback, gradient in zip(callbacks, reduced.split(sizes), strict=True):
            callback(gradient)


class _Wrapper(FullyShardedDataParallel):
    """fairscale's FSDP, changed so that it does not reshard during a reduction, and makes fewer all-gathers.

    fairscale reshards a unit when it reduces the unit's gradient, though the unit may still be in use.
    """

    is_reducing = False

    def _free_full_params(self, params: Any = None) -> None:
        if not self.is_reducing:
            super()._free_full_params(params)

    def _free_fp16_param_shard(self, params: Any = None) -> None:
        if not self.is_reducing:
            super()._free_fp16_param_shard(params)

    @torch.no_grad()
    def _rebuild_full_params(self, force_full_precision: bool = False) -> Any:
        """Unshard the small parameters of an unflattened unit in one all-gather, where fairscale makes one for each."""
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
                    if full.numel() < _LARGE_PARAM:
                        small.append((full.data.view(self.world_size, -1), shard))
                    else:
                        library.dist._all_gather_base(full.data, shard, group=self.process_group)
                if small:
                    joined = torch.cat([shard for _, shard in small])
                    gathered = joined.new_empty(self.world_size, joined.numel())
                    library.dist._all_gather_base(gathered.view(-1), joined, group=self.process_group)
                    sizes = [shard.numel() for _, shard in small]
                    torch.split_with_sizes_copy(gathered, sizes, dim=1, out=[full for full, _ in small])
                if casts:
                    self._free_fp16_param_shard()
            library.torch.cuda.current_stream().wait_stream(self._streams["all_gather"])
            self.has_full_params: bool = True
        return super()._rebuild_full_params(force_full_precision)
