"""The hooks that tell the guards when FSDP2 is about to unshard a unit, or to reduce its gradients."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import register_multi_grad_hook

from harness.compat.autograd_names import no_torch_function, storage_id_of
from harness.compat.torch_names import tree_leaves
from harness.distributed.watchdog import gpu
from harness.engines.layout import ParamInfo, Unit
from harness.engines.native.engine import weak_hook
from harness.engines.native.order import OrderGuard
from harness.engines.native.refusals import forward_of, unsupported
from harness.pulse import heartbeat


class UnitGuard:
    """Make it once `fully_shard` has wrapped the unit, so that its own hooks lie on both sides of FSDP2's.

    Args:
        unit: The unit.
        params: The parameters of its FSDP group.
        order: The guard to which it reports the unit's events.
        on_first_unshard: What to call with `params` when their unsharded tensors first exist.
        require_own_backward: What raises if a backward is not the engine's own.
        is_static: Whether the calls of the unit decide its backward, which then needs no hooks.
    """

    def __init__(
        self,
        unit: Unit,
        params: list[ParamInfo],
        order: OrderGuard,
        on_first_unshard: Callable[[list[ParamInfo]], None],
        require_own_backward: Callable[[str], None],
        is_static: bool,
    ) -> None:
        self.name, self._params, self._order, self._is_static = unit.path, params, order, is_static
        self._on_first_unshard, self._require_own_backward = on_first_unshard, require_own_backward
        self._place, self._unsharded = forward_of(unit.module), list[Tensor]()
        self.is_in_backward = False  # from FSDP2's pre-backward of the unit until its post-backward
        module = unit.module
        module.register_forward_pre_hook(weak_hook(self._before_unshard), prepend=True, with_kwargs=True)
        self._after_unshard_handle = module.register_forward_pre_hook(weak_hook(self._after_unshard), with_kwargs=True)
        if not is_static:
            module.register_forward_hook(weak_hook(self._before_reshard), prepend=True)

    def close(self) -> None:
        """Call just before FSDP2 reduces the unit's gradients."""
        if self.is_in_backward:
            self.fill_missing_gradients(self._unsharded)
            self.is_in_backward = False

    @staticmethod
    def fill_missing_gradients(parameters: list[Tensor]) -> None:
        """FSDP2 reduces only the gradients that a rank has, so each rank must have them all."""
        with no_torch_function():
            for parameter in parameters:
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)

    def _before_unshard(self, _module: nn.Module, args: Any, kwargs: Any) -> None:
        heartbeat()
        gpu.mark()
        if self._is_static:
            self._order.report(f"runs {self.name}")
        else:
            self._order.report(f"runs {self.name}{_describe(_differentiable((args, kwargs)), 'inputs')}")

    def _after_unshard(self, _module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._unsharded:
            self._unsharded = [param.tensor for param in self._params]
            if self._is_static and self._unsharded[0].is_cuda:  # the first parameter is the last to get its gradient
                for parameter in [it for it in self._unsharded if it.requires_grad][:1]:
                    parameter.register_post_accumulate_grad_hook(gpu.mark)
            self._on_first_unshard(self._params)
        if self._is_static:
            self._after_unshard_handle.remove()
        elif inputs := _differentiable((args, kwargs)):  # FSDP2 has just put its post-backward behind these
            register_multi_grad_hook(inputs, weak_hook(self._before_post_backward), mode="any")

    def _before_reshard(self, _module: nn.Module, _args: Any, output: Any) -> None:
        with no_torch_function():
            storages = dict(zip(map(storage_id_of, self._unsharded), self._params, strict=True))
            for tensor in (it for it in _tensors_in(output) if it.layout == torch.strided):
                if param := storages.get(storage_id_of(tensor)):
                    raise unsupported(f"{self.name} returns a view of {param.name}, whose memory FSDP2 frees")
        outputs = _differentiable(output)
        self._order.report(f"leaves {self.name}{_describe(outputs, 'outputs')}")
        if outputs:  # FSDP2 is about to put its pre-backward on these
            register_multi_grad_hook(outputs, weak_hook(self._before_pre_backward), mode="any")

    def _before_pre_backward(self, _gradient: Tensor) -> None:
        self._require_own_backward(self.name)
        self._order.report(f"begins the backward of {self.name}", self._place)
        self.is_in_backward = True

    def _before_post_backward(self, _gradient: Tensor) -> None:
        self._order.report(f"ends the backward of {self.name}", self._place)
        gpu.mark()
        self.close()


def _tensors_in(values: Any) -> list[Tensor]:
    """Those that FSDP2 finds among a unit's arguments or results. That of torch 2.11 misses those in a dataclass."""
    found = []
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type) and torch.__version__ >= "2.14":
            found += _tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found


def _differentiable(values: Any) -> list[Tensor]:
    return [tensor for tensor in _tensors_in(values) if tensor.requires_grad] if torch.is_grad_enabled() else []


def _describe(differentiable: list[Tensor], side: str) -> str:
    return "" if differentiable else f" with no gradient for its {side}"
