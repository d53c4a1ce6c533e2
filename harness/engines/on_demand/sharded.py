"""The base class of the engines on FSDP2, FSDP1 and fairscale. It decides when they unshard, reshard and reduce.

The *library* is whichever of the three is in use. A *unit* is a module whose parameters are unsharded together, usually
one block, and the *root* unit holds all other parameters. A *pass* is one run of the model.

A library never sees the user's modules. For each unit it shards a *parameter group*: a module that holds nothing but a
copy of the unit's parameters. So nothing depends on how the library's hooks react to what a block returns, or to how
often and from where the block is called.

In a training pass:

1. A unit's module is called. Its pre-hook unshards the parameter group, and points the user's parameters at it.
2. The module runs. Autograd saves a `SavedParamRef` in place of each weight.
3. The unit is resharded after its forward, or else when the next unit is unsharded.
4. Backward unpacks a `SavedParamRef`, which unshards the unit again.
5. Gradients arrive on the user's parameters. Once the unit has all of them, the library reduces them.
"""

import functools
import weakref
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from harness.compat import collective_calls, saved_tensors
from harness.compat.autograd_names import (
    graph_task_id,
    no_torch_function,
    outside_modes,
    repoint,
    storage_id_of,
    storage_use_count,
)
from harness.compat.torch_names import foreach_copy_
from harness.distributed.watchdog import gpu
from harness.distributed.watchdog.stacks import users_line
from harness.engines.layout import ParamInfo, Unit
from harness.engines.on_demand.bindings import ParamBinding
from harness.engines.on_demand.collective_schedule import Operation
from harness.engines.on_demand.engine import OnDemandEngine
from harness.engines.on_demand.findings import FindingKind
from harness.engines.on_demand.frozen import FrozenUnit, even_slices
from harness.engines.on_demand.unsharding import Backend, UnitState, Unsharder
from harness.engines.shards import FlatBuffer, gather_whole
from harness.engines.tree import Teacher
from harness.liveness import heartbeat

_SMALL_UNIT = 2**20  # in elements; a unit up to this size is not resharded right after its forward
# A parameter that the user's code reads between passes is *summoned*: it gets a copy of its full values. Once such
# copies take more than this many bytes, the copies that are not in use are written back to the shards and freed.
_MAX_SUMMONED_BYTES = 2**30
_STALE_COPIES_NOTE = (
    "your code keeps tensors that it took from sharded parameters between steps, as model.state_dict() gives them. "
    "They are copies: they do not follow training, and writing to them changes nothing. Keep references to the "
    "parameters themselves instead"
)


class UnitParamGroup(nn.Module):
    """The module that a library shards in place of a unit's module.

    Args:
        values: The values of the unit's parameters, which are registered under the names "0", "1" and so on.
        children: For the root unit, the wrapped parameter groups of all other units.
    """

    def __init__(self, values: list[Tensor], children: list[nn.Module]) -> None:
        super().__init__()
        for position, tensor in enumerate(values):
            self.register_parameter(str(position), nn.Parameter(tensor))
        self.units = nn.ModuleList(children)

    def forward(self) -> None:
        """Do nothing, since the user's own modules do the computing."""


class ShardedEngine(OnDemandEngine, Backend):
    """An on-demand engine whose ranks each hold a shard of every unit.

    A subclass implements the abstract methods of this class and of `Backend` with calls into its library.
    """

    copies_on_one_rank = False  # whether the library unshards into new memory even when the shard is the whole unit

    @abstractmethod
    def _wrap(self, param_group: UnitParamGroup) -> nn.Module:
        """Shard `param_group` with the library, and return the wrapper. The root's group is wrapped last."""

    @abstractmethod
    def _initialize_library(self) -> None:
        """Do the set-up that the library would do in its first forward. It is called once all groups are wrapped."""

    @abstractmethod
    def _list_buffers(self, state: UnitState) -> list[FlatBuffer]:
        """Return the tensors that hold this rank's shard of a unit.

        For a flattened unit, also set `state.offsets` to where each parameter starts in the unit's flat parameter.
        """

    @abstractmethod
    def _wait_for_update(self) -> None:
        """Make the library's streams wait for the work on the current stream, such as the optimizer step."""

    @abstractmethod
    def _reduce(self, state: UnitState, gradients: dict[int, Tensor | None]) -> None:
        """Collective. Start to reduce a unit's full `gradients`, given by position in the unit. None means zeros.

        The method must empty the dict, so that each gradient is freed as soon as the library is done with it.
        """

    @abstractmethod
    def _finish_reductions(self) -> None:
        """Make the current stream wait for all reductions, so that the buffers' gradients can be taken."""

    # Setting up.

    def as_the_model_sees(self, param: ParamInfo, values: Tensor) -> Tensor:
        """Round `values` to the job's precision first.

        A whole unit is gathered in that precision. A weight that the model sees in fp32, such as a norm's, is converted
        back after the gather.
        """
        if param.teacher is None or param.follows:
            values = values.to(self.precision.dtype)
        return super().as_the_model_sees(param, values)

    def _shard(self) -> list[FlatBuffer]:
        self._replicate_group = self.mesh.group("dp_replicate") if self.mesh.dims.dp_replicate > 1 else None
        module_order = {module: position for position, module in enumerate(self.tree.modules())}
        units = sorted(self.layout.units, key=lambda unit: module_order[unit.module])
        self._states: list[UnitState] = []
        for unit in units:
            if not unit.never_trains:
                self._add_unit(unit, [])
        self._add_unit(self.layout.root, [state.param_group for state in self._states])
        self._root_state = self._states[-1]
        self.root = self._root_state.param_group
        self._initialize_library()

        buffers: list[FlatBuffer] = []
        self._buffer_positions: dict[UnitState, range] = {}
        for state in self._states:
            first = len(buffers)
            if state.bindings:
                buffers += self._list_buffers(state)
            self._buffer_positions[state] = range(first, len(buffers))
        # A teacher that is the model's moving average must be divided among the ranks in the same way as the model.
        # Under LoRA the model includes the frozen base, so the base is sharded before the teachers.
        if frozen := [unit for unit in [self.layout.base_root, *units] if unit.never_trains]:
            self._add_frozen_units(sorted(frozen, key=lambda unit: unit.belongs_to_teacher), buffers)

        self._roots = [state for state in self._states if not state.unit.path]  # unsharded throughout each pass
        # A CPU rank's collectives block, so a prefetch would only take memory there.
        self._unsharder = Unsharder(self._states, self._request_unshard, prefetches=self.world.device.type == "cuda")
        self._hook_modules()
        shard_is_full = self.group_size == 1 and not (self.precision.is_mixed or self.config.cpu_offload)
        self._unshards_in_place = shard_is_full and not self.copies_on_one_rank
        self._all_reduces_each_unit = False  # whether this pass sums across the replicas right after each reduction
        self._in_library_call = False  # whether the collective calls being made are the library's, not the model's
        self._missing_gradients: dict[UnitState, int] = {}  # how many each unit still expects in this backward
        self._incomplete: dict[UnitState, None] = {}  # the units that have some of their gradients, but not all
        self._reducing: dict[UnitState, None] = {}  # the units whose reduced gradients the library still holds
        # The storages of full values that were gathered between passes, and of which the user's code has kept a view.
        self._summoned_storages: list[StorageWeakRef] = []
        return buffers

    def _add_unit(self, unit: Unit, children: list[nn.Module]) -> None:
        """Move a unit's values into a new parameter group, in fp32 and on the device, and have the library shard it.

        Parameters on the meta device stay uninitialised. They get their values later, through `shards`.
        """
        bindings, values = [], []
        for param in unit.params:
            binding = self.bindings[param.index]
            old = binding.values
            # The FSDP libraries reject 0-d parameters.
            new = torch.empty(param.shape or (1,), dtype=torch.float32, device=self.world.device)
            if param.shape.numel():
                bindings.append(binding)
                values.append(new if old.is_meta else new.copy_(old))
            repoint(binding.parameter, new.new_empty(0))
            self._reset_binding(binding)
        if bindings or unit is self.layout.root:
            param_group = self._wrap(UnitParamGroup(values, children))
            self._states.append(UnitState(len(self._states), unit, bindings, self, param_group))
        heartbeat()

    def _add_frozen_units(self, units: list[Unit], buffers: list[FlatBuffer]) -> None:
        """Collective. Shard the `units` that never train, and append their buffers to `buffers`.

        Each rank holds an equal part of a unit. The exception is a teacher that is the model's moving average: a rank's
        shard of such a teacher covers the same elements as its shard of the model.
        """
        world, group = self.world, self.mesh.group("dp_shard")
        copy_stream = torch.cuda.Stream() if self.config.cpu_offload and world.device.type == "cuda" else None
        slice_of = {part.param.index: part for buffer in buffers for part in buffer.slices}
        for unit in units:
            if params := [param for param in unit.params if param.shape.numel()]:
                # LoRA's base is stored in the same way as a teacher whose dtype is the compute dtype.
                teacher = params[0].teacher or Teacher("", self.model, self.precision.dtype)
                if teacher.follows_ema:
                    slices = [replace(slice_of[param.follows.index], param=param) for param in params if param.follows]
                else:
                    slices = even_slices(params, group.rank(), self.group_size)
                dtype = teacher.dtype or functools.reduce(torch.promote_types, [param.dtype for param in params])
                shard_like = torch.empty(0, dtype=dtype, device="cpu" if self.config.cpu_offload else world.device)
                full_like = shard_like.to(world.device, self.precision.dtype if teacher.follows_ema else dtype)
                ranges = world.gather([(part.start, part.length) for part in slices])[: self.group_size]
                frozen = FrozenUnit(slices, shard_like, full_like, group, ranges, copy_stream)
                bindings = [self.bindings[param.index] for param in params]
                for binding, part in zip(bindings, frozen.buffer.slices, strict=True):
                    slice_of[part.param.index] = part
                    if not (old := binding.values).is_meta:
                        values = old.reshape(-1).narrow(0, part.start, part.length)
                        frozen.buffer.values.narrow(0, part.offset, part.length).copy_(values)
                state = UnitState(len(self._states), unit, bindings, frozen, None)
                state.offsets = frozen.offsets
                self._states.append(state)
                buffers.append(frozen.buffer)
            for param in unit.params:
                binding = self.bindings[param.index]
                repoint(binding.parameter, torch.empty(0, dtype=binding.dtype, device=world.device))
                self._reset_binding(binding)
            heartbeat()

    def _hook_modules(self) -> None:
        """Register the forward hooks that keep a unit unsharded while its module runs."""
        self._state_of_module = {state.unit.module: state for state in self._states if state not in self._roots}
        # TransformerEncoder inspects the weights of its first layer to decide whether to take its fast path, and that
        # path gives different values at padded positions. So the first layer must be unsharded when the encoder runs.
        for module in self.tree.modules():
            first_layer = next(iter(module.layers), None) if isinstance(module, nn.TransformerEncoder) else None
            if first_layer in self._state_of_module:
                self._state_of_module.setdefault(module, self._state_of_module[first_layer])
        for module in self._state_of_module:
            module.register_forward_pre_hook(_ModuleHook(weakref.WeakMethod(self._pre_forward)), prepend=True)
            module.register_forward_hook(_ModuleHook(weakref.WeakMethod(self._post_forward)), always_call=True)

    # Giving the parameters their values.

    def _reset_binding(self, binding: ParamBinding) -> None:
        if binding.info.shape.numel():
            binding.unbind()
        else:
            binding.bind(torch.empty(binding.info.shape, dtype=binding.dtype, device=self.world.device))

    def _has_external_refs(self, binding: ParamBinding) -> bool:
        state = self._unsharder.state_of.get(binding)  # A parameter with no elements belongs to no unit's state.
        return state is not None and binding not in self.changes.replicated and state.external_refs > 0

    def _unsharded(self, bindings: list[ParamBinding]) -> AbstractContextManager[Any]:
        if self._pass is None:
            self._summon_full_params(bindings)
            return nullcontext()
        state_of = self._unsharder.state_of
        sharded = [binding for binding in bindings if binding in state_of and binding not in self.changes.replicated]
        if self._pass.trains and graph_task_id() < 0:  # not inside a backward
            for binding in sharded:
                if not state_of[binding].users:
                    self._findings.report_once(FindingKind.OUTSIDE, binding.info.index, users_line)
        return self._unsharder.using(dict.fromkeys(state_of[binding] for binding in sharded))

    def _summon_full_params(self, bindings: list[ParamBinding]) -> None:
        """Collective. Between passes, give each parameter a copy of its full values, which lasts until `writeback`."""
        for binding in bindings:
            if binding.has_values:
                continue
            self.world.checked_barrier(f"read the sharded parameter {binding.info.name}")
            if 4 * sum(other.info.shape.numel() for other in self._summoned) > _MAX_SUMMONED_BYTES:
                for other in list(self._summoned):
                    if other not in bindings and storage_use_count(storage_id_of(other.parameter)) == 1:
                        self._writeback_param(other)
            shard = self.shards[binding.info.index]
            with outside_modes():
                binding.bind(gather_whole(shard, shard.values, self.world).to(binding.info.full_dtype))
            self._summoned[binding] = None

    def _writeback_param(self, binding: ParamBinding) -> None:
        if storage_use_count(storage_id_of(binding.parameter)) > 1:
            self._summoned_storages.append(StorageWeakRef(binding.values.untyped_storage()))
        super()._writeback_param(binding)

    def _request_unshard(self, state: UnitState) -> None:
        """Have all ranks unshard a unit, through the collective schedule."""
        in_backward = self._pass is not None and self._pass.in_backward
        if in_backward:
            self._reduce_incomplete(state)
        self._collectives.require(Operation(state.number, in_backward=in_backward))

    # The forward.

    @contextmanager
    def _pass_context(self) -> Iterator[None]:
        assert self._pass is not None
        unsharder = self._unsharder
        keeps_for_backward = self.config.sharding == "grad_op" and self._pass.trains
        unsharder.reshard_after_forward = not (self._unshards_in_place or keeps_for_backward)
        self._all_reduces_each_unit = self._pass.is_last and not self.gradients.has_reduced
        self._wait_for_update()
        if self._summoned_storages and self._pass.trains:
            if not all(storage.expired() for storage in self._summoned_storages):
                self._note_once(_STALE_COPIES_NOTE)
            self._summoned_storages.clear()
        try:
            for state in self._roots:
                state.users += 1
                if state.bindings:
                    unsharder.unshard(state)
            # If a unit other than a root is still unsharded from an earlier pass, the user's code has kept a view of
            # its weights. Gather that unit again, so that the view shows the updated weights.
            for state in [state for state in unsharder.unsharded if state not in self._roots]:
                self._request_unshard(state)
            fences = collective_calls.listening(self._fence) if self.world.size > 1 else nullcontext()
            with saved_tensors.intercepting(unsharder.pack, unsharder.pinning), fences:
                yield
        finally:
            for state in self._roots:
                state.users = 0
            self._incomplete.clear()
            unsharder.end_pass()

    def _note_once(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _fence(self, *_: Any) -> None:
        """Before a collective call that the model itself makes, let all ranks finish their unshards and reductions."""
        if self._pass is not None and not (self._pass.has_ended or self._in_library_call):
            self._collectives.fence(users_line())

    @contextmanager
    def _unit_context(self, module: nn.Module) -> Iterator[None]:
        self._pre_forward(module)
        try:
            yield
        finally:
            self._post_forward(module)

    def _pre_forward(self, module: nn.Module) -> None:
        if self._pass is not None and (state := self._state_of_module.get(module)):
            self._unsharder.ensure_unsharded(state)
            state.users += 1

    def _post_forward(self, module: nn.Module) -> None:
        if self._pass is not None and (state := self._state_of_module.get(module)):
            state.users -= 1
            # A small unit is resharded only at the next unshard. So if the forward ends with a small unit, backward
            # need not gather that unit again.
            # A unit that activation checkpointing has just recomputed is kept too, since its backward comes next.
            is_large = state.unit.numel > _SMALL_UNIT
            if is_large and self._unsharder.reshard_after_forward and graph_task_id() < 0:
                self._unsharder.try_reshard(state)

    # The backward.

    def _backward(self, loss: Tensor, trainable: list[ParamBinding]) -> None:
        assert self._pass is not None
        unsharder = self._unsharder
        if unsharder.reshard_after_forward:
            self._report_held_units()
        self._missing_gradients = dict.fromkeys(self._states, 0)
        for binding in trainable:
            self._missing_gradients[unsharder.state_of[binding]] += 1
        if loss.requires_grad:
            loss.backward()
        with no_torch_function():
            for binding in trainable:
                if binding.parameter.grad is not None:  # a custom autograd function has assigned `.grad` itself
                    self.gradients.stash(binding)
        if self._pass.reduces:
            waiting = {unsharder.state_of[self.bindings[index]] for index in self.gradients.pending}
            for state in sorted(waiting, key=lambda state: (state is self._root_state, -state.number)):
                self._request_reduce(state, now=True)

    def _report_held_units(self) -> None:
        """Report the units that could not be resharded after the forward, as when a view of a weight is kept.

        A unit that stays unsharded only because the forward has changed one of its weights is not reported here.
        """
        for state in self._unsharder.unsharded:
            if state in self._roots:
                continue
            is_pinned = state in self._unsharder.pinned
            if state.external_refs > 0 or (is_pinned and not ParamBinding.changed_among(state.bound)):
                self._findings.report_once(FindingKind.HELD, state.bindings[0].info.index)

    def _on_gradient(self, binding: ParamBinding) -> None:
        state = self._unsharder.state_of[binding]
        self.gradients.stash(binding)
        if state not in self._incomplete:
            self._reduce_incomplete(state)
            self._incomplete[state] = None
        self._missing_gradients[state] -= 1
        if not self._missing_gradients[state]:
            self._post_backward(state)

    def _reduce_incomplete(self, current: UnitState) -> None:
        """Stop waiting for the gradients of other units, since backward has moved on to the unit `current`.

        A unit that encloses `current` can still get gradients, and so goes on waiting.
        """
        for state in list(self._incomplete):
            encloses = not state.unit.path or f"{current.unit.path}.".startswith(f"{state.unit.path}.")
            if not encloses:
                self._post_backward(state)

    def _post_backward(self, state: UnitState) -> None:
        """Reshard a unit unless backward may still read its weights, and request the reduction of its gradients."""
        if not state.saved_refs:
            self._unsharder.try_reshard(state)
        self._request_reduce(state)

    def _request_reduce(self, state: UnitState, now: bool = False) -> None:
        """Have all ranks reduce a unit's pending gradients, if the pass reduces and this rank has any.

        The collective schedule replays the operations of earlier passes. If this reduction is not among those still to
        come, it is put off until backward has ended, unless `now` is set.
        """
        assert self._pass is not None
        self._incomplete.pop(state, None)
        operation = Operation(state.number, reduces=True, in_backward=True)
        pending = self.gradients.pending
        has_gradients = any(binding.info.trainable and binding.info.index in pending for binding in state.bindings)
        if self._pass.reduces and has_gradients and (now or self._collectives.is_on_trace(operation)):
            self._collectives.require(operation)

    # The collective calls.

    def _perform(self, operation: Operation, prefetch: Operation | None) -> None:
        gpu.mark()
        self._in_library_call = True
        try:
            if operation.reduces:
                self._reduce_pending(self._states[operation.unit])
            else:
                self._unsharder.unshard(self._states[operation.unit], prefetch and self._states[prefetch.unit])
        finally:
            self._in_library_call = False

    def _reduce_pending(self, state: UnitState) -> None:
        """Collective. Hand a unit's pending gradients to the library, which starts to reduce them."""
        if state in self._reducing:  # a library holds only one reduced gradient for each unit
            self._collect_reduced()
        if state.is_prefetched:
            self._unsharder.finish_prefetch()
        self._reducing[state] = None
        gradients = {
            position: self.gradients.pending.pop(binding.info.index, None)
            for position, binding in enumerate(state.bindings)
            if binding.info.trainable
        }
        with outside_modes(), self._unsharder.recounting([state]):
            self._reduce(state, gradients)

    def _finish_gradients(self, unfrozen: list[ParamInfo]) -> None:
        assert self._pass is not None
        if self._pass.reduces:
            for state in dict.fromkeys(self._unsharder.state_of[self.bindings[param.index]] for param in unfrozen):
                self._reduce_pending(state)
        self._collect_reduced()
        if self._replicate_group is not None and self._pass.is_last and not self._all_reduces_each_unit:
            for positions in self._buffer_positions.values():
                self._all_reduce_accumulated(self.gradients.reduced(positions))
        if self._collectives.ranks_differ:
            self._note_once(
                "ranks run different units; one that skips a unit joins its collective calls, "
                "which takes no more memory"
            )

    def all_reduce_across_replicas(self, gradient: Tensor) -> None:
        """Collective. Sum a unit's reduce-scattered `gradient` over the replicas, in place.

        Under hybrid sharding the library calls this after each reduce-scatter. If several micro-batches of a step
        reduce, the method does nothing. `_finish_gradients` then all-reduces their sum once, at the end of the step.
        """
        if self._all_reduces_each_unit:
            dist.all_reduce(gradient, group=self._replicate_group)
            if gradient.is_cuda:  # FSDP2 calls this on a different stream from the one that allocated the tensor
                gradient.record_stream(torch.cuda.current_stream())

    def _all_reduce_accumulated(self, gradients: list[Tensor]) -> None:
        """Collective. Sum a unit's accumulated gradient shards over the replicas, in place and in one call."""
        if gradients:
            joined = torch.cat(gradients).to(self.world.device)
            dist.all_reduce(joined, group=self._replicate_group)
            foreach_copy_(gradients, joined.to(gradients[0].device).split([len(gradient) for gradient in gradients]))

    def _collect_reduced(self) -> None:
        """Wait for the reductions in flight, and move their results from the library to `self.gradients`."""
        if self._reducing:
            self._unsharder.finish_prefetch()
            with outside_modes(), self._unsharder.recounting(self._unsharder.unsharded):
                self._finish_reductions()
                for state in self._reducing:
                    self.gradients.collect(self._buffer_positions[state])
            self._reducing.clear()


class _ModuleHook:
    """A forward hook that calls a weakly referenced method of the engine. On a copy of the module it does nothing."""

    def __init__(self, method: Any = None) -> None:
        self._method = method

    @torch.compiler.disable
    def __call__(self, module: nn.Module, *_: Any) -> None:
        if self._method and (method := self._method()):
            method(module)

    def __reduce__(self) -> Any:
        return _ModuleHook, ()
