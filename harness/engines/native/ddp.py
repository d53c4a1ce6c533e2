"""Plain DistributedDataParallel: every rank holds the whole model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from harness.compat.autograd_names import no_torch_function, repoint, storage_id_of, version_of
from harness.engines import collectives
from harness.engines.boxes import Region
from harness.engines.layout import ParamInfo
from harness.engines.native.engine import NativeEngine
from harness.engines.native.refusals import unsupported
from harness.engines.shards import Shard
from harness.pulse import heartbeat

T = TypeVar("T")


class _Root(nn.Module):
    """What DDP wraps: the parameters that train, and a forward that computes the task's whole loss."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.trained = nn.ParameterList(parameters)

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


class NativeDdp(NativeEngine):
    """DDP waits for a gradient of each of its parameters, so those that a rank has not used are given zeros.

    Ranks may therefore run different layers. One rank has nothing to add up, and does without DDP.
    """

    def _shard(self) -> list[Shard]:
        shards, world = [], self.world
        for param in self.layout.params:
            parameter = param.tensor
            values = torch.empty(param.shape, dtype=self.dtype_of(param), device=world.device)
            repoint(parameter, values if parameter.is_meta else values.copy_(parameter.detach()))
            # `.data` has a version counter of its own, so the optimizer's writes are not taken for the model's.
            shards.append(Shard(param, Region.whole(param.shape), values.data.view(-1), world.rank, world.size))
            self._guard(param, parameter)
            heartbeat()
        self._wrapped_for: tuple[bool, ...] = ()
        self._trained: dict[int, Tensor] = {}  # the parameters that DDP has, by index
        self._reduces = False  # whether this pass is a step's last
        self._arrived: dict[int, int] = {}  # the storage of each gradient that a watched backward has given
        self._is_handing_over = False
        return shards

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        if self._trainable != self._wrapped_for:  # DDP takes the parameters that require a gradient when it is made
            self._wrapped_for = self._trainable
            self._trained = {
                index: parameter
                for index, parameter in self._whole.items()
                if self._trainable[index] and self.layout.params[index].shape.numel()
            }
            self.root = _Root(list(self._trained.values()))
            if self.world.size > 1 and self._trained:
                with no_torch_function():
                    self.root = collectives.summing_ddp(self.root, self.world)
        self._reduces = last and isinstance(self.root, DistributedDataParallel)
        return self.root.no_sync() if isinstance(self.root, DistributedDataParallel) and not last else nullcontext()

    def _forward(self, compute: Callable[[], T], trains: bool) -> T:
        return self.root(compute) if trains else compute()

    def _backward(self, loss: Tensor) -> None:
        with no_torch_function():
            earlier = {
                index: (it.grad, version_of(it.grad)) for index, it in self._trained.items() if it.grad is not None
            }
        self._arrived = {}
        if loss.requires_grad:
            loss.backward()
        with no_torch_function():
            unused = {index for index, parameter in self._trained.items() if parameter.grad is None}
            for index, (gradient, version) in earlier.items():
                if self._trained[index].grad is gradient and version_of(gradient) == version:
                    unused.add(index)
            if self._counts:
                self.used |= self._trained.keys() - unused
            if unused and self._reduces:
                self._hand_over([self._trained[index] for index in sorted(unused)])

    def _hand_over(self, parameters: list[Tensor]) -> None:
        """Collective. Add zeros to these parameters' gradients in a backward of their own, which DDP's hooks see."""
        self._is_handing_over = True
        try:
            torch.autograd.backward(parameters, [torch.zeros_like(parameter) for parameter in parameters])
        finally:
            self._is_handing_over = False

    def _receive(self, param: ParamInfo, parameter: Any) -> None:
        if self._is_handing_over:
            return
        super()._receive(param, parameter)
        if param.index in self._arrived and self._reduces:
            what = f"{param.name} gets two gradients in one backward, as under checkpoint(use_reentrant=True)"
            raise unsupported(what, self._place_of(param.index))
        with no_torch_function():
            # In `a.view(n) + b.view(n)` both get gradients on one memory, which clipping would then scale twice.
            if parameter.grad is not None and storage_id_of(parameter.grad) in self._arrived.values():
                Tensor.grad.__set__(parameter, parameter.grad.clone())  # type: ignore[union-attr]
            self._arrived[param.index] = 0 if parameter.grad is None else storage_id_of(parameter.grad)

    def _take_gradients(self) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None] * len(self.shards)
        for index, parameter in self._trained.items():
            if (gradient := parameter.grad) is not None:
                gradients[index], parameter.grad = gradient if gradient.dim() == 1 else gradient.view(-1), None
        return gradients
