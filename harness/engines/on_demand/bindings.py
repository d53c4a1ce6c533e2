"""Pointing the user's own Parameter objects at unsharded values, and intercepting their use while they have none.

A Parameter object is never replaced, so its name, its hooks and all references to it stay valid. Only its `.data`
changes. The parameter is either *bound* to full values, or points at a placeholder of the same shape that takes no
memory. A `ParamBinding` makes those changes for one parameter.

The parameter's class changes too, between two subclasses of its original class. The *direct* subclass tracks only the
use of `.data`. The *intercepting* subclass also has a `__torch_function__`, which asks the engine for the full values
before any operation runs. A parameter has the intercepting class while it is unbound. It also has that class while it
is *watched*, which means that the engine wants to see its operations even though it has values.

A *pass* is one run of the model: the forward and backward of one micro-batch, or one call without gradients.
"""

import copy
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, increment_version

from harness.compat.autograd_names import get_data, no_torch_function, set_data, version_of
from harness.compat.torch_names import tree_leaves
from harness.distributed.watchdog.stacks import users_line
from harness.engines.layout import ParamInfo, sparse_refusal, user_attributes
from harness.engines.operations import classify
from harness.errors import Refusal

_KEY = "_harness_binding"  # the parameter's attribute that holds its ParamBinding
_TRACKED_CLASSES: set[type] = set()
_EMPTY = torch.empty(0)
# The operations that read only some rows of a parameter. With `max_norm`, they also rescale those rows in place.
_LOOKUPS = {"embedding", "embedding_bag"}
# The operations that write to their first argument, or return a view through which it can be written. In-place methods
# such as `add_` are not listed, since `record_use` knows them by their trailing underscore.
_MAY_WRITE = {"detach", "__setitem__", "__getitem__", "view", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


class BindingOwner(Protocol):
    """The part of the engine that a `ParamBinding` calls."""

    @property
    def in_pass(self) -> bool:
        """Whether a pass is running."""

    def unsharded(self, bindings: list["ParamBinding"]) -> AbstractContextManager[Any]:
        """Return a context in which all `bindings` have their full values."""

    def before_change(self, binding: "ParamBinding", is_assignment: bool) -> None:
        """Prepare for a change that the user's code may be about to make to the parameter of `binding`.

        `is_assignment` is True for `parameter.data = values`, and False for a write in place.
        """


class ParamBinding:
    """Controls the values that one parameter of the user's model points at, and tracks what is done to them.

    Args:
        info: The description of the parameter.
        owner: The engine, which is referenced weakly.
        dtype: The dtype in which the model sees the parameter.
        device: The device on which the model sees the parameter.

    Attributes:
        parameter: The user's Parameter object.
        has_values: Whether the parameter is bound to full values, and not to the placeholder.
        is_watched: Whether operations are intercepted even while the parameter has values.
        is_read_whole: Whether this pass has used the parameter in an operation other than an embedding lookup.
        is_read_detached: Whether the user's code has ever been seen to read the parameter through `.detach()`, through
            `.data`, or with gradients disabled. It is set only for a trainable parameter.
        place: The user's line that changed the parameter, or "" if no such line is known.
        views: The views of the parameter that the model's constructor has made and kept.
    """

    def __init__(self, info: ParamInfo, owner: BindingOwner, dtype: torch.dtype, device: torch.device) -> None:
        self.info, self.parameter, self.dtype = info, info.tensor, dtype
        # Autograd's C++ objects hold parameters where the garbage collector cannot see them, so a strong reference
        # would keep the engine alive forever.
        self._owner = weakref.ref(owner)
        self._direct_class, self._intercepting_class = _tracked_classes(type(self.parameter))
        # The placeholder is NaN, so that native code that bypasses the interception gives no plausible result.
        self._placeholder = torch.full((), torch.nan, dtype=dtype, device=device).expand(info.shape)
        self.has_values = self.is_watched = self.is_read_whole = self.is_read_detached = False
        self.place = ""
        self.views: list[Tensor] = []
        # The remaining attributes serve to detect a change since `bind`.
        self._view_versions: list[int] = []
        self._version = 0
        self._is_assigned = False
        # A pair for each tensor that `.data` has returned: a weak reference to that tensor, and an empty tensor that
        # shares its version counter. The counter still shows a write after the returned tensor has been freed.
        self._aliases: list[tuple[weakref.ref[Tensor], Tensor]] = []
        vars(self.parameter)[_KEY] = self

    @property
    def owner(self) -> BindingOwner:
        """The engine that holds the parameter's values. Raises a Refusal if the engine no longer exists."""
        if (owner := self._owner()) is None:
            raise Refusal(f"{self.info.name} was sharded by a Trainer that is gone.", "Keep trainer.state_dict().")
        return owner

    def keep_owner_alive(self) -> None:
        """Keep the engine alive for as long as the parameter lives."""
        self._strong_owner = self.owner

    def give_up_parameter(self) -> None:
        """Leave the user's Parameter object to a later engine, and control a new stand-in Parameter instead."""
        with no_torch_function():
            self.parameter = nn.Parameter(self.values, requires_grad=False)
        vars(self.parameter)[_KEY] = self
        if self.has_values:
            self.bind(self.values)
        else:
            self.unbind()

    @property
    def values(self) -> Tensor:
        """The tensor that the parameter points at now, read without any interception."""
        with no_torch_function():
            return get_data(self.parameter)

    @property
    def is_changed(self) -> bool:
        """Whether the user's code has written to the values since `bind`."""
        return bool(self.changed_among([self]))

    @staticmethod
    def changed_among(bindings: Iterable["ParamBinding"]) -> list["ParamBinding"]:
        """Return those of `bindings` whose values the user's code has written to since `bind`.

        Every pass checks all parameters, so this method is a single loop with as few Python calls as possible.
        """
        with no_torch_function():
            return [
                binding
                for binding in bindings
                if binding.has_values
                and (
                    version_of(binding.parameter) != binding._version
                    or binding._is_assigned
                    or (binding.views and binding._view_versions != list(map(version_of, binding.views)))
                    or (binding._aliases and any(version_of(counter) for _, counter in binding._aliases))
                )
            ]

    @staticmethod
    def increment_versions(bindings: list["ParamBinding"]) -> None:
        """Increment the version counters of the parameters of `bindings`, as a plain optimizer step does.

        The user's code may rely on the counters to notice that a cached result is stale. `is_changed` does not count
        this increment as a change.
        """
        with no_torch_function():
            increment_version([binding.parameter for binding in bindings])
        for binding in bindings:
            binding._version += 1
            if binding.views:
                binding._view_versions = list(map(version_of, binding.views))

    def bind(self, values: Tensor) -> None:
        """Point the parameter at `values`, which count as unchanged from now on."""
        self.parameter.__class__ = self._direct_class
        set_data(self.parameter, values)
        self.has_values = True
        self._is_assigned, self._aliases = False, []
        self._version = version_of(self.parameter)
        if self.views:
            self._view_versions = list(map(version_of, self.views))
        if self.is_watched:
            self.parameter.__class__ = self._intercepting_class

    def unbind(self) -> None:
        """Point the parameter at the placeholder, and intercept its operations."""
        if self.is_watched or not self.has_values:
            self.parameter.__class__ = self._direct_class
        set_data(self.parameter, self._placeholder)
        self.parameter.__class__ = self._intercepting_class
        self.has_values = False

    def watch(self, is_watched: bool) -> None:
        """Set `is_watched`, which makes the parameter intercept operations even while it has values.

        Watching is slow. In return, the engine learns of a change before it is made, and learns which line makes it.
        """
        self.is_watched = is_watched
        self.parameter.__class__ = self._intercepting_class if is_watched or not self.has_values else self._direct_class

    def plain_parameter(self, values: Tensor) -> Tensor:
        """Return a new parameter with these `values`, and with the class and attributes of the user's parameter."""
        parameter = nn.Parameter(values, self.parameter.requires_grad)
        parameter.__class__ = self.parameter.plain_class  # type: ignore[attr-defined]
        vars(parameter).update(user_attributes(self.parameter))
        return parameter

    def record_use(self, operation: str, keywords: dict[str, Any], is_target: bool) -> None:
        """Record an intercepted operation, and tell the engine if the operation may write to the parameter.

        Args:
            operation: The name of the operation.
            keywords: The operation's keyword arguments.
            is_target: Whether the parameter is the operation's first argument, or is contained in that argument.

        Raises:
            Refusal: If the operation is a lookup that would give the parameter a sparse gradient.
        """
        is_lookup = operation in _LOOKUPS
        if is_lookup and keywords.get("sparse") and self.parameter.requires_grad and torch.is_grad_enabled():
            raise sparse_refusal(self.info.name, users_line())
        self.is_read_whole |= not is_lookup
        self.is_read_detached |= self.info.trainable and (operation == "detach" or not torch.is_grad_enabled())
        in_place = operation in _MAY_WRITE or (operation.endswith("_") and not operation.endswith("__"))
        renormalises = is_lookup and keywords.get("max_norm")
        if (in_place and is_target) or keywords.get("out") is self.parameter or renormalises:
            self._announce_change(is_assignment=False)

    def read_data(self) -> Tensor:
        """Return the tensor for the user's `parameter.data`.

        A write to that tensor does not increment the parameter's version counter, so the binding tracks the tensor's
        own counter.
        """
        if self.has_values and self._owner() is None:
            return self.values
        with self.owner.unsharded([self]), torch.inference_mode(False):
            self._announce_change(is_assignment=False)
            self.is_read_detached |= self.info.trainable
            alias = self.values
            counter = alias.detach()
            set_data(counter, _EMPTY)  # `counter` keeps the alias's version counter, but not the alias's memory
            self._aliases.append((weakref.ref(alias), counter))
        return alias

    def assign_data(self, values: Tensor) -> None:
        """Carry out the user's `parameter.data = values`, but refuse `values` of a different shape."""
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
        with self.owner.unsharded([self]), no_torch_function():
            old = self.values
            if values.dtype == old.dtype and values.device == old.device and values.is_set_to(old):
                return  # `module.to(device)` assigns `.data` even when there is nothing to move
            self._announce_change(is_assignment=True)
            # Code that kept the old `.data` expects it to stay unchanged, but the engine may reuse that memory.
            if kept := [alias for reference, _ in self._aliases if (alias := reference()) is not None]:
                snapshot = old.clone()
                for alias in kept:
                    if alias.is_set_to(old):
                        set_data(alias, snapshot)
            set_data(self.parameter, values.to(old.device, old.dtype))
            self._is_assigned = True

    def _announce_change(self, is_assignment: bool) -> None:
        """Record the user's line, and tell the engine that the parameter may be about to change."""
        if not self.place or (self.is_watched and not self.is_changed):
            self.place = users_line()
        self.owner.before_change(self, is_assignment)


def binding_of(tensor: Any) -> ParamBinding | None:
    """Return the binding of `tensor`, or None if it is not a parameter that an on-demand engine has taken over."""
    return vars(tensor).get(_KEY) if type(tensor) in _TRACKED_CLASSES else None


def untrack(parameter: Tensor) -> None:
    """If an earlier engine has taken over `parameter`, turn it back into an ordinary Parameter with full values."""
    if binding := binding_of(parameter):
        values = parameter.detach().clone()
        binding.give_up_parameter()
        parameter.__class__ = parameter.plain_class  # type: ignore[attr-defined]
        set_data(parameter, values)
        del vars(parameter)[_KEY]


class TrackedParameter(nn.Parameter):
    """The base of a parameter's class while it has a binding. Copies of such a parameter have the original class."""

    plain_class: type[nn.Parameter]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.plain_class(*args, **kwargs)  # `type(parameter)(values)` must give an ordinary parameter

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        """The parameter's full values. The binding tracks writes to them."""
        return vars(self)[_KEY].read_data()

    @data.setter
    def data(self, values: Tensor) -> None:
        vars(self)[_KEY].assign_data(values)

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
    """Return the direct and the intercepting subclass of the parameter class `plain`."""
    bases = (TrackedParameter,) if plain is nn.Parameter else (TrackedParameter, plain)
    direct = type(plain.__name__, bases, {"plain_class": plain})
    classes = direct, type(plain.__name__, (direct,), {"__torch_function__": classmethod(_intercept)})
    _TRACKED_CLASSES.update(classes)
    return classes


@torch.compiler.disable
def _intercept(_cls: type, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Run `function` with the full values of all parameters among its arguments. This is `__torch_function__`."""
    kwargs = kwargs or {}
    operation, needs_values = classify(function)
    if not needs_values:
        if operation == "dtype" and not vars(args[0])[_KEY].owner.in_pass:
            return vars(args[0])[_KEY].info.full_dtype
        with no_torch_function():
            return function(*args, **kwargs)
    if function is torch.autograd.grad or function is torch.autograd.backward:
        return _differentiate(function, args, kwargs)
    if operation == "copy_" and len(args) == 2 and args[0] is args[1]:  # a model is loading its own state dict
        return args[0]
    bindings = list(filter(None, map(binding_of, tree_leaves((args, kwargs)))))
    targets = set(map(binding_of, tree_leaves(args[:1] or kwargs.get("tensor"))))
    with bindings[0].owner.unsharded(bindings):
        watched = [binding for binding in bindings if binding.is_watched]
        for binding in bindings:
            binding.record_use(operation, kwargs, binding in targets)
        for binding in watched:
            binding.watch(False)  # or `function` would be intercepted again
        try:
            return function(*args, **kwargs)
        finally:
            for binding in watched:
                binding.watch(True)


def _differentiate(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run `autograd.grad` or `autograd.backward` with parameters among the `inputs`.

    These functions need only the parameters' edges in the graph, so nothing is unsharded.
    """
    is_grad = function is torch.autograd.grad
    inputs = args[1] if is_grad else kwargs["inputs"]
    with no_torch_function():
        edges = tuple(get_gradient_edge(tensor) if binding_of(tensor) else tensor for tensor in inputs)
    if not is_grad:
        return function(*args, **kwargs | {"inputs": edges})
    gradients = function(args[0], edges, *args[2:], **kwargs | {"materialize_grads": False})
    if not kwargs.get("materialize_grads"):
        return gradients
    pairs = zip(inputs, gradients, strict=True)  # torch cannot materialize the gradients of edges
    return tuple(tensor.new_zeros(tensor.shape) if gradient is None else gradient for tensor, gradient in pairs)
