"""When a unit's parameters have their values: while its module runs, and wherever else they are used.

An engine frees a unit by shrinking its storage to nothing, and later gathers into the same storage. That is safe only
if no tensor on that storage is read meanwhile. Autograd's saved tensors are held as claims, which gather the unit
before they give the tensor back. Any other tensor on it, such as a view that a block returns, keeps the unit gathered.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from harness.compat.autograd_names import (
    never_compiled,
    no_torch_function,
    outside_modes,
    storage_id_of,
    storage_users,
    version_of,
)
from harness.compat.saved_tensors import Claim, require_unchanged
from harness.engines.layout import Unit
from harness.engines.on_demand.bindings import Binding, binding_of
from harness.engines.on_demand.frozen import FrozenUnit


class UnitState:
    """One unit on this rank. `carrier` is the module that the engine has sharded in its stead."""

    def __init__(self, number: int, unit: Unit, bindings: list[Binding], carrier: Any) -> None:
        self.number, self.unit, self.bindings, self.carrier = number, unit, bindings, carrier
        self.buffers: list[Tensor] | None = None  # the engine's gathered tensors
        self.storages: set[int] = set()
        self.bound: list[Binding] = []  # those that were given values from the buffers
        self.is_prefetched = False  # alike on all ranks: the call for its next gather has been made
        self.users = 0  # running modules and operations
        self.claims = 0  # what backward has still to redeem
        self.known_tensors = 0  # on its storages: the engine's own, bound parameters, and claimed views

    @property
    def strangers(self) -> int:
        """How many tensors on its storages belong to the user's code."""
        return sum(map(storage_users, self.storages)) - self.known_tensors


class Backend(Protocol):
    """What `Gatherer` needs of an engine."""

    def start_gather(self, carrier: Any) -> None:
        """Collective. Begin a unit's all-gather."""

    def finish_gather(self, carrier: Any) -> list[Tensor]:
        """The gathered tensors, which the current stream may use from now on."""

    def split(self, state: UnitState, buffers: list[Tensor]) -> list[Tensor]:
        """A view of the gathered tensors for each of the unit's parameters."""

    def free(self, carrier: Any) -> None:
        """Shrink the gathered tensors' storage."""

    def gather_targets(self, carrier: Any) -> list[Tensor]:
        """The engine's own tensors on that storage."""

    def demand(self, state: UnitState) -> None:
        """Have all ranks gather the unit."""


class Gatherer:
    """The units that are gathered on this rank."""

    def __init__(self, backend: Backend, states: list[UnitState], prefetches: bool) -> None:
        self._backend, self._prefetches = backend, prefetches
        self.state_of = {binding: state for state in states for binding in state.bindings}
        self.gathered: dict[UnitState, None] = {}  # in the order of gathering
        self.pinned: set[UnitState] = set()  # until the end of the pass
        self.keeps_all = False  # whether units stay gathered until their backward is done
        self._by_storage: dict[int, UnitState] = {}
        self._prefetched: UnitState | None = None
        self._unseen_depth = 0

    def gather(self, state: UnitState, following: UnitState | None = None) -> None:
        """Collective. Gather a unit, even if this rank has it already, and prefetch the one `following`."""
        for other in [other for other in self.gathered if other is not state and not self.keeps_all]:
            self.release(other)
        with outside_modes():
            if not state.is_prefetched:
                self._start(state)
            state.is_prefetched, self._prefetched = False, None
            if state.buffers is None:
                self._finish(state)
            if not state.bound:
                self._bind(state)
            if following and following is not state and self._prefetches:
                self._start(following)
                following.is_prefetched, self._prefetched = True, following

    def enter(self, state: UnitState) -> None:
        """Give the unit its values, and keep them until `leave`."""
        if state.buffers is None:
            self._backend.demand(state)
        elif not state.bound:
            with outside_modes():
                self._bind(state)
        state.users += 1

    def leave(self, state: UnitState) -> None:
        """Undo one `enter`. The unit stays until it is released, or another is gathered."""
        state.users -= 1

    @contextmanager
    def using(self, states: Iterable[UnitState]) -> Iterator[None]:
        """`enter` and `leave` for several units."""
        entered = []
        try:
            for state in states:
                self.enter(state)
                entered.append(state)
            yield
        finally:
            for state in entered:
                self.leave(state)

    def release(self, state: UnitState) -> None:
        """Free the unit, unless something still needs its values where they are."""
        if self._unseen_depth:
            self.pinned.add(state)
        if state.buffers is None or state.users > 0 or state.is_prefetched or state in self.pinned:
            return
        if state.strangers > 0:
            return
        if Binding.changed_among(state.bound):
            self.pinned.add(state)
            return
        for binding in state.bound:
            binding.unbind()
        state.bound = []
        self._free(state)

    def finish_prefetch(self) -> None:
        """Wait for the gather that is under way, if any. An engine's other work on that unit would drop it."""
        if self._prefetched is not None and self._prefetched.buffers is None:
            with outside_modes():
                self._finish(self._prefetched)

    def end_pass(self) -> None:
        """Take all values away from the parameters. A unit of which the user's code still holds a view stays."""
        self.finish_prefetch()
        if (state := self._prefetched) is not None:  # the pass ended in an exception
            state.is_prefetched, self._prefetched = False, None
        self.pinned.clear()
        for state in list(self.gathered):
            state.users = 0
            self.release(state)
            if state.buffers is not None:
                self._unbind(state)
                self.release(state)

    @contextmanager
    def recounting(self, states: Iterable[UnitState]) -> Iterator[None]:
        """Around an engine's work, which may change how many tensors it has on these units' storages."""
        before = [(state, state.strangers) for state in states if state.buffers is not None]
        yield
        for state, strangers in before:
            state.known_tensors += state.strangers - strangers

    @contextmanager
    def unseen(self) -> Iterator[None]:
        """Around code whose saved tensors cannot be claimed. What it uses stays gathered for the rest of the pass."""
        self._unseen_depth += 1
        try:
            yield
        finally:
            self._unseen_depth -= 1
            self.pinned.update(self.gathered)

    def claim(self, tensor: Tensor) -> Claim | None:
        """A claim if autograd is about to save a parameter, or a view of gathered values."""
        if (binding := binding_of(tensor)) is not None:
            return _ParameterClaim(self, self.state_of[binding], binding) if binding in self.state_of else None
        try:
            state = self._by_storage.get(storage_id_of(tensor))
        except (RuntimeError, NotImplementedError):  # it has no storage, as a sparse tensor has none
            return None
        return _ViewClaim(self, state, tensor) if state else None

    def _keeper(self, state: UnitState) -> Backend | FrozenUnit:
        return state.carrier if type(state.carrier) is FrozenUnit else self._backend

    def _start(self, state: UnitState) -> None:
        if state.buffers is None:
            self._keeper(state).start_gather(state.carrier)
            return
        # Other ranks need the call, which an engine makes only for a unit that it has freed.
        with self.recounting([state]):
            changed = [(binding, binding.values.clone()) for binding in Binding.changed_among(state.bound)]
            self._shrink(state)
            self._keeper(state).start_gather(state.carrier)
            self._refresh(state.buffers, self._keeper(state).finish_gather(state.carrier))
            for binding, values in changed:
                binding.values.copy_(values)

    @staticmethod
    def _refresh(held: list[Tensor], gathered: list[Tensor]) -> None:
        """An engine may have gathered into a new storage, as FSDP1 always does on one rank under offload."""
        for old, new in zip(held, gathered, strict=True):
            if storage_id_of(old) != storage_id_of(new):
                old.copy_(new)

    def _finish(self, state: UnitState) -> None:
        state.buffers = self._keeper(state).finish_gather(state.carrier)
        state.storages = set(map(storage_id_of, state.buffers))
        state.known_tensors = sum(map(storage_users, state.storages))
        self._by_storage.update(dict.fromkeys(state.storages, state))
        self.gathered[state] = None

    def _bind(self, state: UnitState) -> None:
        for binding, view in zip(state.bindings, self._keeper(state).split(state, state.buffers or []), strict=True):
            if not binding.has_values:  # otherwise it is kept whole
                is_view = view.dtype == binding.dtype
                binding.bind(view if is_view else view.to(binding.dtype))
                state.bound.append(binding)
                state.known_tensors += is_view

    def _unbind(self, state: UnitState) -> None:
        with self.recounting([state]):
            for binding in state.bound:
                binding.unbind()
        state.bound = []

    def _shrink(self, state: UnitState) -> None:
        try:
            self._keeper(state).free(state.carrier)
        except RuntimeError:
            # `.numpy()` fixes a storage's size for good. It is left to those who use it, and the engine gets another.
            fresh: dict[int, torch.UntypedStorage] = {}
            for tensor in self._keeper(state).gather_targets(state.carrier):
                if not (old := tensor.untyped_storage()).resizable():
                    new = fresh.setdefault(storage_id_of(tensor), torch.UntypedStorage(old.nbytes()))
                    tensor.data = tensor.new_empty(0).set_(new, tensor.storage_offset(), tensor.shape, tensor.stride())
            self._keeper(state).free(state.carrier)

    def _free(self, state: UnitState) -> None:
        with outside_modes():
            self._shrink(state)
        for storage in state.storages:
            del self._by_storage[storage]
        del self.gathered[state]
        state.buffers, state.storages = None, set()


class _ParameterClaim(Claim):
    __slots__ = ("_binding", "_gatherer", "_state", "_version")

    def __init__(self, gatherer: Gatherer, state: UnitState, binding: Binding) -> None:
        self._gatherer, self._state, self._binding = gatherer, state, binding
        state.claims += 1
        with no_torch_function():
            self._version = version_of(binding.parameter)

    def redeem(self) -> Tensor:
        if not self._binding.has_values:
            self._gatherer.enter(self._state)
            self._gatherer.leave(self._state)
        with no_torch_function():
            return require_unchanged(self._binding.parameter, self._version).detach()

    @never_compiled
    def __del__(self) -> None:
        self._state.claims -= 1


class _ViewClaim(Claim):
    __slots__ = ("_gatherer", "_state", "_version", "_view")

    def __init__(self, gatherer: Gatherer, state: UnitState, view: Tensor) -> None:
        self._gatherer, self._state, self._view, self._version = gatherer, state, view.detach(), version_of(view)
        state.claims += 1
        state.known_tensors += 1

    def redeem(self) -> Tensor:
        if self._state.buffers is None:
            self._gatherer.enter(self._state)
            self._gatherer.leave(self._state)
        # A second tensor, which counts as a stranger and so keeps the unit gathered while backward works with it.
        return require_unchanged(self._view, self._version).detach()

    @never_compiled
    def __del__(self) -> None:
        self._state.claims -= 1
        self._state.known_tensors -= storage_id_of(self._view) in self._state.storages
