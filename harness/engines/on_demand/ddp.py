"""The on-demand engine on torch's DistributedDataParallel, where every rank holds the full model.

DDP does not wrap the user's model. It wraps a module that only lists the parameters, and the engine decides when DDP
gets their gradients. A *pass* is the forward and backward of one micro-batch. A *pending* gradient is one that the
engine has taken from its parameter and has not yet given to DDP.
"""

from functools import partial

import torch
from torch import Tensor, nn

from harness.compat.autograd_names import graph_task_id, no_torch_function, repoint, storage_id_of
from harness.engines import collectives
from harness.engines.layout import ParamInfo
from harness.engines.on_demand.bindings import ParamBinding
from harness.engines.on_demand.engine import OnDemandEngine
from harness.engines.shards import FlatBuffer, ParamSlice, take_grad
from harness.errors import HarnessError
from harness.liveness import heartbeat


class Ddp(OnDemandEngine):
    """The engine that shards nothing, and only sums gradients over the ranks.

    DDP expects exactly one gradient for each of its parameters in a backward. Usually its reductions overlap with the
    model's backward, and the parameters that got no gradient are given zeros afterwards.

    A nested backward, as in reentrant checkpointing, may give a parameter several gradients. For such a model, all
    gradients are collected first and fed to DDP after the backward. The first pass that reduces always works in this
    way, since the engine does not yet know whether the model nests backwards.

    A single rank has nothing to sum, and runs without DDP.
    """

    def _shard(self) -> list[FlatBuffer]:
        self._values: list[Tensor] = []  # the master weights of each parameter
        buffers = []
        for binding in self.bindings:
            old = binding.values
            new = torch.empty(binding.info.shape, dtype=binding.dtype, device=self.world.device)
            self._values.append(new if old.is_meta else new.copy_(old))
            repoint(binding.parameter, new)
            self._reset_binding(binding)
            whole = ParamSlice(binding.info, 0, 0, new.numel())
            buffers.append(FlatBuffer(new.view(-1), [whole], partial(take_grad, binding.parameter)))
            heartbeat()
        self._nests_backward = False  # whether the model has ever run a backward inside the engine's backward
        self._overlaps = False  # whether DDP reduces while the current backward runs
        self._is_feeding_ddp = False
        self._arrived: dict[ParamBinding, None] = {}  # the parameters that got a gradient in this backward, in order
        self._graph_task: int | None = None  # the id of the autograd task that gave the first gradient in this backward
        self._in_ddp: dict[ParamBinding, None] = {}  # the parameters that DDP was built with
        self._wrappers: dict[str, tuple[nn.Module, dict[ParamBinding, None]]] = {}  # `root` and `_in_ddp`, by phase
        return buffers

    def _wrap(self, bindings: list[ParamBinding]) -> None:
        """Collective. Build a new DDP that reduces these parameters.

        DDP ignores a parameter that is frozen when DDP is built, but keeps one that is frozen later. So the parameters
        that are frozen now are unfrozen while DDP is built.
        """
        self._in_ddp = dict.fromkeys(bindings)
        parameters = [binding.parameter for binding in bindings]
        if self.world.size == 1:
            self.root = collectives.DdpRoot(parameters)
            return
        frozen = [parameter for parameter in parameters if not parameter.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        with no_torch_function():
            self.root = collectives.summing_ddp(collectives.DdpRoot(parameters), self.world)
        for parameter in frozen:
            parameter.requires_grad_(False)

    def _reset_binding(self, binding: ParamBinding) -> None:
        binding.bind(self._values[binding.info.index])

    def _replicate_param(self, binding: ParamBinding) -> None:
        self.changes.replicate(binding, self._values[binding.info.index])

    def _uses_no_sync(self) -> bool:
        return True

    def _backward(self, loss: Tensor, trainable: list[ParamBinding]) -> None:
        assert self._pass is not None
        to_reduce = [
            binding for binding in self._nonempty if binding.info.trainable and binding.info.index not in self.idle
        ]
        self.root, self._in_ddp = self._wrappers.get(self.phase) or (nn.Module(), {})
        needs_new_ddp = len(to_reduce) != len(self._in_ddp)
        self._overlaps = self._pass.reduces and not (needs_new_ddp or self._nests_backward)
        self._arrived, self._graph_task = {}, None
        # The hooks that call `_on_gradient` take time, so they are set in only two cases. If DDP does not reduce during
        # this backward, they hold the gradients back. If DDP does reduce, and earlier micro-batches have left pending
        # gradients, the hooks add those to the new gradients.
        self._set_arrival_hooks(not self._overlaps or bool(self.gradients.pending))
        if self._overlaps:
            self.root(lambda: None)  # The call prepares DDP for one backward.
        try:
            if loss.requires_grad:
                loss.backward()
        except RuntimeError as error:
            if "marked as ready twice" not in str(error) and "mark a variable ready only once" not in str(error):
                raise
            raise HarnessError(
                "a parameter got two gradients in one backward, although no parameter did so in the first step.",
                "Call torch.utils.checkpoint with use_reentrant=False, or use engine=fsdp2.",
            ) from None
        with no_torch_function():
            unseen = [
                binding for binding in trainable if binding not in self._arrived and binding.parameter.grad is not None
            ]
            if self._has_arrival_hooks or not self._in_ddp.keys() >= set(unseen):
                for binding in unseen:
                    self._on_gradient(binding)
            else:  # this has the effect of `_on_gradient` for each, with fewer Python calls
                self._arrived = dict.fromkeys(unseen)
                self.gradients.record_all(unseen)
        if not self._pass.reduces:
            return
        if not self._overlaps:
            if needs_new_ddp:
                self._wrap(to_reduce)
                self._wrappers[self.phase] = self.root, self._in_ddp
            self.root(lambda: None)
            # Keep the order of arrival, from which DDP lays out its buckets.
            self._feed_to_ddp([binding for binding in self._arrived if binding in self._in_ddp])
        if len(self._arrived) < len(self._in_ddp) or self.gradients.pending:
            self._feed_to_ddp([binding for binding in self._in_ddp if binding not in self._arrived])

    def _on_gradient(self, binding: ParamBinding) -> None:
        if self._is_feeding_ddp:
            return
        if self._has_arrival_hooks:
            if self._graph_task is None:
                self._graph_task = graph_task_id()
            self._nests_backward |= binding in self._arrived or graph_task_id() != self._graph_task
        self._arrived[binding] = None
        if not (self._overlaps and binding in self._in_ddp):
            self.gradients.stash(binding)
            return
        gradient = self.gradients.record(binding)
        if self.gradients.pending and (earlier := self.gradients.pending.pop(binding.info.index, None)) is not None:
            binding.parameter.grad = gradient + earlier

    def _feed_to_ddp(self, bindings: list[ParamBinding]) -> None:
        """Collective. Give DDP the pending gradient of each parameter, or zeros, through a dummy backward for each."""
        self._is_feeding_ddp = True
        try:
            with no_torch_function():
                for binding in bindings:
                    parameter, requires_grad = binding.parameter, binding.parameter.requires_grad
                    parameter.grad = self.gradients.pending.pop(binding.info.index, None)
                    if self.world.size > 1:
                        parameter.requires_grad_(True).backward(parameter.new_zeros(()).expand(parameter.shape))
                        parameter.requires_grad_(requires_grad)
        finally:
            self._is_feeding_ddp = False

    def _finish_gradients(self, unfrozen: list[ParamInfo]) -> None:
        assert self._pass is not None
        if not self._pass.reduces:
            return
        with no_torch_function():
            for param in unfrozen:  # the next step builds a DDP that includes these parameters
                gradient = self.gradients.pending.pop(param.index, None)
                gradient = torch.zeros_like(self._values[param.index]) if gradient is None else gradient.contiguous()
                self.world.all_reduce_(gradient)
                self.bindings[param.index].parameter.grad = gradient
            if self.world.size == 1:
                self._unshare_gradients()
            self.gradients.collect(range(len(self._buffers)))

    def _unshare_gradients(self) -> None:
        """Clone the gradients that share memory, which clipping would otherwise scale twice.

        In `a.view(n) + b.view(n)`, for example, `a` and `b` get such gradients.
        """
        seen = set()
        for binding in self._arrived:
            if (gradient := binding.parameter.grad) is not None:
                if (storage := storage_id_of(gradient)) in seen:
                    binding.parameter.grad = gradient.clone()
                seen.add(storage)
