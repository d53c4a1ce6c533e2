"""Hooks that run just before and after FSDP2's own hooks on a *unit*, which is a module that `fully_shard` has wrapped.

They report each unshard and reduction to the `OrderGuard` before FSDP2 starts it. So a rank that departs from the usual
order stops before it makes a collective call that the other ranks do not make.
"""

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
from harness.liveness import heartbeat


class UnitGuard:
    """The hooks of one unit. Build the guard after the call of `fully_shard`, so that its hooks enclose FSDP2's hooks.

    Args:
        unit: The unit to guard.
        params: The parameters of the unit's FSDP parameter group.
        order: The guard that is told of the unit's events.
        on_first_unshard: Called with `params` when their unsharded tensors first exist.
        require_engines_backward: Called with the unit's name when the unit's backward begins. It raises an error if
            the backward was started by the user's code, and not by the engine.
        is_static: Whether the order of the forward is known to determine the order of the backward. If so, the guard
            puts no checks into the backward.

    Attributes:
        name: The unit's path in the model.
        is_in_backward: True from FSDP2's pre-backward of the unit until its post-backward. Never set if `is_static`.
    """

    def __init__(
        self,
        unit: Unit,
        params: list[ParamInfo],
        order: OrderGuard,
        on_first_unshard: Callable[[list[ParamInfo]], None],
        require_engines_backward: Callable[[str], None],
        is_static: bool,
    ) -> None:
        self.name = unit.path
        self.is_in_backward = False
        self._params, self._order, self._is_static = params, order, is_static
        self._on_first_unshard, self._require_engines_backward = on_first_unshard, require_engines_backward
        self._unsharded: list[Tensor] = []
        module = unit.module
        self._place = forward_of(module)
        module.register_forward_pre_hook(weak_hook(self._before_unshard), prepend=True, with_kwargs=True)
        self._after_unshard_handle = module.register_forward_pre_hook(weak_hook(self._after_unshard), with_kwargs=True)
        if not is_static:
            module.register_forward_hook(weak_hook(self._before_reshard), prepend=True)

    def close(self) -> None:
        """End the unit's backward, if it has begun. Call this just before FSDP2 reduces the unit's gradients."""
        if self.is_in_backward:
            fill_missing_gradients(self._unsharded)
            self.is_in_backward = False

    def _before_unshard(self, _module: nn.Module, args: Any, kwargs: Any) -> None:
        heartbeat()
        gpu.mark()
        if self._is_static or _differentiable((args, kwargs)):
            self._order.report(f"runs {self.name}")
        else:
            self._order.report(f"runs {self.name} with no gradient for its inputs")

    def _after_unshard(self, _module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._unsharded:
            self._unsharded = [param.tensor for param in self._params]
            trainable = [parameter for parameter in self._unsharded if parameter.requires_grad]
            if self._is_static and trainable and trainable[0].is_cuda:
                # Tell the hang detector when the unit's reduction starts. The backward reaches the unit's first
                # parameter last, so the reduction follows that parameter's gradient.
                trainable[0].register_post_accumulate_grad_hook(gpu.mark)
            self._on_first_unshard(self._params)
        if self._is_static:
            self._after_unshard_handle.remove()
        elif inputs := _differentiable((args, kwargs)):  # FSDP2's post-backward runs once these have their gradients
            register_multi_grad_hook(inputs, weak_hook(self._before_post_backward), mode="any")

    def _before_reshard(self, _module: nn.Module, _args: Any, output: Any) -> None:
        with no_torch_function():
            params_by_storage = dict(zip(map(storage_id_of, self._unsharded), self._params, strict=True))
            for tensor in _tensors_in(output):
                if tensor.layout == torch.strided and (param := params_by_storage.get(storage_id_of(tensor))):
                    raise unsupported(f"{self.name} returns a view of {param.name}, whose memory FSDP2 frees")
        if outputs := _differentiable(output):  # FSDP2 is about to register its pre-backward on these
            self._order.report(f"leaves {self.name}")
            register_multi_grad_hook(outputs, weak_hook(self._before_pre_backward), mode="any")
        else:
            self._order.report(f"leaves {self.name} with no gradient for its outputs")

    def _before_pre_backward(self, _gradient: Tensor) -> None:
        self._require_engines_backward(self.name)
        self._order.report(f"begins the backward of {self.name}", self._place)
        self.is_in_backward = True

    def _before_post_backward(self, _gradient: Tensor) -> None:
        self._order.report(f"ends the backward of {self.name}", self._place)
        gpu.mark()
        self.close()


def fill_missing_gradients(parameters: list[Tensor]) -> None:
    """Give zeros to the trainable `parameters` that have no gradient.

    FSDP2 reduces only the gradients that a rank has, so the reduce-scatters of ranks that used different parameters
    would not match.
    """
    with no_torch_function():
        for parameter in parameters:
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)


def _tensors_in(values: Any) -> list[Tensor]:
    """Return the tensors that FSDP2 finds in a unit's arguments or results.

    The FSDP2 of torch 2.14 looks inside dataclasses, but that of torch 2.11 does not.
    """
    found = []
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type) and torch.__version__ >= "2.14":
            found += _tensors_in([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
    return found


def _differentiable(values: Any) -> list[Tensor]:
    """Return the tensors in `values` on which FSDP2 registers its backward hooks."""
    return [tensor for tensor in _tensors_in(values) if tensor.requires_grad] if torch.is_grad_enabled() else []
