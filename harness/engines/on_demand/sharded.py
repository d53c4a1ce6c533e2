"""What the three sharding engines share: when to gather, free and reduce. Their libraries do those three things.

A library never sees the user's modules. For each unit it shards a carrier, a module that holds nothing but a copy of
the unit's parameters. The user's parameters are pointed at the carrier's gathered values, and their gradients are
handed to it. So no library hook depends on what a block returns, or on how often and from where it is called.
"""

import functools
import weakref
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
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
    storage_users,
)
from harness.compat.torch_names import foreach_copy_
from harness.distributed.watchdog import gpu
from harness.distributed.watchdog.stacks import users_line
from harness.engines.layout import ParamInfo, Unit
from harness.engines.on_demand.bindings import Binding
from harness.engines.on_demand.engine import OnDemandEngine
from harness.engines.on_demand.findings import Kind
from harness.engines.on_demand.frozen import FrozenUnit, even_slices
from harness.engines.on_demand.gathering import Gatherer, UnitState
from harness.engines.on_demand.order import Operation
from harness.engines.shards import FlatBuffer, ParamSlice, gather_whole
from harness.engines.tree import Teacher
from harness.pulse import heartbeat

_SMALL_UNIT = 2**20  # elements
_MOST_LENT = 2**30  # bytes of whole parameters that code between passes may look at before the first are taken back
_SNAPSHOTS = (
    "your code keeps tensors that it took from sharded parameters between steps, as model.state_dict() gives them. "
    "They are copies: they do not follow training, and writing to them changes nothing. Keep the parameters"
)


class Carrier(nn.Module):
    """A unit's parameters, in order, under the names "0", "1" and so on. The root's also holds the other carriers."""

    def __init__(self, values: list[Tensor], children: list[nn.Module]) -> None:
        super().__init__()
        for position, tensor in enumerate(values):
            self.register_parameter(str(position), nn.Parameter(tensor))
        self.units = nn.ModuleList(children)

    def forward(self) -> None:
        """Nothing is computed here."""


class ShardedEngine(OnDemandEngine):
    """An engine whose ranks each hold a part of every unit."""

    copies_on_one_rank = False  # whether the library gathers into new memory even when the shard is the whole

    @abstractmethod
    def _wrap(self, carrier: Carrier) -> nn.Module:
        """Shard a carrier. The root's comes last."""

    @abstractmethod
    def _prepare(self) -> None:
        """Call once all are wrapped: do what the library would do in its first forward."""

    @abstractmethod
    def _list_buffers(self, state: UnitState) -> list[FlatBuffer]:
        """This rank's tensors of a unit."""

    @abstractmethod
    def _wait_for_update(self) -> None:
        """Make the library's streams wait for the work on the current one, such as the optimizer's."""

    @abstractmethod
    def start_gather(self, carrier: Any) -> None:
        """Collective. Begin a unit's all-gather."""

    @abstractmethod
    def finish_gather(self, carrier: Any) -> list[Tensor]:
        """The gathered tensors: one for each parameter, or a flat one."""

    @abstractmethod
    def free(self, carrier: Any) -> None:
        """Shrink the gathered tensors' storage."""

    @abstractmethod
    def gather_targets(self, carrier: Any) -> list[Tensor]:
        """The library's own tensors on that storage."""

    @abstractmethod
    def _reduce(self, state: UnitState, gradients: dict[int, Tensor | None]) -> None:
        """Collective. Begin to add up the ranks' whole gradients, given by position in the unit; None means zeros.

        It empties the dict, so that their memory is freed as early as the library can.
        """

    @abstractmethod
    def _finish_reductions(self) -> None:
        """Make the current stream wait for all reductions, so that the buffers' gradients can be taken."""

    def split(self, state: UnitState, buffers: list[Tensor]) -> list[Tensor]:
        """A view of the gathered tensors for each of the unit's parameters."""
        return [it if binding.info.shape else it.view(()) for it, binding in zip(buffers, state.bindings, strict=True)]

    def demand(self, state: UnitState) -> None:
        """Have all ranks gather the unit, now."""
        in_backward = self._pass is not None and self._pass.in_backward
        if in_backward:
            self._reduce_others(state)
        self._order.need(Operation(state.number, in_backward=in_backward))

    def _provide(self, bindings: list[Binding]) -> AbstractContextManager[Any]:
        if self._pass is None:
            for binding in (binding for binding in bindings if not binding.has_values):
                self._lend(binding, bindings)
            return nullcontext()
        gatherer = self._gatherer
        sharded = [it for it in bindings if it in gatherer.state_of and it not in self.changes.kept]
        for binding in sharded if self._pass.trains and graph_task_id() < 0 else []:
            if not gatherer.state_of[binding].users:
                self._findings.report_once(Kind.OUTSIDE, binding.info.index, users_line)
        return gatherer.using(dict.fromkeys(gatherer.state_of[binding] for binding in sharded))

    def _shard(self) -> list[FlatBuffer]:
        self._replicas = self.mesh.group("dp_replicate") if self.mesh.dims.dp_replicate > 1 else None
        self._all_reduces_at_once = False  # whether this pass adds up each unit's gradients across the replicas
        order = {module: place for place, module in enumerate(self.tree.modules())}
        self._states: list[UnitState] = []
        units = sorted(self.layout.units, key=lambda unit: order[unit.module])
        for unit in (unit for unit in units if not unit.never_trains):
            self._add_unit(unit, [])
        self._add_unit(self.layout.root, [state.carrier for state in self._states])
        self._root = self._states[-1]
        self.root = self._root.carrier
        self._prepare()
        self._positions: dict[UnitState, range] = {}  # of each unit's buffers
        buffers: list[FlatBuffer] = []
        for state in self._states:
            own = self._list_buffers(state) if state.bindings else []
            self._positions[state] = range(len(buffers), len(buffers) + len(own))
            buffers += own
        frozen = [unit for unit in [self.layout.base_root, *units] if unit.never_trains]
        self._add_frozen(sorted(frozen, key=lambda unit: unit.is_teachers), buffers)
        self._roots = [state for state in self._states if not state.unit.path]  # gathered for the whole of each pass
        on_cuda = self.world.device.type == "cuda"  # a CPU rank's calls block, so a prefetch would only take memory
        self._gatherer = Gatherer(self, self._states, prefetches=on_cuda)
        self._state_of_module = {state.unit.module: state for state in self._states if state not in self._roots}
        # It looks at its first layer's weights to choose a path, on which it gives other values at padded positions.
        for encoder in (module for module in order if isinstance(module, nn.TransformerEncoder)):
            if len(encoder.layers) and encoder.layers[0] in self._state_of_module:
                self._state_of_module.setdefault(encoder, self._state_of_module[encoder.layers[0]])
        for module in self._state_of_module:
            module.register_forward_pre_hook(_ModuleHook(weakref.WeakMethod(self._enter)), prepend=True)
            module.register_forward_hook(_ModuleHook(weakref.WeakMethod(self._leave)), always_call=True)
        is_whole = self.group_size == 1 and not (self.precision.is_mixed or self.config.cpu_offload)
        self._gathers_in_place = is_whole and not self.copies_on_one_rank
        self._is_performing = False  # whether the collective calls that are being made are the library's
        self._expected: dict[UnitState, int] = {}  # how many gradients each unit has still to get in this backward
        self._partial: dict[UnitState, None] = {}  # the units with some that are not reduced
        self._viewed_loans: list[StorageWeakRef] = []  # lent values of which the user's code has kept a view
        self._reducing: dict[UnitState, None] = {}
        return buffers

    def _add_frozen(self, units: list[Unit], buffers: list[FlatBuffer]) -> None:
        """Append theirs. A rank keeps an equal share of each; of a moving average, its ranges of the model."""
        if not units:
            return
        world, size = self.world, self.group_size
        group = self.mesh.group("dp_shard")
        copy_stream = torch.cuda.Stream() if self.config.cpu_offload and world.device.type == "cuda" else None
        held = {part.param.index: part for buffer in buffers for part in buffer.slices}
        for unit in units:
            bindings = [self.bindings[param.index] for param in unit.params if param.shape.numel()]
            if params := [binding.info for binding in bindings]:
                teacher = params[0].teacher or Teacher("", self.model, self.precision.dtype)
                if teacher.follows_ema:
                    pairs = [(it, held[it.follows.index]) for it in params if it.follows]
                    slices = [ParamSlice(param, part.start, 0, part.length) for param, part in pairs]
                else:
                    slices = even_slices(params, group.rank(), size)
                dtype = teacher.dtype or functools.reduce(torch.promote_types, [param.dtype for param in params])
                kept = torch.empty(0, dtype=dtype, device="cpu" if self.config.cpu_offload else world.device)
                gathered = kept.to(world.device, self.precision.dtype if teacher.follows_ema else dtype)
                ranges = world.gather([(it.start, it.length) for it in slices])[:size]
                frozen = FrozenUnit(slices, kept, gathered, group, ranges, copy_stream)
                for binding, part in zip(bindings, frozen.buffer.slices, strict=True):
                    if not (old := binding.values).is_meta:
                        values = old.reshape(-1).narrow(0, part.start, part.length)
                        frozen.buffer.values.narrow(0, part.offset, part.length).copy_(values)
                self._states.append(UnitState(len(self._states), unit, bindings, frozen))
                buffers.append(frozen.buffer)
                held |= {part.param.index: part for part in frozen.buffer.slices}
            for binding in (self.bindings[param.index] for param in unit.params):
                repoint(binding.parameter, torch.empty(0, dtype=binding.dtype, device=world.device))
                self._rest(binding)
            heartbeat()

    def _add_unit(self, unit: Unit, children: list[nn.Module]) -> None:
        """Move the unit's values, in fp32, to a carrier on the device. Those on the meta device are filled in later."""
        bindings, values = [], []
        for binding in (self.bindings[param.index] for param in unit.params):
            old, shape = binding.values, binding.info.shape
            own = torch.empty(shape or (1,), dtype=torch.float32, device=self.world.device)  # the FSDPs reject 0-d
            if shape.numel():
                bindings.append(binding)
                values.append(own if old.is_meta else own.copy_(old))
            repoint(binding.parameter, own.new_empty(0))
            self._rest(binding)
        if bindings or unit is self.layout.root:
            self._states.append(UnitState(len(self._states), unit, bindings, self._wrap(Carrier(values, children))))
        heartbeat()

    def _rest(self, binding: Binding) -> None:
        if binding.info.shape.numel():
            binding.unbind()
        else:
            binding.bind(torch.empty(binding.info.shape, dtype=binding.dtype, device=self.world.device))

    def _keep(self, binding: Binding) -> None:
        self.changes.keep(binding)

    def _is_aliased(self, binding: Binding) -> bool:
        return binding not in self.changes.kept and self._gatherer.state_of[binding].strangers > 0

    def _take_back(self, binding: Binding) -> None:
        if storage_users(storage_id_of(binding.parameter)) > 1:
            self._viewed_loans.append(StorageWeakRef(binding.values.untyped_storage()))
        super()._take_back(binding)

    def _postpones(self) -> bool:
        return False

    def _lend(self, binding: Binding, needed: list[Binding]) -> None:
        self.world.checked_barrier(f"read the sharded parameter {binding.info.name}")
        for old in list(self._lent) if 4 * sum(it.info.shape.numel() for it in self._lent) > _MOST_LENT else []:
            if old not in needed and storage_users(storage_id_of(old.parameter)) == 1:
                self._take_back(old)
        shard = self.shards[binding.info.index]
        with outside_modes():
            whole = gather_whole(shard, shard.values, self.world)
            binding.bind(whole.to(binding.info.full_dtype))
        self._lent[binding] = None

    @contextmanager
    def _running(self) -> Iterator[None]:
        assert self._pass is not None
        gatherer = self._gatherer
        gatherer.keeps_all = self._gathers_in_place or (self.config.sharding == "grad_op" and self._pass.trains)
        self._all_reduces_at_once = self._pass.is_last and not self.gradients.has_reduced
        self._wait_for_update()
        if self._viewed_loans and self._pass.trains:
            if not all(loan.expired() for loan in self._viewed_loans) and _SNAPSHOTS not in self.notes:
                self.notes.append(_SNAPSHOTS)
            self._viewed_loans.clear()
        try:
            for state in self._roots:
                state.users += 1
                if state.bindings:
                    gatherer.gather(state)
            for state in [state for state in gatherer.gathered if state not in self._roots]:
                self.demand(state)  # the user's code has kept a view of it, which must follow the weights
            fences = collective_calls.announced(self._fence) if self.world.size > 1 else nullcontext()
            with saved_tensors.claiming(gatherer.claim, gatherer.unseen), fences:
                yield
        finally:
            for state in self._roots:
                state.users = 0
            self._partial.clear()
            gatherer.end_pass()

    def _fence(self, *_: Any) -> None:
        if self._pass is not None and not (self._pass.has_ended or self._is_performing):
            self._order.fence(users_line())

    @contextmanager
    def _scope(self, module: nn.Module) -> Iterator[None]:
        self._enter(module)
        try:
            yield
        finally:
            self._leave(module)

    def _enter(self, module: nn.Module) -> None:
        if self._pass is not None and (state := self._state_of_module.get(module)):
            self._gatherer.enter(state)

    def _leave(self, module: nn.Module) -> None:
        if self._pass is not None and (state := self._state_of_module.get(module)):
            self._gatherer.leave(state)
            # A small one is left until the next gather, so that backward still finds the last.
            is_large = state.unit.numel > _SMALL_UNIT
            if is_large and not self._gatherer.keeps_all and graph_task_id() < 0:  # backward needs a recomputed one
                self._gatherer.release(state)

    def _backward(self, loss: Tensor, trainable: list[Binding]) -> None:
        assert self._pass is not None
        gatherer = self._gatherer
        for state in [state for state in gatherer.gathered if state not in self._roots and not gatherer.keeps_all]:
            if state.strangers > 0 or (state in gatherer.pinned and not Binding.changed_among(state.bound)):
                self._findings.report_once(Kind.HELD, state.bindings[0].info.index)
        self._expected = dict.fromkeys(self._states, 0)
        for binding in trainable:
            self._expected[gatherer.state_of[binding]] += 1
        if loss.requires_grad:
            loss.backward()
        with no_torch_function():
            for binding in trainable:
                if binding.parameter.grad is not None:  # a custom autograd function has put it there by itself
                    self.gradients.stash(binding)
        if self._pass.reduces:
            waiting = {gatherer.state_of[self.bindings[index]] for index in self.gradients.pending}
            for state in sorted(waiting, key=lambda state: (state is self._root, -state.number)):
                self._ask_to_reduce(state, now=True)

    def _receive(self, binding: Binding) -> None:
        assert self._pass is not None
        state = self._gatherer.state_of[binding]
        self.gradients.stash(binding)
        if state not in self._partial:
            self._reduce_others(state)
            self._partial[state] = None
        self._expected[state] -= 1
        if not self._expected[state]:
            if not state.claims:
                self._gatherer.release(state)
            self._ask_to_reduce(state)

    def _reduce_others(self, current: UnitState) -> None:
        """Backward has moved on to this unit, so others that still lack some gradients will hardly get them."""
        for state in list(self._partial):
            encloses = not state.unit.path or f"{current.unit.path}.".startswith(f"{state.unit.path}.")
            if not encloses:
                if not state.claims:
                    self._gatherer.release(state)
                self._ask_to_reduce(state)

    def _ask_to_reduce(self, state: UnitState, now: bool = False) -> None:
        assert self._pass is not None
        self._partial.pop(state, None)
        operation = Operation(state.number, reduces=True, in_backward=True)
        has_any = any(it.info.trainable and it.info.index in self.gradients.pending for it in state.bindings)
        if self._pass.reduces and has_any and (now or self._order.is_near(operation)):
            self._order.need(operation)

    def _perform(self, operation: Operation, following: Operation | None) -> None:
        gpu.mark()
        self._is_performing = True
        try:
            if operation.reduces:
                self._reduce_pending(self._states[operation.unit])
            else:
                self._gatherer.gather(self._states[operation.unit], following and self._states[following.unit])
        finally:
            self._is_performing = False

    def _reduce_pending(self, state: UnitState) -> None:
        if state in self._reducing:  # the libraries hold one reduced gradient a unit
            self._collect_reduced()
        if state.is_prefetched:
            self._gatherer.finish_prefetch()
        self._reducing[state] = None
        gradients = {
            position: self.gradients.pending.pop(binding.info.index, None)
            for position, binding in enumerate(state.bindings)
            if binding.info.trainable
        }
        with outside_modes(), self._gatherer.recounting([state]):
            self._reduce(state, gradients)

    def _complete(self, thawed: list[ParamInfo]) -> None:
        assert self._pass is not None
        for state in dict.fromkeys(self._gatherer.state_of[self.bindings[it.index]] for it in thawed):
            if self._pass.reduces:
                self._reduce_pending(state)
        self._collect_reduced()
        if self._replicas is not None and self._pass.is_last and not self._all_reduces_at_once:
            for positions in self._positions.values():
                self._all_reduce_accumulated(self.gradients.reduced(positions))
        note = "ranks run different units; one that skips a unit joins its collective calls, which takes no more memory"
        if self._order.ranks_differ and note not in self.notes:
            self.notes.append(note)

    def all_reduce_across_replicas(self, gradient: Tensor) -> None:
        """Collective. Under hybrid sharding, the library calls this with each unit's reduce-scattered gradients.

        In a step of several micro-batches it does nothing, and their sum crosses between the machines once, at the end.
        """
        if self._all_reduces_at_once:
            dist.all_reduce(gradient, group=self._replicas)
            if gradient.is_cuda:  # FSDP2 calls this on another stream than the one that made the tensor
                gradient.record_stream(torch.cuda.current_stream())

    def _all_reduce_accumulated(self, gradients: list[Tensor]) -> None:
        if gradients:
            joined = torch.cat(gradients).to(self.world.device)
            dist.all_reduce(joined, group=self._replicas)
            foreach_copy_(gradients, joined.to(gradients[0].device).split([len(gradient) for gradient in gradients]))

    def _collect_reduced(self) -> None:
        if self._reducing:
            self._gatherer.finish_prefetch()
            with outside_modes(), self._gatherer.recounting(self._gatherer.gathered):
                self._finish_reductions()
                self.gradients.collect([position for state in self._reducing for position in self._positions[state]])
            self._reducing.clear()


class _ModuleHook:
    """Tells the engine of a call of a unit's module. On a copy of the module it does nothing."""

    def __init__(self, method: Any = None) -> None:
        self._method = method

    @torch.compiler.disable
    def __call__(self, module: nn.Module, *_: Any) -> None:
        if self._method and (method := self._method()):
            method(module)

    def __reduce__(self) -> Any:
        return _ModuleHook, ()
