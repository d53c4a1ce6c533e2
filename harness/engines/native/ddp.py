"""The engine that runs DistributedDataParallel with DDP's own hooks. Every rank holds the whole model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.compat.autograd_names import no_torch_function, storage_id_of, version_of
from harness.engines import collectives
from harness.engines.layout import ParamInfo
from harness.engines.native.engine import NativeEngine
from harness.engines.native.refusals import unsupported
from harness.engines.shards import Shard
from harness.liveness import heartbeat

T = TypeVar("T")


class NativeDdp(NativeEngine):
    """The engine on DistributedDataParallel. A single rank has nothing to reduce, and runs without the wrapper.

    DDP waits for a gradient of every parameter, so the engine adds zeros to the parameters that a rank has not used.
    Ranks may therefore run different layers.
    """

    def _shard(self) -> list[Shard]:
        shards, world = [], self.world
        for param in self.layout.params:
            self._materialize(param, self.dtype_of(param))
            parameter = param.tensor
            rows = slice(0, len(parameter) if parameter.dim() else 1)
            # `.data` has a version counter of its own. So the optimizer's writes to the shard leave the parameter's
            # counter alone, and are not mistaken for changes that the model has made.
            shards.append(self._shard_of(param, rows, parameter.data.view(-1), world.rank, world.size))
            self._guard(param, parameter)
            heartbeat()
        # Each phase of the task has its own DDP wrapper. This maps the phase's name to three things: each parameter's
        # `requires_grad` when the wrapper was built, the wrapper, and the parameters that it reduces, by index.
        self._wrappers: dict[str, tuple[tuple[bool, ...], nn.Module, dict[int, Tensor]]] = {}
        self._ddp_params: dict[int, Tensor] = {}  # the parameters that the present wrapper reduces, by index
        self._reduces = False  # whether DDP all-reduces in this pass
        # The id of the storage of each gradient that this backward has made, by parameter index. The hook
        # `_on_gradient` fills it. A static model has no such hook, so for it the dict stays empty.
        self._gradient_storages: dict[int, int] = {}
        self._is_adding_zeros = False
        return shards

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        # DDP reduces only the parameters that required a gradient when it was built, so a change needs a new wrapper.
        if self.phase in self._wrappers and self._wrappers[self.phase][0] == self._trainable:
            _, self.root, self._ddp_params = self._wrappers[self.phase]
        else:
            self._ddp_params = {
                index: parameter
                for index, parameter in self._unsharded.items()
                if self._trainable[index] and self.layout.params[index].shape.numel()
            }
            self.root = collectives.DdpRoot(list(self._ddp_params.values()))
            if self.world.size > 1 and self._ddp_params:
                with no_torch_function():
                    self.root = collectives.summing_ddp(self.root, self.world)
            self._wrappers[self.phase] = self._trainable, self.root, self._ddp_params
        self._reduces = last and isinstance(self.root, DistributedDataParallel)
        return self.root.no_sync() if isinstance(self.root, DistributedDataParallel) and not last else nullcontext()

    def _forward(self, compute: Callable[[], T], trains: bool) -> T:
        return self.root(compute) if trains else compute()

    def _backward(self, loss: Tensor) -> None:
        parameters = self._ddp_params
        with no_torch_function():
            accumulated = {
                index: (gradient, version_of(gradient))
                for index, parameter in parameters.items()
                if (gradient := parameter.grad) is not None
            }
        self._gradient_storages = {}
        if loss.requires_grad:
            loss.backward()
        with no_torch_function():
            # A parameter is unused if it has no gradient, or if this backward has not added to its gradient.
            unused = {index for index, parameter in parameters.items() if parameter.grad is None}
            for index, (gradient, version) in accumulated.items():
                if parameters[index].grad is gradient and version_of(gradient) == version:
                    unused.add(index)
            if self._has_samples:
                self.used |= parameters.keys() - unused
            if unused and self._reduces:
                self._add_zeros([parameters[index] for index in sorted(unused)])

    def _add_zeros(self, parameters: list[Tensor]) -> None:
        """Collective. Add zeros to the gradients of `parameters` in an extra backward, which triggers DDP's hooks."""
        self._is_adding_zeros = True
        try:
            torch.autograd.backward(parameters, [torch.zeros_like(parameter) for parameter in parameters])
        finally:
            self._is_adding_zeros = False

    def _on_gradient(self, param: ParamInfo, parameter: Any) -> None:
        if self._is_adding_zeros:
            return
        super()._on_gradient(param, parameter)
        storages = self._gradient_storages
        if param.index in storages and self._reduces:
            what = f"{param.name} gets two gradients in one backward, as under checkpoint(use_reentrant=True)"
            raise unsupported(what, self._place_of(param.index))
        with no_torch_function():
            # Two gradients can share a storage, as those of `a` and `b` do after `a.view(n) + b.view(n)`. Clipping
            # would scale that storage twice, so the second gradient is replaced with a copy.
            if parameter.grad is not None and storage_id_of(parameter.grad) in storages.values():
                Tensor.grad.__set__(parameter, parameter.grad.clone())  # type: ignore[union-attr]
            storages[param.index] = 0 if parameter.grad is None else storage_id_of(parameter.grad)

    def _take_gradients(self) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None] * len(self.shards)
        for index, parameter in self._ddp_params.items():
            if (gradient := parameter.grad) is not None:
                gradients[index] = gradient if gradient.dim() == 1 else gradient.view(-1)
                parameter.grad = None
        return gradients
