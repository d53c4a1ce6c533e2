"""What FSDP2 and DDP have in common on the native schedule: passes, and the guards on the parameters."""

import re
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from harness.compat import fsdp2_names
from harness.compat.autograd_names import hook_tables, no_torch_function, storage_id_of, version_of
from harness.config.schema import EngineConfig
from harness.distributed.mesh import Mesh
from harness.distributed.watchdog.stacks import Frame
from harness.distributed.world import World
from harness.engines import blocks
from harness.engines.base import Engine
from harness.engines.layout import Layout, ParamInfo, sparse_refusal, users_attributes
from harness.engines.native import watch
from harness.engines.native.order import OrderGuard
from harness.engines.native.refusals import CURE, definition_of, forward_of, never_swallowed, unsupported
from harness.engines.native.watch import Role
from harness.engines.precision import Precision
from harness.engines.shards import Shard
from harness.errors import HarnessError

T = TypeVar("T")
_REPEATED_PURPOSES = ("train", "validate", "predict")
_FREED_MEMORY = re.compile("storage of size 0|data is not allocated yet|storage was freed")


class NativeEngine(Engine):
    """An engine whose library runs the model with its own hooks.

    With `is_static`, all code that touches the model is known to do nothing that the library would miss, and only the
    guards that cost next to nothing are on. Otherwise the parameters are watched too; see watch.py.
    """

    schedule = "native"

    def __init__(
        self, layout: Layout, config: EngineConfig, precision: Precision, world: World, mesh: Mesh, is_static: bool
    ) -> None:
        super().__init__(layout, config, precision, world, mesh)
        self.is_static, self.watches_collectives, self.cure_for_difference = is_static, True, CURE
        self._order = OrderGuard(world, is_static)
        self._trainable: tuple[bool, ...] = ()  # whether each parameter required a gradient when the pass began
        self._in_backward = self._is_off_limits = False
        self._counts = True  # false in a pass over padding
        self._classes: list[Any] = [type(param.tensor) for param in layout.params]  # as the model was built
        self._holders = {param.index: unit.module for unit in layout.units for param in unit.params}
        self._whole: dict[int, Tensor] = {}  # by index, the parameters with whole values that the model computes with
        self._versions: list[int] = []  # of those parameters
        self._storages: list[int] = []
        self._views = layout.views_of_parameters()
        self._refuse_hooks()
        # In torchtitan's order: activation checkpointing and compilation first, and sharding last.
        blocks.transform(layout, config, self._recomputation, lambda _: nullcontext(), self.compiler)
        self.shards = self._shard()
        layout.follow_replacements()
        for index, views in self._views.items():
            for view in views:
                watch.watch_view(view, layout.params[index], Role.STALE_VIEW, self)

    @abstractmethod
    def _shard(self) -> list[Shard]:
        """Collective. Move the parameters to the device, and hand them to the library."""

    @abstractmethod
    def _forward(self, compute: Callable[[], T], trains: bool) -> T:
        """Collective. Call `compute` from inside the library's wrapper."""

    @abstractmethod
    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        """The context in which the library takes one micro-batch."""

    @abstractmethod
    def _backward(self, loss: Tensor) -> None:
        """Collective. Backpropagate."""

    @abstractmethod
    def _take_gradients(self) -> list[Tensor | None]:
        """The work of `take_gradients`."""

    def run(self, compute: Callable[[nn.Module], T], purpose: str = "run") -> T:
        """Collective. Call `compute(model)` in the job's precision, without gradients."""
        with self._passing(purpose), torch.no_grad(), self.precision.autocast():
            return self._forward(partial(self._watching_collectives, compute), trains=False)

    @contextmanager
    def accumulating(self, last: bool, counts: bool = True) -> Iterator[None]:
        """Collective. Around `loss` and `backward` for one micro-batch, which `counts` unless it is padding."""
        self._counts = counts
        with self._passing("train"), self._accumulating(last):
            yield

    def loss(self, compute: Callable[[nn.Module], T]) -> T:
        """Collective. Call `compute(model)` in the job's precision."""
        with self.precision.autocast():
            return self._forward(partial(self._watching_collectives, compute), trains=True)

    def backward(self, loss: Tensor, weigh: Callable[[Tensor], Tensor]) -> None:
        """Collective. Backpropagate `weigh(loss)`."""
        self._in_backward = True
        try:
            self._backward(weigh(loss))
        finally:
            self._in_backward = False

    def take_gradients(self) -> list[Tensor | None]:
        """The step's gradient for each of `shards`; None if the parameter is frozen."""
        self._count_update()
        with no_torch_function():
            return self._take_gradients()

    def settle(self, thoroughly: bool = False) -> list[str]:
        """Refuse to go on if a parameter has been changed, since the shards would never get that change."""
        with no_torch_function():
            versions = list(map(version_of, self._whole.values()))
            storages = self._storages if self.is_static else list(map(storage_id_of, self._whole.values()))
        if versions != self._versions or storages != self._storages:  # compiled code assigns `.data` unseen
            pairs = zip(self._whole, versions, self._versions, storages, self._storages, strict=True)
            index = next(index for index, *states in pairs if states[::2] != states[1::2])
            raise unsupported(f"{self.layout.params[index].name} is changed in place", self._place_of(index))
        return []

    def release(self) -> None:
        """Call before changing the shards outside an optimizer's step."""
        self._count_update()
        self._wait_for_shards()

    @contextmanager
    def off_limits(self) -> Iterator[None]:
        """Inside the block, any use of a watched parameter's values raises an error."""
        self._is_off_limits = True
        try:
            yield
        finally:
            self._is_off_limits = False

    def plain_copy(self, values: list[Tensor], others: T, memo: dict[int, Any]) -> tuple[nn.Module, T]:
        """The copy has the classes that the model was built with, and none of FSDP2's hooks."""
        twins: list[Tensor] = []
        for param, kind, tensor in zip(self.layout.params, self._classes, values, strict=True):
            twins.append(twin := nn.Parameter(tensor, param.tensor.requires_grad))
            twin.__class__ = kind
            vars(twin).update(users_attributes(param.tensor))
            memo.update(dict.fromkeys(map(id, self._tensors_of(param)), twin))
        memo.update({id(view): view for views in self._views.values() for view in views})
        with fsdp2_names.unwrapped(self.tree.modules(), "harness.engines.native."):
            return self._copy_around(twins, others, memo)

    @property
    def leaves(self) -> list[Tensor]:
        """The tensors that stand for the parameters in autograd's graph."""
        return list(self._whole.values())

    def require_values(self, param: ParamInfo) -> None:
        """Raise unless the parameter's whole values may be used now."""
        if self._is_off_limits:
            raise HarnessError(f"the code reaches the model's own {param.name} in some other way")

    def require_in_backward(self, param: ParamInfo, place: Frame | None) -> None:
        """Raise unless backward may use the parameter's whole values now, for the operation at `place`."""

    def _tensors_of(self, param: ParamInfo) -> list[Tensor]:
        """The objects by which the user's code may refer to a parameter."""
        return [param.tensor]

    @contextmanager
    def _passing(self, purpose: str) -> Iterator[None]:
        with no_torch_function():
            self._trainable = tuple([parameter.requires_grad for parameter in self.layout.tensors])
        # The harness may have unfrozen parameters since the last pass, which changes the backward.
        self._order.begin((purpose, self._trainable) if purpose in _REPEATED_PURPOSES else None)
        try:
            with never_swallowed(), self.compiler.running(purpose) if self.compiler else nullcontext():
                yield
        except RuntimeError as error:
            if _FREED_MEMORY.search(str(error)):
                what = "a weight is read after its unit has been resharded"
                raise unsupported(what, forward_of(self.layout.outermost()[0])) from error
            raise
        self._order.end(may_loop=purpose != "train")
        self.settle()
        if not self.is_static:
            self.layout.require_unchanged(thoroughly=True)

    def _watching_collectives(self, compute: Callable[[nn.Module], T]) -> T:
        """A function mode would be traced into compiled code, and is then missing when backward recomputes that."""
        is_watched = self.world.size > 1 and not (self.is_static or self.compiler)
        with watch.CollectiveWatch(self._order.report) if is_watched else nullcontext():
            return compute(self.model)

    def _guard(self, param: ParamInfo, parameter: Tensor) -> None:
        """Begin to guard the Parameter with whole values that the model computes with."""
        self._whole[param.index] = parameter
        self._versions.append(version_of(parameter))
        self._storages.append(storage_id_of(parameter))
        if self.is_static:
            return
        if not param.never_trains:
            requires_grad, hook = parameter.requires_grad, weak_hook(self._receive, param)
            parameter.requires_grad_(True).register_post_accumulate_grad_hook(hook)
            parameter.requires_grad_(requires_grad)
        kind = self._classes[param.index] if type(parameter) is nn.Parameter else type(parameter)
        watch.watch(parameter, param, Role.WHOLE, self, sees_operations=not self.compiler, base=kind)

    def _receive(self, param: ParamInfo, parameter: Any) -> None:
        """Hear that backward has given a watched parameter a gradient."""
        if not self._in_backward:
            raise unsupported(f"{param.name} gets a gradient from a backward of the model's own")
        with no_torch_function():
            if parameter.grad is not None and parameter.grad.is_sparse:
                raise sparse_refusal(param.name, "")

    def _count_update(self) -> None:
        """Raise the version counters, as an optimizer's step does, since the user's caches may go by them."""
        if not self.is_static:
            self.settle()
            with no_torch_function():
                torch.autograd.graph.increment_version(list(self._whole.values()))
            self._versions = [version + 1 for version in self._versions]

    def _refuse_hooks(self) -> None:
        for param in self.layout.params:
            for hook in (hook for table in hook_tables(param.tensor) for hook in (table or {}).values()):
                what = f"{param.name} has a hook, which would not see the whole gradient"
                raise unsupported(what, definition_of(hook))

    def _place_of(self, index: int) -> str:
        """Where to look for what was done to a parameter, if the line itself was not seen."""
        return forward_of(self._holders.get(index, self.model))


def weak_hook(method: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """A hook that does not keep the engine alive. Autograd holds hooks where the garbage collector cannot see them."""
    reference = weakref.WeakMethod(method)

    @torch.compiler.disable
    def hook(*arguments: Any) -> Any:
        return (alive := reference()) and alive(*first, *arguments)

    return hook
