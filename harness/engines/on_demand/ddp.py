"""torch's DistributedDataParallel: every rank holds the whole model."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat.autograd_names import graph_task_id, no_torch_function, repoint, storage_id_of
from harness.engines import collectives
from harness.engines.layout import ParamInfo
from harness.engines.on_demand.bindings import Binding
from harness.engines.on_demand.engine import OnDemandEngine
from harness.engines.shards import FlatBuffer, ParamSlice, take_grad
from harness.errors import HarnessError
from harness.pulse import heartbeat


class _Holder(nn.Module):
    """The parameters that DDP reduces. Calling it through DDP readies DDP for one backward."""

    def __init__(self, parameters: list[Tensor]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)

    def forward(self, _nothing: None) -> None:
        pass


class Ddp(OnDemandEngine):
    """The engine that shards nothing, and only adds up gradients.

    DDP wants exactly one gradient for each of its parameters in a backward. Those that got none are given zeros
    afterwards. A backward inside another, as in reentrant checkpointing, may give one several; for such a model, and
    in the first pass, which shows whether it is one, all gradients are handed to DDP after the backward.

    One rank has nothing to add up, and so does without DDP.
    """

    def _shard(self) -> list[FlatBuffer]:
        self._values: list[Tensor] = []
        for binding in self.bindings:
            old, own = binding.values, torch.empty(binding.info.shape, dtype=binding.dtype, device=self.world.device)
            self._values.append(own if old.is_meta else own.copy_(old))
            repoint(binding.parameter, own)
            self._rest(binding)
            heartbeat()
        self._nests_backward = self._overlaps = self._is_handing_over = False
        self._arrived: dict[Binding, None] = {}  # in this backward, in order
        self._task: int | None = None
        self._reduced: dict[Binding, None] = {}
        return [
            FlatBuffer(values.view(-1), [ParamSlice(it.info, 0, 0, values.numel())], partial(take_grad, it.parameter))
            for it, values in zip(self.bindings, self._values, strict=True)
        ]

    def _wrap(self, bindings: list[Binding]) -> None:
        """Collective. DDP takes only parameters that require a gradient, and keeps them if they are frozen later."""
        self._reduced = dict.fromkeys(bindings)
        if self.world.size == 1:
            self.root = _Holder([it.parameter for it in bindings])
            return
        frozen = [it.parameter.requires_grad_(True) for it in bindings if not it.parameter.requires_grad]
        with no_torch_function():
            self.root = collectives.summing_ddp(_Holder([it.parameter for it in bindings]), self.world)
        for parameter in frozen:
            parameter.requires_grad_(False)

    def _rest(self, binding: Binding) -> None:
        binding.bind(self._values[binding.info.index])

    def _keep(self, binding: Binding) -> None:
        self.changes.keep(binding, self._values[binding.info.index])

    def _postpones(self) -> bool:
        return True

    def _running(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _provide(self, bindings: list[Binding]) -> AbstractContextManager[Any]:
        return nullcontext()

    def _backward(self, loss: Tensor, trainable: list[Binding]) -> None:
        assert self._pass is not None
        reduced = [it for it in self._nonempty if it.info.trainable]
        is_new = len(reduced) != len(self._reduced)
        self._overlaps = self._pass.reduces and not (is_new or self._nests_backward)
        self._arrived, self._task = {}, None
        self._listen(not self._overlaps or bool(self.gradients.pending))  # it takes time, and a plain step does without
        if self._overlaps:
            self.root(None)
        try:
            if loss.requires_grad:
                loss.backward()
        except RuntimeError as error:
            if "marked as ready twice" not in str(error) and "mark a variable ready only once" not in str(error):
                raise
            raise HarnessError(
                "a parameter got two gradients in one backward, which none did in the first step.",
                "Call torch.utils.checkpoint with use_reentrant=False, or use engine=fsdp2.",
            ) from None
        with no_torch_function():
            unheard = [it for it in trainable if it not in self._arrived and it.parameter.grad is not None]
            if self._is_listening or not self._reduced.keys() >= set(unheard):
                for binding in unheard:
                    self._receive(binding)
            else:  # the same for a plain step, in fewer calls
                self._arrived = dict.fromkeys(unheard)
                self.gradients.note_all(unheard)
        if not self._pass.reduces:
            return
        if not self._overlaps:
            if is_new:
                self._wrap(reduced)
            self.root(None)
            # In the order of their arrival, from which DDP lays out its buckets.
            self._hand_over([it for it in self._arrived if it in self._reduced])
        if len(self._arrived) < len(self._reduced) or self.gradients.pending:
            self._hand_over([it for it in self._reduced if it not in self._arrived])

    def _receive(self, binding: Binding) -> None:
        if self._is_handing_over:
            return
        if self._is_listening:
            self._task = graph_task_id() if self._task is None else self._task
            self._nests_backward |= binding in self._arrived or graph_task_id() != self._task
        self._arrived[binding] = None
        if not (self._overlaps and binding in self._reduced):
            self.gradients.stash(binding)
            return
        gradient = self.gradients.note(binding)
        if self.gradients.pending and (earlier := self.gradients.pending.pop(binding.info.index, None)) is not None:
            binding.parameter.grad = gradient + earlier

    def _hand_over(self, bindings: list[Binding]) -> None:
        """Collective. Show DDP their pending gradients, or zeros, in a backward of their own."""
        self._is_handing_over = True
        try:
            with no_torch_function():
                for binding in bindings:
                    parameter, requires_grad = binding.parameter, binding.parameter.requires_grad
                    parameter.grad = self.gradients.pending.pop(binding.info.index, None)
                    if self.world.size > 1:
                        parameter.requires_grad_(True).backward(parameter.new_zeros(()).expand(parameter.shape))
                        parameter.requires_grad_(requires_grad)
        finally:
            self._is_handing_over = False

    def _complete(self, thawed: list[ParamInfo]) -> None:
        assert self._pass is not None
        if not self._pass.reduces:
            return
        with no_torch_function():
            for param in thawed:  # DDP gets them in the next step
                gradient = self.gradients.pending.pop(param.index, None)
                gradient = torch.zeros_like(self._values[param.index]) if gradient is None else gradient.contiguous()
                self.world.all_reduce_(gradient)
                self.bindings[param.index].parameter.grad = gradient
            if self.world.size == 1:
                self._part_shared_gradients()
            self.gradients.collect(range(len(self._buffers)))

    def _part_shared_gradients(self) -> None:
        """In `a.view(n) + b.view(n)`, both get gradients on one memory, which clipping would then scale twice."""
        seen = set()
        for binding in self._arrived:
            if (gradient := binding.parameter.grad) is not None:
                if (storage := storage_id_of(gradient)) in seen:
                    binding.parameter.grad = gradient.clone()
                seen.add(storage)
