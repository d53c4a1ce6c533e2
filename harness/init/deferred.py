"""Running any model constructor without allocating its tensors.

`record` runs the constructor under a dispatch mode, which adds each operation to an `InitTrace` and returns a
`DeferredTensor` for each result. If the constructor reads a tensor's values, that one tensor is computed at once.

Deferred tensors report the CPU as their device, because torch's `trunc_normal_` and `orthogonal_`, and much model code,
silently do nothing to a meta tensor.

Meta tensors and FakeTensors cannot replace deferred tensors. They keep no record from which to compute the values, and
they fail where a constructor reads a value. `pretrained.lazy_tensors.LazyTensor` does keep such a record. But a
LazyTensor is immutable, whereas constructors mostly write in place, often through views.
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
from harness.init.init_trace import InitTrace, View
from harness.init.seeded import aten, draw_seed, execute
from harness.liveness import heartbeat

# Any other attribute of a deferred parameter was set by the user's code, and is copied to the parameter's replacement.
_INTERNAL_ATTRIBUTES = ("meta", "recorder", "_is_param")
# The trace keeps a copy of each real tensor that a traced operation reads. If the copies exceed this limit, the
# constructor is taken to be loading weights, and is not deferred.
_MAX_COPIED_BYTES = 2**28


class CannotDefer(BaseException):
    """The constructor cannot be traced. This is not an Exception, so that the constructor cannot swallow it."""


class DeferredTensor(Tensor):
    """A stand-in for a CPU tensor, with no memory.

    Attributes:
        meta: A meta tensor, whose storage, offset and strides say which values of the trace this tensor stands for.
        recorder: The dispatch mode that made this tensor, and holds the trace.
    """

    meta: Tensor
    recorder: "Recorder"
    __torch_function__ = NO_TORCH_FUNCTION

    @staticmethod
    def __new__(cls, meta: Tensor, recorder: "Recorder") -> "DeferredTensor":
        self = make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=torch.device("cpu")
        )
        self.meta, self.recorder = meta, recorder
        recorder.made.append((weakref.ref(self), meta.untyped_storage()))
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # The recorder intercepts every operation of its own thread, so only two kinds of call arrive here. One is the
        # compatibility check that torch makes when `point_at` assigns to `data` with the recorder disabled. The other
        # is an operation from another thread.
        if func is SHALLOW_COPY_CHECK:
            return True
        raise CannotDefer("it uses its tensors from another thread")

    # The rest of this class overrides the tensor methods that bypass the dispatcher, and therefore the recorder.

    @property  # type: ignore[override]
    def data(self) -> Tensor:
        """A detached view of this tensor. An assignment makes this tensor stand for the assigned values."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        if not isinstance(value, DeferredTensor):
            value = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach())
        self.point_at(value.meta)  # type: ignore[attr-defined]

    def point_at(self, meta: Tensor) -> None:
        """Make this tensor stand for the traced values that `meta` refers to, and give it the shape of `meta`."""
        with disable_dispatch_modes():
            self.meta = meta.detach()
            Tensor.data.__set__(self, DeferredTensor(self.meta, self.recorder))  # type: ignore[attr-defined]

    def compute(self) -> Tensor:
        """Return the real values, computed from the operations traced so far."""
        with disable_dispatch_modes():
            return self.recorder.trace.compute(View.of(self.meta))

    def tolist(self) -> Any:
        """Return the real values as nested lists."""
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        """Return the real values as a read-only array. `force` has no effect."""
        with disable_dispatch_modes():
            values = self.compute().numpy()
        # The trace would miss a write to the array. Make such a write fail: the deferred build is then abandoned, and
        # the model is built with real tensors.
        values.flags.writeable = False
        return values

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)})"


class Recorder(TorchDispatchMode):
    """A dispatch mode that traces operations and returns deferred tensors, instead of running the operations.

    Some operations are run at once on real values instead: those whose inputs are all real, those that write to a real
    tensor, those that make a tensor on a device other than the CPU, and those that cannot run on the meta device.

    Attributes:
        trace: The operations so far.
        made: A weak reference to each deferred tensor, with its storage. The trace tells storages apart by their
            addresses. This list keeps every storage alive, so that no later storage can get the same address.
    """

    def __init__(self) -> None:
        super().__init__()
        self.trace = InitTrace()
        self.made: list[tuple[weakref.ref[DeferredTensor], Any]] = []
        self._copied_bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        heartbeat()
        seed = draw_seed(func, kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        deferred = [tensor for tensor in inputs if isinstance(tensor, DeferredTensor)]
        written = _written_by(func, args, kwargs)
        is_off_cpu = torch.device(kwargs.get("device") or "cpu").type != "cpu"
        writes_real = any(not isinstance(tensor, DeferredTensor) for tensor in written)
        if is_off_cpu or writes_real or (inputs and not deferred):
            return _run_now(func, args, kwargs, seed, written)
        if kwargs.get("generator") is not None:
            raise CannotDefer("it draws from a generator of its own")
        if func.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
            raise CannotDefer(f"it calls {func}, which cannot be recorded")
        if torch.Tag.inplace_view in func.tags:  # such as `t_`, which changes no values
            args[0].point_at(_run_on_meta(func, args, kwargs))
            return args[0]

        arguments = tree_map_only(Tensor, self._traceable, (args, kwargs))
        writes = [View.of(tensor.meta) for tensor in written]
        if written and func.overloadpacket.__name__.endswith("_"):  # an in-place operation makes no new tensor
            self.trace.add(func, arguments, seed, [], writes)
            return args[0] if schema_of(func).returns else None
        try:
            result = _run_on_meta(func, args, kwargs)
        except RuntimeError:  # the result's shape or value depends on the inputs' values
            return _run_now(func, args, kwargs, seed, written)
        input_storages = {View.of(tensor.meta).storage for tensor in deferred}
        views = [View.of(leaf) if isinstance(leaf, Tensor) else None for leaf in tree_leaves(result)]
        new = [view if view and view.storage not in input_storages else None for view in views]
        if written or any(new):  # an operation that only takes a view needs no entry
            self.trace.add(func, arguments, seed, new, writes)
        # An operation with an `out=` argument must return that very tensor, and not a new deferred tensor.
        outs = {id(tensor.meta): tensor for tensor in written}
        return tree_map_only(
            Tensor, lambda meta: outs[id(meta)] if id(meta) in outs else DeferredTensor(meta, self), result
        )

    def _traceable(self, tensor: Tensor) -> View | Tensor:
        """Return what the trace keeps of an argument: a deferred tensor's view, or a copy of a real tensor."""
        if isinstance(tensor, DeferredTensor):
            return View.of(tensor.meta)
        self._copied_bytes += tensor.nbytes
        if self._copied_bytes > _MAX_COPIED_BYTES:
            raise CannotDefer("it loads its own weights (init.weights loads them shard by shard)")
        return tensor.detach().clone()


def _written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Return the tensors among an operation's arguments that its schema says it writes to."""
    formal = schema_of(func).arguments
    given = dict(zip((argument.name for argument in formal), args, strict=False)) | kwargs
    written = [given.get(argument.name) for argument in formal if argument.alias_info and argument.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if leaf is not None]


def _run_on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation on the meta device, to learn the shapes and storages of its results."""
    args, kwargs = tree_map_only(
        Tensor, lambda tensor: tensor.meta if isinstance(tensor, DeferredTensor) else tensor.to("meta"), (args, kwargs)
    )
    if any(argument.name == "device" and argument.kwarg_only for argument in schema_of(func).arguments):
        kwargs["device"] = torch.device("meta")
    return func(*args, **kwargs)


def _run_now(func: Any, args: Any, kwargs: dict[str, Any], seed: int | None, written: list[Any]) -> Any:
    """Run an operation on real values, outside the trace. Raise CannotDefer if it would write to a deferred tensor."""
    if any(isinstance(tensor, DeferredTensor) for tensor in written):
        raise CannotDefer(f"it calls {func}, which cannot be recorded")
    args, kwargs = tree_map_only(DeferredTensor, DeferredTensor.compute, (args, kwargs))
    return execute(func, args, kwargs, seed)


def record(factory: Callable[[], nn.Module]) -> tuple[nn.Module, InitTrace, dict[str, View]]:
    """Build a model by calling `factory` under a `Recorder`.

    Returns:
        The model, with real buffers and meta parameters; the trace; and the view of each meta parameter, by name.
        `trace.compute(views[name])` gives a parameter's values.

    Raises:
        CannotDefer: The constructor does something that cannot be traced, or keeps a deferred tensor in a place where
            it cannot be replaced.
    """
    with Recorder() as recorder:
        model = factory()
    views = _replace_deferred_tensors(model)
    if any(reference() is not None for reference, _ in recorder.made):
        gc.collect()  # This is slow, so it runs only if a deferred tensor is left, which may be in a reference cycle.
        if any(reference() is not None for reference, _ in recorder.made):
            raise CannotDefer("it keeps tensors outside its modules' attributes")
    return model, recorder.trace, views


def _replace_deferred_tensors(model: nn.Module) -> dict[str, View]:
    """Replace deferred parameters with meta ones, and other deferred tensors with their values.

    Return the View of each replaced parameter, by name.
    """
    views: dict[str, View] = {}
    # Maps the id of each replaced tensor to the pair (old tensor, new tensor). Holding the old tensor keeps Python from
    # reusing its id.
    replaced: dict[int, tuple[Tensor, Tensor]] = {}
    for param in list_parameters(model):
        if isinstance(old := param.tensor, DeferredTensor):
            views[param.name] = View.of(old.meta)
            param.replace(torch.empty(param.shape, dtype=old.dtype, device="meta"))
            adopt_hooks(param.tensor, hook_tables(old))
            vars(param.tensor).update(
                {key: value for key, value in vars(old).items() if key not in _INTERNAL_ATTRIBUTES}
            )
            replaced[id(old)] = (old, param.tensor)

    def replacement(tensor: DeferredTensor) -> Tensor:
        if id(tensor) not in replaced:
            replaced[id(tensor)] = (tensor, tensor.compute())
        return replaced[id(tensor)][1]

    for module in model.modules():
        for slots in (buffer_slots(module), vars(module)):
            for name, value in slots.items():
                if name != "_buffers" and any(isinstance(leaf, DeferredTensor) for leaf in tree_leaves(value)):
                    slots[name] = tree_map_only(DeferredTensor, replacement, value)
    return views
