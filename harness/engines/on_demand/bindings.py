"""The user's own Parameter objects, whose values come and go.

A parameter is never replaced, so its name, hooks and other references hold. Only its `.data` changes: to the gathered
values, or to a placeholder of the same shape that takes no memory. Its class changes with that, to a subclass of its
own. While it has no values, that subclass intercepts every operation and fetches them first.
"""

import copy
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from harness.compat.autograd_names import get_data, no_torch_function, set_data, version_of
from harness.compat.torch_names import tree_leaves
from harness.distributed.watchdog.stacks import users_line
from harness.engines.layout import ParamInfo, sparse_refusal, users_attributes
from harness.engines.operations import classify
from harness.errors import Refusal

_KEY = "_harness_binding"  # the attribute under which a parameter holds its Binding
_TRACKED_CLASSES: set[type] = set()
_NOTHING = torch.empty(0)
_LOOKUPS = {"embedding", "embedding_bag"}  # they read some rows only, and with max_norm change those
_MAY_WRITE = {"detach", "__setitem__", "__getitem__", "view", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class Owner(Protocol):
    """The engine, as its bindings see it."""

    @property
    def in_pass(self) -> bool:
        """Whether the model is being run."""

    def providing(self, bindings: list["Binding"]) -> AbstractContextManager[Any]:
        """A context in which all of them have their values."""

    def before_change(self, binding: "Binding", is_assignment: bool) -> None:
        """Hear that the user's code may be about to change this parameter."""


class Binding:
    """One parameter of the user's model, and what it points at."""

    def __init__(self, info: ParamInfo, owner: Owner, dtype: torch.dtype, device: torch.device) -> None:
        """`dtype` is the type in which the model sees it."""
        self.info, self.parameter, self.dtype = info, info.tensor, dtype
        self._owner = weakref.ref(owner)  # autograd's C++ objects hold parameters, and would keep an engine for good
        self._classes = _tracked_classes(type(self.parameter))
        # NaN, so that native code which reads it without asking gives no plausible result.
        self._placeholder = torch.full((), torch.nan, dtype=dtype, device=device).expand(info.shape)
        self.has_values = False
        self.is_watched = False  # whether operations are intercepted even while it has values
        self.is_read_whole = False  # whether an operation other than a lookup was intercepted in this pass
        self.is_read_detached = False  # whether it has been seen to be read out of autograd's sight, while it trains
        self.place = ""  # the user's line that has changed it, as far as that is known
        self.views: list[Tensor] = []  # the model's other tensors on its memory, which the constructor made
        self._view_versions: list[int] = []
        self._version = 0
        self._is_assigned = False
        self._aliases: list[tuple[weakref.ref[Tensor], Tensor]] = []  # from `.data`, each with its version counter
        vars(self.parameter)[_KEY] = self

    @property
    def owner(self) -> Owner:
        """The engine that has the parameter's values."""
        if (owner := self._owner()) is None:
            raise Refusal(f"{self.info.name} was sharded by a Trainer that is gone.", "Keep trainer.state_dict().")
        return owner

    def hold_owner(self) -> None:
        """Keep the engine for as long as the parameter lives."""
        self._held_owner = self.owner

    def let_go(self) -> None:
        """Leave the parameter to a later engine. This one goes on with a stand-in."""
        with no_torch_function():
            self.parameter = nn.Parameter(self.values, requires_grad=False)
        vars(self.parameter)[_KEY] = self
        self.bind(self.values) if self.has_values else self.unbind()

    @property
    def values(self) -> Tensor:
        """What the parameter points at now."""
        with no_torch_function():
            return get_data(self.parameter)

    @property
    def is_changed(self) -> bool:
        """Whether the user's code has written to the values since `bind`."""
        return bool(self.changed_among([self]))

    @staticmethod
    def changed_among(bindings: Iterable["Binding"]) -> list["Binding"]:
        """Those that are `is_changed`. It is asked of every parameter in every pass, so it makes few calls."""
        with no_torch_function():
            return [
                it
                for it in bindings
                if it.has_values
                and (
                    version_of(it.parameter) != it._version
                    or it._is_assigned
                    or (it.views and it._view_versions != list(map(version_of, it.views)))
                    or (it._aliases and any(version_of(counter) for _, counter in it._aliases))
                )
            ]

    @staticmethod
    def count_update(bindings: list["Binding"]) -> None:
        """Raise their version counters, as an optimizer's step does, since the user's caches may go by them."""
        with no_torch_function():
            torch.autograd.graph.increment_version([it.parameter for it in bindings])
        for binding in bindings:
            binding._version += 1
            if binding.views:
                binding._view_versions = list(map(version_of, binding.views))

    def bind(self, values: Tensor) -> None:
        """Point the parameter at these values, which count as unchanged."""
        self.parameter.__class__ = self._classes[0]
        set_data(self.parameter, values)
        self.has_values, self._is_assigned, self._aliases = True, False, []
        self._version = version_of(self.parameter)
        if self.views:
            self._view_versions = list(map(version_of, self.views))
        if self.is_watched:
            self.parameter.__class__ = self._classes[1]

    def unbind(self) -> None:
        """Take its values away."""
        if self.is_watched or not self.has_values:
            self.parameter.__class__ = self._classes[0]
        set_data(self.parameter, self._placeholder)
        self.parameter.__class__ = self._classes[1]
        self.has_values = False

    def watch(self, is_watched: bool) -> None:
        """Intercept all operations or not. It is slow, but shows a change before it is made, and its line."""
        self.is_watched = is_watched
        self.parameter.__class__ = self._classes[is_watched or not self.has_values]

    def plain_parameter(self, values: Tensor) -> Tensor:
        """A new parameter of the user's own class, with these values and the same attributes."""
        parameter = nn.Parameter(values, self.parameter.requires_grad)
        parameter.__class__ = self.parameter.plain_class  # type: ignore[attr-defined]
        vars(parameter).update(users_attributes(self.parameter))
        return parameter

    def note_use(self, operation: str, keywords: dict[str, Any], is_target: bool) -> None:
        """Take note of an intercepted operation. It `is_target` if it is in the operation's first argument."""
        is_lookup = operation in _LOOKUPS
        if is_lookup and keywords.get("sparse") and self.parameter.requires_grad and torch.is_grad_enabled():
            raise sparse_refusal(self.info.name, users_line())
        self.is_read_whole |= not is_lookup
        self.is_read_detached |= self.info.trainable and (operation == "detach" or not torch.is_grad_enabled())
        in_place = operation in _MAY_WRITE or (operation.endswith("_") and not operation.endswith("__"))
        if (
            (in_place and is_target)
            or keywords.get("out") is self.parameter
            or (is_lookup and keywords.get("max_norm"))
        ):
            self._announce_change(is_assignment=False)

    def alias(self) -> Tensor:
        """The parameter's `.data`. autograd does not count writes to that as the parameter's, so they are followed."""
        if self.has_values and self._owner() is None:
            return self.values
        with self.owner.providing([self]), torch.inference_mode(False):
            self._announce_change(is_assignment=False)
            self.is_read_detached |= self.info.trainable
            alias = self.values
            counter = alias.detach()
            set_data(counter, _NOTHING)  # it still shares the version counter, but no longer holds the memory
            self._aliases.append((weakref.ref(alias), counter))
        return alias

    def assign(self, values: Tensor) -> None:
        """Carry out the user's `parameter.data = values`."""
        if self.has_values and self._owner() is None:
            set_data(self.parameter, values)
            return
        if values.shape != self.info.shape:
            raise Refusal(
                f"{self.info.name} is given the shape {list(values.shape)} in place of {list(self.info.shape)}, at "
                f"{users_line()}",
                "A parameter cannot change its shape during a run. Make it as large as it will get, and mask the rest.",
            )
        values = values.detach()
        with self.owner.providing([self]), no_torch_function():
            old = self.values
            if values.dtype == old.dtype and values.device == old.device and values.is_set_to(old):
                return  # as `module.to(device)` assigns when there is nothing to move
            self._announce_change(is_assignment=True)
            # Whoever kept the old `.data` expects it to stay as it is, but the engine may write there.
            if kept := [alias for reference, _ in self._aliases if (alias := reference()) is not None]:
                snapshot = old.clone()
                for alias in (alias for alias in kept if alias.is_set_to(old)):
                    set_data(alias, snapshot)
            set_data(self.parameter, values.to(old.device, old.dtype))
            self._is_assigned = True

    def _announce_change(self, is_assignment: bool) -> None:
        if not self.place or (self.is_watched and not self.is_changed):
            self.place = users_line()
        self.owner.before_change(self, is_assignment)


def binding_of(tensor: Any) -> Binding | None:
    """None for anything but a parameter that an engine has taken over."""
    return vars(tensor).get(_KEY) if type(tensor) in _TRACKED_CLASSES else None


def untrack(parameter: Tensor) -> None:
    """Make a parameter that an earlier engine took over an ordinary one again, with values of its own."""
    if binding := binding_of(parameter):
        values = parameter.detach().clone()
        binding.let_go()
        parameter.__class__ = parameter.plain_class  # type: ignore[attr-defined]
        set_data(parameter, values)
        del vars(parameter)[_KEY]


class _Tracked(nn.Parameter):
    plain_class: type[nn.Parameter]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.plain_class(*args, **kwargs)  # for code that makes `type(parameter)(values)`

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        return vars(self)[_KEY].alias()

    @data.setter
    def data(self, values: Tensor) -> None:
        vars(self)[_KEY].assign(values)

    def _plain_copy(self) -> Tensor:
        return vars(self)[_KEY].plain_parameter(self.detach().clone())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), copy.deepcopy(self._plain_copy()))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_copy().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return super().__repr__() if vars(self)[_KEY].has_values else f"Parameter(sharded, size={tuple(self.shape)})"


@cache
def _tracked_classes(plain: type) -> tuple[type, type]:
    """The subclass that leaves operations alone, and the one that intercepts them."""
    bases = (_Tracked,) if plain is nn.Parameter else (_Tracked, plain)
    direct = type(plain.__name__, bases, {"plain_class": plain})
    classes = direct, type(plain.__name__, (direct,), {"__torch_function__": classmethod(_intercept)})
    _TRACKED_CLASSES.update(classes)
    return classes


@torch.compiler.disable
def _intercept(_cls: type, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs, (operation, needs_values) = kwargs or {}, classify(function)
    if not needs_values:
        if operation == "dtype" and not vars(args[0])[_KEY].owner.in_pass:
            return vars(args[0])[_KEY].info.full_dtype
        with no_torch_function():
            return function(*args, **kwargs)
    if function is torch.autograd.grad or function is torch.autograd.backward:
        return _differentiate(function, args, kwargs)
    if operation == "copy_" and len(args) == 2 and args[0] is args[1]:  # a state dict loaded into its own model
        return args[0]
    bindings = list(filter(None, map(binding_of, tree_leaves((args, kwargs)))))
    targets = set(map(binding_of, tree_leaves(args[:1] or kwargs.get("tensor"))))
    with bindings[0].owner.providing(bindings):
        watched = [binding for binding in bindings if binding.is_watched]
        for binding in bindings:
            binding.note_use(operation, kwargs, binding in targets)
        for binding in watched:
            binding.watch(False)
        try:
            return function(*args, **kwargs)
        finally:
            for binding in watched:
                binding.watch(True)


def _differentiate(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """`autograd.grad` or `backward` with respect to parameters, which takes their places in the graph, not values."""
    is_grad = function is torch.autograd.grad
    inputs = args[1] if is_grad else kwargs["inputs"]
    with no_torch_function():
        edges = tuple(torch.autograd.graph.get_gradient_edge(it) if binding_of(it) else it for it in inputs)
    if not is_grad:
        return function(*args, **kwargs | {"inputs": edges})
    gradients = function(args[0], edges, *args[2:], **kwargs | {"materialize_grads": False})
    if not kwargs.get("materialize_grads"):  # which torch cannot do for edges
        return gradients
    return tuple(
        it.new_zeros(it.shape) if found is None else found for it, found in zip(inputs, gradients, strict=True)
    )
