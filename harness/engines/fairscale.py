"""fairscale's FullyShardedDataParallel, nested: one wrapper a unit, inside one for the root.

fairscale is frozen at 0.4.13, and has no public way to reach a rank's shard, so this file uses its private names.
tests/compat/test_private_names.py fails when one moves.
"""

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
from harness.engines.base import Engine, Footprint
from harness.engines.layout import Unit
from harness.engines.shards import FlatBuffer, slices_of_flat, take_grad


class Fairscale(Engine):
    """The engine on fairscale's FSDP."""

    footprint = Footprint(gather_copies=0.0, gradient_copies=1.5)

    def _wrap(self, unit: Unit, module: nn.Module) -> nn.Module:
        fairscale_patches.install(self.world.device.type)
        self._thaw_for_flattening(unit)
        if self.config.cpu_offload:
            for param in unit.params:
                param.tensor.data = param.tensor.data.cpu()
        largest_mb = max(other.numel for other in [*self.layout.units, self.layout.root]) * 4 // 2**20 + 1
        return _Wrapper(
            module,
            process_group=dist.group.WORLD,
            # On CUDA, fairscale's default second group lets reductions overlap with gathers.
            **({} if self.world.device.type == "cuda" else {"process_group_reduce_scatter": dist.group.WORLD}),
            flatten_parameters=self.flattens,
            reshard_after_forward=self.config.sharding != "grad_op",
            mixed_precision=self.precision.is_mixed,
            fp32_reduce_scatter=self.precision.is_mixed,
            compute_dtype=self.precision.dtype,
            compute_device=self.world.device,
            move_params_to_cpu=self.config.cpu_offload,
            bucket_cap_mb=0 if self.flattens else min(largest_mb, 25),  # a flat parameter is a bucket already
        )

    @property
    def _wrappers(self) -> list[Any]:
        return library.get_fsdp_instances(self.root)

    def _list_buffers(self) -> list[FlatBuffer]:
        params = {(id(module), name): param for param in self.layout.params for module, name in param.sites}
        by_tensor = {id(param.tensor): param for param in self.layout.params}
        buffers = []
        for wrapper in self._wrappers:  # the root first
            wrapper.training = True  # or it makes no buffer for offloaded gradients
            # Otherwise the first forward does this, and under offload it moves the shards to pinned memory.
            with pinning_optional(self.world.device):
                wrapper._lazy_init()
            for parameter in wrapper.params:
                if self.flattens:
                    held = [params[id(module), name] for _, module, name in parameter._param_infos]
                else:
                    held = [by_tensor[id(parameter)]]
                values = parameter._fp32_shard.view(-1)
                slices = slices_of_flat(held, self.world.rank * values.numel(), values.numel())
                buffers.append(FlatBuffer(values, slices, partial(_take, parameter)))
        return buffers

    def _drop_gathered(self) -> None:
        for wrapper in self._wrappers:
            wrapper._free_full_params()
            wrapper._use_fp32_param_shard()

    def make_scaler(self) -> torch.amp.GradScaler:
        """torch's scaler or fairscale's, as `engine.scaler` says."""
        if self.config.scaler == "torch":
            return super().make_scaler()
        return MendedScaler(self.world.device, self.precision.config.init_scale, self.precision.config.growth_interval)


def _take(parameter: Any) -> Tensor | None:
    gradient = take_grad(parameter)
    if gradient is not None and hasattr(parameter, "_cpu_grad"):  # one buffer that every backward overwrites
        gradient = parameter._cpu_grad.clone()
        parameter._cpu_grad.zero_()
    return gradient


class _Wrapper(FullyShardedDataParallel):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ready: set[int] = set()
        self._trainable_count = sum(parameter.requires_grad for parameter in self.params)

    def _post_backward_hook(self, parameter: Tensor, *_: Any) -> None:
        """fairscale reduces gradients as they arrive, which mixes them up if ranks took different branches."""
        self._ready.add(id(parameter))
        if len(self._ready) == self._trainable_count:
            self._reduce_ready()

    def _reduce_ready(self) -> None:
        for parameter in self.params:
            if id(parameter) in self._ready:
                super()._post_backward_hook(parameter)
        self._ready.clear()

    def _cast_buffers(self, *_: Any, **__: Any) -> None:
        """Buffers keep their own type, and are on the device already. fairscale would cast them at each forward."""

    def _register_post_backward_hooks(self) -> None:
        """fairscale adds a hook at each forward and removes none, so in fp32 each step is slower than the last."""
        before = [getattr(parameter, "_shard_bwd_hook", None) for parameter in self.params]
        super()._register_post_backward_hooks()
        for parameter, old in zip(self.params, before, strict=True):
            if old is not None and old is not parameter._shard_bwd_hook and old[0] is parameter._shard_bwd_hook[0]:
                old[1].remove()

    def _wait_for_post_backward(self) -> None:
        """fairscale insists that every unit took part in backward. The harness checks only that ranks agree."""
        for wrapper in library.get_fsdp_instances(self):
            wrapper._reduce_ready()
            trains = wrapper._trainable_count > 0
            wrapper.training_state = TrainingState.BACKWARD_POST if trains else TrainingState.BACKWARD_PRE
        super()._wait_for_post_backward()
        self._free_full_params()
        self._use_fp32_param_shard()

    @torch.no_grad()
    def _rebuild_full_params(self, force_full_precision: bool = False) -> Any:
        """Gather a unit that is not flat in one collective, where fairscale would make one a parameter."""
        if len(self.params) > 1 and self.world_size > 1 and not (self.has_full_params or force_full_precision):
            with library.torch.cuda.stream(self._streams["all_gather"]):
                casts = self.mixed_precision or self.move_params_to_cpu
                if casts:
                    self._cast_fp32_param_shards_to_fp16()
                shards = [parameter._fp16_shard if casts else parameter._fp32_shard for parameter in self.params]
                own = torch.cat(shards)
                gathered = own.new_empty(self.world_size, own.numel())
                library.dist._all_gather_base(gathered.view(-1), own, group=self.process_group)
                fulls = [parameter._full_param_padded for parameter in self.params]
                for full in fulls:
                    full.untyped_storage().resize_(full.numel() * full.element_size())
                outputs = [full.data.view(self.world_size, -1) for full in fulls]
                torch.split_with_sizes_copy(gathered, [shard.numel() for shard in shards], dim=1, out=outputs)
                if casts:
                    self._free_fp16_param_shard()
            library.torch.cuda.current_stream().wait_stream(self._streams["all_gather"])
            self.has_full_params: bool = True
        return super()._rebuild_full_params(force_full_precision)
