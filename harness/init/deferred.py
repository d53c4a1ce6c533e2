"""Running any constructor without allocating its tensors.

The stand-ins claim to be CPU tensors: on the meta device, torch's `trunc_normal_` and `orthogonal_` and much model
code silently do nothing. Where the constructor reads a value, that one tensor is computed on the spot.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat.autograd_names import adopt_hooks, hook_tables
from harness.compat.torch_names import (
    NO_TORCH_FUNCTION,
    SHALLOW_COPY_CHECK,
    TorchDispatchMode,
    buffer_slots,
    disable_dispatch_modes,
    make_wrapper_subclass,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from harness.engines.layout import list_parameters
from harness.init.seeded import aten, draw_seed, execute
from harness.init.tape import Tape, View
from harness.pulse import heartbeat

_STAND_INS_OWN = ("meta", "recorder", "_is_param")  # the attributes that the user did not put there
_MOST_COPIED = 2**28  # bytes of real tensors; more means that the constructor loads its own weights


class CannotDefer(BaseException):
    """Not an Exception, so that a constructor's own `except` does not swallow it."""


class Deferred(Tensor):
    """A stand-in for a CPU tensor, with no memory. `meta` says which part of which storage it is."""

    meta: Tensor
    recorder: "Recorder"
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, meta: Tensor, recorder: "Recorder") -> "Deferred":
        self = make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        self.meta, self.recorder = meta, recorder
        recorder.made.append((weakref.ref(self), meta.untyped_storage()))  # held, so that no other takes its id
        return self

    def __init__(self, meta: Tensor, recorder: "Recorder") -> None:
        """Everything is set in __new__."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is SHALLOW_COPY_CHECK:  # asked by point_at
            return True
        raise CannotDefer("it uses its tensors from another thread")

    # The rest of this class is what tensors do without going through the dispatcher.

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        """The same values, detached. Assigning to it makes this tensor a view of others."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, Deferred):
            value = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
        self.point_at(value.meta)  # type: ignore[attr-defined]

    def point_at(self, meta: Tensor) -> None:
        """Make this tensor stand for another part of the recording."""
        with disable_dispatch_modes():
            self.meta = meta.detach()
            Tensor.data.__set__(self, Deferred(self.meta, self.recorder))  # type: ignore[attr-defined]

    def compute(self) -> Tensor:
        """Its real values, from the operations recorded so far."""
        with disable_dispatch_modes():
            return self.recorder.tape.compute(View.of(self.meta))

    def tolist(self) -> Any:
        """Its real values, as lists."""
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Its real values, as a read-only array."""
        with disable_dispatch_modes():
            values = self.compute().numpy()
        values.flags.writeable = False  # a write would be lost; an error makes rank 0 build instead
        return values

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)})"


class Recorder(TorchDispatchMode):
    """While active, records operations on the tape and returns stand-ins, in place of running them."""

    def __init__(self) -> None:
        super().__init__()
        self.tape = Tape()
        self.made: list[tuple[weakref.ref[Deferred], Any]] = []
        self._copied = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        heartbeat()
        seed = draw_seed(func, kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        given = dict(zip((argument.name for argument in schema_of(func).arguments), args, strict=False)) | kwargs
        changed = [it.name for it in schema_of(func).arguments if it.alias_info and it.alias_info.is_write]
        written = [leaf for name in changed for leaf in tree_leaves(given.get(name)) if leaf is not None]
        elsewhere = torch.device(kwargs.get("device") or "cpu").type != "cpu"
        real_target = any(not isinstance(tensor, Deferred) for tensor in written)
        if elsewhere or real_target or (tensors and not any(isinstance(tensor, Deferred) for tensor in tensors)):
            return self._for_real(func, args, kwargs, seed, written)
        if kwargs.get("generator") is not None:
            raise CannotDefer("it draws from a generator of its own")
        if torch.Tag.inplace_view in func.tags:
            return self._reshape_in_place(func, args, kwargs)
        arguments = tree_map_only(Tensor, self._recordable, (args, kwargs))
        if written and func.overloadpacket.__name__.endswith("_"):
            self.tape.add(func, arguments, seed, [], [View.of(tensor.meta) for tensor in written])
            return args[0] if schema_of(func).returns else None
        try:
            result = self._on_meta(func, args, kwargs)
        except (RuntimeError, NotImplementedError):  # the result's shape or value depends on the values
            return self._for_real(func, args, kwargs, seed, written)
        known = {View.of(tensor.meta).storage for tensor in tensors if isinstance(tensor, Deferred)}
        views = [View.of(leaf) if isinstance(leaf, Tensor) else None for leaf in tree_leaves(result)]
        new = [view if view and view.storage not in known else None for view in views]
        if written or any(new):
            self.tape.add(func, arguments, seed, new, [View.of(tensor.meta) for tensor in written])
        same = {id(tensor.meta): tensor for tensor in written}
        return tree_map_only(Tensor, lambda it: same[id(it)] if id(it) in same else Deferred(it, self), result)

    def _on_meta(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def shadow(tensor: Tensor) -> Tensor:
            return tensor.meta if isinstance(tensor, Deferred) else tensor.to("meta")

        args, kwargs = tree_map_only(Tensor, shadow, (args, kwargs))
        if any(argument.name == "device" and argument.kwarg_only for argument in schema_of(func).arguments):
            kwargs["device"] = torch.device("meta")
        return func(*args, **kwargs)

    def _for_real(self, func: Any, args: Any, kwargs: dict[str, Any], seed: int | None, written: list[Any]) -> Any:
        if any(isinstance(tensor, Deferred) for tensor in written):
            raise CannotDefer(f"it calls {func}, which cannot be recorded")
        args, kwargs = tree_map_only(Deferred, Deferred.compute, (args, kwargs))
        return execute(func, args, kwargs, seed)

    def _reshape_in_place(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if func.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
            raise CannotDefer(f"it calls {func}, which cannot be recorded")
        args[0].point_at(self._on_meta(func, args, kwargs))
        return args[0]

    def _recordable(self, tensor: Tensor) -> View | Tensor:
        if isinstance(tensor, Deferred):
            return View.of(tensor.meta)
        self._copied += tensor.nbytes
        if self._copied > _MOST_COPIED:
            raise CannotDefer("it loads its own weights (init.weights loads them shard by shard)")
        return tensor.detach().clone()


def record(factory: Callable[[], nn.Module]) -> tuple[nn.Module, Tape, dict[str, View]]:
    """The model, with real buffers and with meta parameters whose values `tape.compute(views[name])` gives."""
    recorder = Recorder()
    with recorder:
        model = factory()
    views = _replace_stand_ins(model)
    if any(reference() is not None for reference, _ in recorder.made):
        gc.collect()
        if any(reference() is not None for reference, _ in recorder.made):
            raise CannotDefer("it keeps tensors outside its modules' attributes")
    return model, recorder.tape, views


def _replace_stand_ins(model: nn.Module) -> dict[str, View]:
    """Replace every stand-in that the modules hold."""
    views: dict[str, View] = {}
    replaced: dict[int, tuple[Tensor, Tensor]] = {}  # each stand-in is held too, so that its id stays its own
    for param in list_parameters(model):
        if isinstance(old := param.tensor, Deferred):
            views[param.name] = View.of(old.meta)
            param.replace(torch.empty(param.shape, dtype=old.dtype, device="meta"))
            adopt_hooks(param.tensor, hook_tables(old))
            vars(param.tensor).update({name: it for name, it in vars(old).items() if name not in _STAND_INS_OWN})
            replaced[id(old)] = (old, param.tensor)

    def real(tensor: Deferred) -> Tensor:
        if id(tensor) not in replaced:
            replaced[id(tensor)] = (tensor, tensor.compute())
        return replaced[id(tensor)][1]

    for module in model.modules():
        for holder in (buffer_slots(module), module.__dict__):
            for name, value in holder.items():
                if name != "_buffers" and any(isinstance(leaf, Deferred) for leaf in tree_leaves(value)):
                    holder[name] = tree_map_only(Deferred, real, value)
    return views
