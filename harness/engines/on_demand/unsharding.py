"""Tracking which units are unsharded on this rank, and when each can safely be resharded.

A *unit* is a module whose parameters are unsharded together, and a *pass* is one run of the model. The *library* is
FSDP2, FSDP1 or fairscale.

A unit is unsharded while its module runs, and wherever else its parameters are used. A library reshards a unit by
resizing the storage of its full weights to zero, and later all-gathers into the same storage. That is safe only if no
tensor on the storage is read in between. Two rules prevent such a read:

- Where autograd would save a parameter or a view of one, it saves a `SavedParamRef`, which unshards the unit before it
  gives the tensor back to backward.
- Any other tensor on the storage, such as a view that a block returns, is an *external reference* and keeps the unit
  unsharded. The engine finds such references by comparing the storage's use count with its own count of tensors.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from harness.compat.autograd_names import (
    never_compiled,
    no_torch_function,
    outside_modes,
    storage_id_of,
    storage_use_count,
    version_of,
)
from harness.compat.saved_tensors import SavedParamRef, require_unchanged
from harness.engines.layout import Unit
from harness.engines.on_demand.bindings import ParamBinding, binding_of


class Backend(ABC):
    """The calls that unshard and reshard a unit. A sharding engine implements them, and so does a `FrozenUnit`."""

    @abstractmethod
    def start_unshard(self, param_group: Any) -> None:
        """Collective. Start the all-gather of `param_group`."""

    @abstractmethod
    def finish_unshard(self, param_group: Any) -> list[Tensor]:
        """Make the current stream wait for the all-gather of `param_group`, and return the unsharded tensors.

        There is either one tensor for each parameter, or one flat tensor for all.
        """

    @abstractmethod
    def reshard(self, param_group: Any) -> None:
        """Resize the storage of the unsharded tensors of `param_group` to zero."""

    @abstractmethod
    def unshard_outputs(self, param_group: Any) -> list[Tensor]:
        """Return the backend's own tensors on the storage into which it all-gathers `param_group`."""


class UnitState:
    """The state of one unit on this rank.

    Args:
        number: The unit's number in the collective schedule.
        unit: The unit.
        bindings: The unit's parameters, without those that have no elements.
        backend: The object that unshards and reshards the unit.
        param_group: The module that the library has sharded in place of the unit's module. None for a `FrozenUnit`.

    Attributes:
        offsets: Where each parameter starts in the unit's flat tensor. It is empty if the unit is not flattened.
        unsharded: The backend's unsharded tensors, or None while the unit is sharded.
        storages: The ids of the storages of the unsharded tensors.
        bound: The parameters that now have their values from the unsharded tensors.
        is_prefetched: Whether the unit's next all-gather has been started already. All ranks agree on this.
        users: The number of running modules and operations that use the unit.
        saved_refs: The number of live `SavedParamRef`s to the unit, which backward may still unpack.
        internal_refs: The number of tensors on `storages` that the engine knows of: the backend's own tensors, the
            bound parameters, and the views inside `SavedParamRef`s.
    """

    def __init__(
        self, number: int, unit: Unit, bindings: list[ParamBinding], backend: Backend, param_group: Any
    ) -> None:
        self.number, self.unit, self.bindings = number, unit, bindings
        self.backend, self.param_group = backend, param_group
        self.offsets: list[int] = []
        self.unsharded: list[Tensor] | None = None
        self.storages: set[int] = set()
        self.bound: list[ParamBinding] = []
        self.is_prefetched = False
        self.users = self.saved_refs = self.internal_refs = 0

    @property
    def external_refs(self) -> int:
        """The number of tensors on the unit's storages that the user's code holds."""
        return sum(map(storage_use_count, self.storages)) - self.internal_refs

    def param_views(self) -> list[Tensor]:
        """Return a view of the unsharded tensors for each parameter, in the parameter's shape."""
        assert self.unsharded is not None
        if not self.offsets:  # the libraries hold a 0-d parameter in the shape (1,)
            pairs = zip(self.unsharded, self.bindings, strict=True)
            return [tensor if binding.info.shape else tensor.view(()) for tensor, binding in pairs]
        flat = self.unsharded[0]
        first = flat.storage_offset()
        return [
            flat.as_strided(binding.info.shape, binding.info.strides, first + offset)
            for offset, binding in zip(self.offsets, self.bindings, strict=True)
        ]


class Unsharder:
    """Unshards and reshards the units on this rank, and points the user's parameters at the unsharded values.

    Args:
        states: All units.
        request_unshard: Asks the collective schedule for a unit. It returns once the schedule has called `unshard`.
        prefetches: Whether to start the all-gather of the next unit ahead of its use.

    Attributes:
        state_of: The unit of each parameter that has elements.
        unsharded: The units that are unsharded now, in the order in which they were unsharded.
        pinned: The units that must stay unsharded until the pass ends.
        reshard_after_forward: If False, a unit stays unsharded until its backward is done.
    """

    def __init__(self, states: list[UnitState], request_unshard: Callable[[UnitState], None], prefetches: bool) -> None:
        self._request_unshard, self._prefetches = request_unshard, prefetches
        self.state_of = {binding: state for state in states for binding in state.bindings}
        self.unsharded: dict[UnitState, None] = {}
        self.pinned: set[UnitState] = set()
        self.reshard_after_forward = True
        self._by_storage: dict[int, UnitState] = {}
        self._prefetched: UnitState | None = None
        self._pinning_depth = 0

    def unshard(self, state: UnitState, prefetch: UnitState | None = None) -> None:
        """Collective. Unshard the unit `state`, and start the all-gather of the unit `prefetch`.

        The all-gather is made even if the unit is unsharded on this rank, since other ranks may need it. Units that are
        no longer in use are resharded first.
        """
        if self.reshard_after_forward:
            for other in list(self.unsharded):
                if other is not state:
                    self.try_reshard(other)
        with outside_modes():
            if not state.is_prefetched:
                self._start_unshard(state)
            state.is_prefetched, self._prefetched = False, None
            if state.unsharded is None:
                self._finish_unshard(state)
            if not state.bound:
                self._bind(state)
            if prefetch and prefetch is not state and self._prefetches:
                self._start_unshard(prefetch)
                prefetch.is_prefetched, self._prefetched = True, prefetch

    def ensure_unsharded(self, state: UnitState) -> None:
        """Give the parameters of the unit `state` their values. The unit stays unsharded while it has `users`."""
        if state.unsharded is None:
            self._request_unshard(state)
        elif not state.bound:
            with outside_modes():
                self._bind(state)

    @contextmanager
    def using(self, states: Iterable[UnitState]) -> Iterator[None]:
        """Keep the units `states` unsharded inside the context."""
        entered = []
        try:
            for state in states:
                self.ensure_unsharded(state)
                state.users += 1
                entered.append(state)
            yield
        finally:
            for state in entered:
                state.users -= 1

    def try_reshard(self, state: UnitState) -> None:
        """Reshard the unit `state`, unless something still needs its unsharded values."""
        if self._pinning_depth:
            self.pinned.add(state)
        if state.unsharded is None or state.users > 0 or state.is_prefetched or state in self.pinned:
            return
        if state.external_refs > 0:
            return
        # In-place changes to parameters are copied into the shards only when the pass ends, so resharding now would
        # lose them.
        if ParamBinding.changed_among(state.bound):
            self.pinned.add(state)
            return
        for binding in state.bound:
            binding.unbind()
        state.bound = []
        with outside_modes():
            self._free_storage(state)
        for storage in state.storages:
            del self._by_storage[storage]
        del self.unsharded[state]
        state.unsharded, state.storages = None, set()

    def finish_prefetch(self) -> None:
        """Finish the prefetch that is in flight, if any.

        Call this before the library reduces gradients, since the library would drop an unfinished all-gather then.
        """
        if self._prefetched is not None and self._prefetched.unsharded is None:
            with outside_modes():
                self._finish_unshard(self._prefetched)

    def end_pass(self) -> None:
        """Unbind the parameters of all units, and reshard every unit of which the user's code holds no view."""
        self.finish_prefetch()
        if self._prefetched is not None:  # the pass ended in an exception
            self._prefetched.is_prefetched = False
            self._prefetched = None
        self.pinned.clear()
        for state in list(self.unsharded):
            state.users = 0
            self.try_reshard(state)
            if state.unsharded is not None:
                with self.recounting([state]):
                    for binding in state.bound:
                        binding.unbind()
                state.bound = []
                self.try_reshard(state)

    @contextmanager
    def recounting(self, states: Iterable[UnitState]) -> Iterator[None]:
        """Keep `external_refs` of the units `states` unchanged across the context, by adjusting `internal_refs`.

        Use this around the library's work. The library may create or drop tensors on the units' storages, and those
        tensors must not be mistaken for the user's.
        """
        before = [(state, state.external_refs) for state in states if state.unsharded is not None]
        yield
        for state, external_refs in before:
            state.internal_refs += state.external_refs - external_refs

    @contextmanager
    def pinning(self) -> Iterator[None]:
        """Pin every unit that is unsharded inside the context, so that it is not resharded before the pass ends.

        This is for code such as `torch.func`, under which saved tensors cannot be replaced by `SavedParamRef`s.
        """
        self._pinning_depth += 1
        try:
            yield
        finally:
            self._pinning_depth -= 1
            self.pinned.update(self.unsharded)

    def pack(self, tensor: Tensor) -> SavedParamRef | None:
        """Return what autograd should save in place of `tensor`, or None unless it is a parameter or a view of one."""
        if (binding := binding_of(tensor)) is not None:
            return _SavedParam(self, self.state_of[binding], binding) if binding in self.state_of else None
        try:
            state = self._by_storage.get(storage_id_of(tensor))
        except RuntimeError:  # some tensors, such as sparse ones, have no storage
            return None
        return _SavedView(self, state, tensor) if state else None

    def _start_unshard(self, state: UnitState) -> None:
        if state.unsharded is None:
            state.backend.start_unshard(state.param_group)
            return
        # The unit is unsharded here already, but other ranks need the all-gather, and a library makes one only for a
        # resharded unit. So reshard the unit, unshard it again at once, and restore this rank's in-place changes.
        with self.recounting([state]):
            changed = [(binding, binding.values.clone()) for binding in ParamBinding.changed_among(state.bound)]
            self._free_storage(state)
            state.backend.start_unshard(state.param_group)
            _copy_if_moved(state.unsharded, state.backend.finish_unshard(state.param_group))
            for binding, values in changed:
                binding.values.copy_(values)

    def _finish_unshard(self, state: UnitState) -> None:
        state.unsharded = state.backend.finish_unshard(state.param_group)
        state.storages = set(map(storage_id_of, state.unsharded))
        state.internal_refs = sum(map(storage_use_count, state.storages))
        self._by_storage.update(dict.fromkeys(state.storages, state))
        self.unsharded[state] = None

    def _bind(self, state: UnitState) -> None:
        """Point the unit's parameters at the unsharded values, or at copies if the model needs another dtype."""
        for binding, view in zip(state.bindings, state.param_views(), strict=True):
            if binding.has_values:  # a replicated parameter has values of its own
                continue
            if view.dtype == binding.dtype:
                binding.bind(view)
                state.internal_refs += 1
            else:
                binding.bind(view.to(binding.dtype))
            state.bound.append(binding)

    def _free_storage(self, state: UnitState) -> None:
        try:
            state.backend.reshard(state.param_group)
        except RuntimeError:
            # If the user's code has called `.numpy()` on a weight, the weight's storage can never be resized again.
            # The NumPy array keeps that storage, and the backend's tensors get a new one.
            replacements: dict[int, torch.UntypedStorage] = {}
            for tensor in state.backend.unshard_outputs(state.param_group):
                if not (old := tensor.untyped_storage()).resizable():
                    new = replacements.setdefault(storage_id_of(tensor), torch.UntypedStorage(old.nbytes()))
                    tensor.data = tensor.new_empty(0).set_(new, tensor.storage_offset(), tensor.shape, tensor.stride())
            state.backend.reshard(state.param_group)


def _copy_if_moved(old_tensors: list[Tensor], new_tensors: list[Tensor]) -> None:
    """Refill `old_tensors` if the library has unsharded into new storage, as FSDP1 does on one rank under offload."""
    for old, new in zip(old_tensors, new_tensors, strict=True):
        if storage_id_of(old) != storage_id_of(new):
            old.copy_(new)


class _SavedParam(SavedParamRef):
    """What autograd saves in place of a parameter."""

    __slots__ = ("_binding", "_state", "_unsharder", "_version")

    def __init__(self, unsharder: Unsharder, state: UnitState, binding: ParamBinding) -> None:
        self._unsharder, self._state, self._binding = unsharder, state, binding
        state.saved_refs += 1
        with no_torch_function():
            self._version = version_of(binding.parameter)

    def unpack(self) -> Tensor:
        if not self._binding.has_values:
            self._unsharder.ensure_unsharded(self._state)
        with no_torch_function():
            return require_unchanged(self._binding.parameter, self._version).detach()

    @never_compiled
    def __del__(self) -> None:
        self._state.saved_refs -= 1


class _SavedView(SavedParamRef):
    """What autograd saves in place of a view of a unit's unsharded values, such as a transposed weight."""

    __slots__ = ("_state", "_unsharder", "_version", "_view")

    def __init__(self, unsharder: Unsharder, state: UnitState, view: Tensor) -> None:
        self._unsharder, self._state = unsharder, state
        self._view, self._version = view.detach(), version_of(view)
        state.saved_refs += 1
        state.internal_refs += 1

    def unpack(self) -> Tensor:
        if self._state.unsharded is None:
            self._unsharder.ensure_unsharded(self._state)
        # The new tensor counts as an external reference, and so keeps the unit unsharded while backward uses it.
        return require_unchanged(self._view, self._version).detach()

    @never_compiled
    def __del__(self) -> None:
        self._state.saved_refs -= 1
        if storage_id_of(self._view) in self._state.storages:
            self._state.internal_refs -= 1
