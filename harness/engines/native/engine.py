"""The base class of the engines on the native schedule, where FSDP2 or DDP (the *library*) runs with its own hooks.

A *pass* is one run of the model: the forward and backward of one micro-batch, or one call without gradients. The class
runs each pass, and raises an error if the model does something that the library would miss, such as changing a weight.
"""

import re
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from harness.compat import fsdp2_names
from harness.compat.autograd_names import hook_tables, no_torch_function, repoint, storage_id_of, version_of
from harness.distributed.watchdog.stacks import Frame
from harness.engines.base import Engine
from harness.engines.gradient_hooks import set_harness_hook
from harness.engines.layout import ParamInfo, sparse_refusal, user_attributes
from harness.engines.native import watch
from harness.engines.native.order import OrderGuard
from harness.engines.native.refusals import CURE, definition_of, forward_of, never_swallowed, unsupported
from harness.engines.native.watch import Role
from harness.engines.shards import Shard
from harness.engines.transforms import blocks, quantization

T = TypeVar("T")
_TRACED_PURPOSES = ("train", "validate", "predict")  # passes that must run the same units each time
_FREED_MEMORY = re.compile("storage of size 0|data is not allocated yet|storage was freed")  # in torch's errors


class NativeEngine(Engine):
    """Collective. An engine whose library runs the model with the library's own hooks.

    The arguments are those of `Engine`. `is_static` means that all code that touches the model is known to be safe
    with the library's hooks: it changes no weight, for example. Only the guards that cost almost no time are then on.
    Otherwise every use of a parameter is checked too; see watch.py.

    Raises:
        Refusal: A parameter has a hook.
    """

    schedule = "native"
    parameter_class = watch.WatchedParameter
    watches_collectives = True
    first_step_cure = CURE

    def __post_init__(self) -> None:
        super().__post_init__()
        layout = self.layout
        self._order = OrderGuard(self.world, self.is_static)
        self._trainable: tuple[bool, ...] = ()  # whether each parameter required a gradient when the pass began
        self._in_backward = False
        self._has_samples = True  # false if this rank has no samples, and runs a stand-in batch of weight zero
        self._original_classes: list[Any] = [type(param.tensor) for param in layout.params]
        self._unsharded: dict[int, Tensor] = {}  # by index, the Parameters that the model computes with
        # The version counter and the storage that each of `_unsharded` should have, in the same order.
        self._versions: list[int] = []
        self._storages: list[int] = []
        self._views = layout.views_of_parameters()
        for param in layout.params:
            if hooks := [hook for table in hook_tables(param.tensor) if table for hook in table.values()]:
                what = f"{param.name} has a hook, which would not see the whole gradient"
                raise unsupported(what, definition_of(hooks[0]))
        # As in torchtitan, activation checkpointing and compilation come first, and sharding last.
        blocks.transform(layout, self.config, self._checkpointer, nullcontext, self.compiler, self.parallel)
        self.shards = self._shard()
        layout.record_parameters()
        for index, views in self._views.items():
            for view in views:
                watch.watch(view, layout.params[index], Role.STALE_VIEW, self)

    @abstractmethod
    def _shard(self) -> list[Shard]:
        """Collective. Move the parameters to the device, hand them to the library, and return this rank's shards."""

    @abstractmethod
    def _forward(self, compute: Callable[[], T], trains: bool) -> T:
        """Collective. Call `compute` inside the library's wrapper. `trains` says whether a backward will follow."""

    @abstractmethod
    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """Return the library's context for one micro-batch. `last` says whether the micro-batch ends its step."""

    @abstractmethod
    def _backward(self, loss: Tensor) -> None:
        """Collective. Backpropagate `loss`."""

    @abstractmethod
    def _take_gradients(self) -> list[Tensor | None]:
        """Remove the gradients from the parameters, and return a flat one, or None, for each of `shards`."""

    def run(self, compute: Callable[[nn.Module], T], purpose: str = "run") -> T:
        """Collective. Call `compute(model)` in the job's precision, without gradients."""
        with self._guarded_pass(purpose), torch.no_grad():
            return self._call_model(compute, trains=False)

    @contextmanager
    def accumulating(self, last: bool, counts: bool = True) -> Iterator[None]:
        """Collective. Return the context in which to call `loss` and `backward` for one micro-batch."""
        self._has_samples = counts
        with self._guarded_pass("train"), self._accumulating(last):
            yield

    def loss(self, compute: Callable[[nn.Module], T]) -> T:
        """Collective. Call `compute(model)` in the job's precision."""
        return self._call_model(compute, trains=True)

    def backward(self, loss: Tensor, weigh: Callable[[Tensor], Tensor]) -> None:
        """Collective. Backpropagate `weigh(loss)`."""
        self._in_backward = True
        self._count_load(False)  # Activation checkpointing routes the same tokens again, and they must not count twice.
        try:
            self._backward(weigh(loss))
        finally:
            self._in_backward = False

    def take_gradients(self) -> list[Tensor | None]:
        """Collective. Remove and return the step's gradient for each of `shards`. A frozen parameter has None."""
        self._increment_versions()
        with no_torch_function():
            return self._take_gradients()

    def writeback(self, thoroughly: bool = False) -> list[str]:
        """Raise a Refusal if the user's code has changed a parameter: this schedule cannot write changes back."""
        with no_torch_function():
            versions = list(map(version_of, self._unsharded.values()))
            # Compiled code can assign `.data` without passing through the checks in watch.py. The parameter then has a
            # different storage.
            storages = self._storages if self.is_static else list(map(storage_id_of, self._unsharded.values()))
        if versions != self._versions or storages != self._storages:
            for at, index in enumerate(self._unsharded):
                if versions[at] != self._versions[at] or storages[at] != self._storages[at]:
                    raise unsupported(f"{self.layout.params[index].name} is changed in place", self._place_of(index))
        return []

    def release(self) -> None:
        """Prepare for a change to the shards outside an optimizer's step."""
        self._increment_versions()
        self._wait_for_shards()

    def plain_copy(self, values: list[Tensor], others: T, memo: dict[int, Any]) -> tuple[nn.Module, T]:
        """Copy the tree and `others`, with the classes that the model was built with and none of FSDP2's hooks."""
        copies: list[Tensor] = []
        for param, original_class, tensor in zip(self.layout.params, self._original_classes, values, strict=True):
            copy = nn.Parameter(tensor, param.tensor.requires_grad)
            copy.__class__ = original_class
            vars(copy).update(user_attributes(param.tensor))
            memo.update(dict.fromkeys(map(id, self._tensors_of(param)), copy))
            copies.append(copy)
        memo.update({id(view): view for views in self._views.values() for view in views})
        with fsdp2_names.unwrapped(self.tree.modules()):
            return self._copy_tree(copies, others, memo)

    @property
    def leaves(self) -> list[Tensor]:
        """The tensors that stand for the parameters in autograd's graph."""
        return list(self._unsharded.values())

    def require_in_backward(self, param: ParamInfo, place: Frame | None) -> None:
        """Do nothing, since backward may use a parameter at any time. A subclass that shards must override this."""

    def _materialize(self, param: ParamInfo, dtype: torch.dtype) -> None:
        """Move a parameter to the device, in `dtype`. A parameter on the meta device gets uninitialised memory.

        A parameter that tensor or expert parallelism divides keeps only this rank's slice. A quantised parameter is
        packed into 4 bits.
        """
        parameter, device = param.tensor, self.world.device
        shape = quantization.packed_shape(param.local_shape.numel(), dtype) if param.is_quantized else param.local_shape
        values = torch.empty(shape, dtype=dtype, device=device)
        if not parameter.is_meta:
            local = param.local_region.take(parameter.detach()) if param.cut else parameter.detach()
            values.copy_(quantization.pack(local.to(device), dtype) if param.is_quantized else local.reshape(shape))
        repoint(parameter, values)

    def _shard_of(self, param: ParamInfo, rows: slice, values: Tensor, replica_index: int, replica_count: int) -> Shard:
        """Return the shard of `param` that holds these `rows` of the tensor from `_materialize`, as flat `values`."""
        row = quantization.BLOCK if param.is_quantized else param.local_shape[1:].numel()
        region = param.local_region.narrow(rows.start * row, rows.stop * row)
        kind = quantization.QuantizedShard if param.is_quantized else Shard
        return kind(param, region, values, replica_index, replica_count)

    def _tensors_of(self, param: ParamInfo) -> list[Tensor]:
        """Return the objects by which the user's code may refer to a parameter."""
        return [param.tensor]

    @contextmanager
    def _guarded_pass(self, purpose: str) -> Iterator[None]:
        """Collective. Enclose one pass. Check that it runs the units in the usual order, and changes no parameter."""
        with no_torch_function():
            self._trainable = tuple([parameter.requires_grad for parameter in self.layout.tensors])
        # The order guard compares this pass with the first pass that had the same key. The key includes which
        # parameters are trainable, because unfreezing a parameter changes which units take part in backward.
        key = purpose, self._trainable, self.phase if purpose == "train" else ""
        self._order.begin(key if purpose in _TRACED_PURPOSES else None)
        try:
            with never_swallowed(), self.compiler.running(purpose) if self.compiler else nullcontext():
                yield
        except RuntimeError as error:
            if _FREED_MEMORY.search(str(error)):
                what = "a weight is read after its unit has been resharded"
                raise unsupported(what, forward_of(self.layout.outermost()[0])) from error
            raise
        self._order.end(may_loop=purpose != "train")
        self.writeback()
        if not self.is_static:
            self.layout.require_unchanged(thoroughly=True)

    def _call_model(self, compute: Callable[[nn.Module], T], trains: bool) -> T:
        """Collective. Call `compute(model)` under autocast, and report its collective calls to the order guard."""
        # `CollectiveWatch` is a torch function mode, and cannot be used with the compiler. The compiler would trace the
        # mode into its code, but the mode is no longer active when backward recomputes a block.
        is_watched = self.world.size > 1 and not (self.is_static or self.compiler)

        def watched_compute() -> T:
            with watch.CollectiveWatch(self._order.report) if is_watched else nullcontext():
                return compute(self.model)

        self._count_load(trains and self._has_samples)
        with self.precision.autocast():
            return self._forward(watched_compute, trains)

    def _count_load(self, counts: bool) -> None:
        """Set whether the tokens that are routed from now on count in the statistics of the experts' load."""
        if self.parallel and (experts := self.parallel[0].experts):
            experts.counts_load = counts

    def _guard(self, param: ParamInfo, parameter: Tensor) -> None:
        """Begin to check the unsharded `parameter`, which the model computes with, for changes and other misuse."""
        self._unsharded[param.index] = parameter
        self._versions.append(version_of(parameter))
        self._storages.append(storage_id_of(parameter))
        if self.is_static:
            return
        if not param.never_trains:
            set_harness_hook(parameter, weak_hook(self._on_gradient, param))
        base = self._original_classes[param.index] if type(parameter) is nn.Parameter else type(parameter)
        watch.watch(parameter, param, Role.UNSHARDED, self, base, sees_operations=not self.compiler)

    def _on_gradient(self, param: ParamInfo, parameter: Any) -> None:
        """Check the gradient that autograd has just accumulated into a watched parameter."""
        if not self._in_backward:
            raise unsupported(f"{param.name} gets a gradient from a backward of the model's own")
        with no_torch_function():
            if parameter.grad is not None and parameter.grad.is_sparse:
                raise sparse_refusal(param.name, "")

    def _increment_versions(self) -> None:
        """Increment the parameters' version counters as an optimizer does, since the user's caches may rely on them."""
        if not self.is_static:
            self.writeback()
            with no_torch_function():
                torch.autograd.graph.increment_version(self.leaves)
            self._versions = [version + 1 for version in self._versions]

    def _place_of(self, index: int) -> str:
        """Find the unit that holds the parameter `index`, and return where that unit's `forward` is defined.

        An error message points there when it is unknown which line has misused the parameter.
        """
        modules = (unit.module for unit in self.layout.units for param in unit.params if param.index == index)
        return forward_of(next(modules, self.model))


def weak_hook(method: Callable[..., Any], *leading_args: Any) -> Callable[..., Any]:
    """Return a hook that calls `method` with `leading_args` and then the hook's own arguments.

    The hook refers to the method's object weakly, and does nothing once that object is gone.

    Autograd holds hooks where the garbage collector cannot see them, so a bound method would keep the engine alive.
    """
    reference = weakref.WeakMethod(method)

    @torch.compiler.disable
    def hook(*args: Any) -> Any:
        bound = reference()
        return bound(*leading_args, *args) if bound else None

    return hook
