"""torch's `fully_shard` on the model's own blocks, with its own hooks, prefetching and mixed precision.

Each unit is one FSDP parameter group. The root is a wrapper around the task's whole loss, so that the embedding, the
head and the task's own parameters are unsharded for as long as the loss may use them.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from harness.compat.autograd_names import no_torch_function, repoint
from harness.distributed.watchdog import gpu
from harness.distributed.watchdog.stacks import Frame
from harness.engines import collectives
from harness.engines.boxes import Box, Region
from harness.engines.layout import ParamInfo, Unit, users_attributes
from harness.engines.native import watch
from harness.engines.native.engine import NativeEngine, weak_hook
from harness.engines.native.refusals import definition_of, forward_of, unsupported
from harness.engines.native.unit_guard import UnitGuard
from harness.engines.native.watch import Role
from harness.engines.shards import Shard
from harness.engines.tree import outermost_modules
from harness.pulse import heartbeat

T = TypeVar("T")


class _Root(nn.Module):
    """Holds the model and the task's modules, and computes the task's whole loss while `params` are unsharded.

    FSDP2 gathers all of a group's parameters in one type. So there is a root for each type, one inside the other.
    """

    def __init__(self, params: list[ParamInfo], modules: list[nn.Module], inner: "_Root | None") -> None:
        super().__init__()
        # `fully_shard` looks for no parameter inside a unit, but it replaces one that it finds here in all modules.
        self.own = nn.ParameterList([param.tensor for param in params])
        self.held, self.inner = nn.ModuleList(modules), inner

    def forward(self, compute: Callable[[], T]) -> T | BaseException:
        if self.inner is not None:
            return self.inner(compute)
        try:
            return compute()
        except BaseException as error:  # returned, so that FSDP2's hooks still run and leave it ready for another pass
            return error


class NativeFsdp2(NativeEngine):
    """The engine on which standard models run as they do in a script written for FSDP2."""

    root: Any

    def _shard(self) -> list[Shard]:
        params = self.layout.params
        # The unit's own guard stops the run if this comes true.
        warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")
        for param in (it for it in params if any(isinstance(site, torch.jit.ScriptModule) for site, _ in it.sites)):
            what = f"{param.name} belongs to a TorchScript module, which `fully_shard` cannot wrap"
            raise unsupported(what, definition_of(type(self.model).__init__))
        self._originals = [param.tensor for param in params]
        self._shards: dict[int, Shard] = {}
        self._modules: list[Any] = []  # those that `fully_shard` has wrapped
        self._guards: dict[int, UnitGuard] = {}  # by the index of each parameter of a unit
        self._scalars = [param for param in params if not param.shape]
        self._used_before: dict[tuple[bool, ...], set[int]] = {}
        self._anchor: Tensor | None = None
        trainable = [parameter.requires_grad for parameter in self._originals]
        for param in (param for param in params if not param.shape.numel()):  # FSDP2 is spared these
            repoint(param.tensor, torch.empty(param.shape, dtype=self.dtype_of(param), device=self.world.device))
        for unit in self.layout.units:
            self._shard_unit(unit)
        self._shard_rest()
        # FSDP2 fixes the type of each group's gradients at its first forward, from the parameters that require one.
        with torch.no_grad():
            self._forward(lambda: None, trains=False)
        self._wait_for_shards()
        for param, requires_grad in zip(params, trainable, strict=True):
            param.tensor.requires_grad_(requires_grad)
        empty = torch.empty(0, device=next(iter(self._shards.values())).values.device)
        return [self._shards.get(it.index) or Shard(it, Region.whole(it.shape), empty) for it in params]

    def _shard_unit(self, unit: Unit) -> None:
        """The root takes the unit's scalars, and those of its parameters that the model must see in another type."""
        dtype = self.dtype_of(max(unit.params, key=lambda param: param.shape.numel()))
        own = [it for it in unit.params if it.shape and it.shape.numel() and self.dtype_of(it) == dtype]
        if own:
            keeps = self.config.sharding == "grad_op" and not unit.is_teachers
            self._fully_shard(unit.module, own, dtype, reshard_after_forward=not keeps)
            unit.module.__class__ = _under_own_name(type(unit.module).__bases__[1])
            guard = UnitGuard(unit, own, self._order, self._guard_unsharded, self._require_own_backward, self.is_static)
            self._guards |= dict.fromkeys((param.index for param in own), guard)

    def _shard_rest(self) -> None:
        by_dtype = defaultdict(list)
        for param in (it for it in self.layout.params if it.index not in self._shards and it.shape.numel()):
            by_dtype[self.dtype_of(param)].append(param)
        self._root_params = [param for params in by_dtype.values() for param in params]
        root = None
        for dtype, params in (by_dtype or {self.precision.dtype: []}).items():
            root = _Root(params, outermost_modules(self.tree), root)
            self._fully_shard(root, params, dtype, reshard_after_forward=False)
        self.root = root

    def _fully_shard(
        self, module: nn.Module, params: list[ParamInfo], dtype: torch.dtype, reshard_after_forward: bool
    ) -> None:
        boxes = [self._materialize(param) for param in params]
        offloads, on_cuda = self.config.cpu_offload, self.world.device.type == "cuda"
        own = {id(param.tensor) for param in params}
        sharded: Any = fully_shard(
            module,
            mesh=self.mesh.dp_mesh,
            reshard_after_forward=reshard_after_forward,
            mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            offload_policy=CPUOffloadPolicy(pin_memory=on_cuda) if offloads else OffloadPolicy(),
            ignored_params={parameter for parameter in module.parameters() if id(parameter) not in own},
        )
        collectives.configure_fsdp2(sharded, self.world)
        self._modules.append(sharded)
        for param, box in zip(params, boxes, strict=True):
            self._take_over(param, box)
        heartbeat()

    def _materialize(self, param: ParamInfo) -> Box:
        """Give a parameter memory on the device, in the type of its shards. Returns this rank's box under `tp`."""
        parameter, box = param.tensor, Box.whole(param.shape or (1,))  # FSDP2 rejects a scalar
        parameter.requires_grad_(not param.never_trains)
        if isinstance(parameter, DTensor):
            (placement,) = parameter.placements
            cut = self.mesh.dims.tp, self.mesh.coordinate("tp")
            return box.chunk(placement.dim, *cut) if placement.is_shard() else box  # type: ignore[attr-defined]
        values = torch.empty(box.sizes, dtype=self._stored_dtype(param), device=self.world.device)
        repoint(parameter, values if parameter.is_meta else values.copy_(parameter.detach()))
        return box

    def _stored_dtype(self, param: ParamInfo) -> torch.dtype:
        if param.is_base:
            return self.dtype_of(param)
        return (param.teacher.dtype or param.dtype) if param.teacher and not param.follows else torch.float32

    def _take_over(self, param: ParamInfo, box: Box) -> None:
        """Record the shard that FSDP2 has made of a box, and free the parameter that it has replaced."""
        mesh, sharded, original = self.mesh, param.tensor, self._originals[param.index]
        replica_index, replica_count = mesh.coordinate("dp_replicate"), mesh.dims.dp_replicate
        if box.numel == param.shape.numel():  # tensor parallelism has not cut it, so all those ranks have it
            replica_index, replica_count = (
                replica_index * mesh.dims.tp + mesh.coordinate("tp"),
                replica_count * mesh.dims.tp,
            )
        box = box.chunk(0, mesh.dims.dp_shard, mesh.coordinate("dp_shard"))
        region = Region.of_box(param.shape, box) if param.shape else Region.of_range(param.shape, 0, box.numel)
        with torch.no_grad():
            values = sharded.to_local().detach().view(-1)  # type: ignore[attr-defined]
        self._shards[param.index] = Shard(param, region, values, replica_index, replica_count)
        vars(sharded).update(users_attributes(original))
        if not isinstance(original, DTensor):
            repoint(original, original.new_empty(()).expand(param.shape))
        if not self.is_static:
            watch.watch(sharded, param, Role.SHARD, self, sees_operations=True, base=DTensor)
            watch.watch(original, param, Role.REPLACED, self, sees_operations=True, base=type(original))

    def _guard_unsharded(self, params: list[ParamInfo]) -> None:
        """FSDP2 makes a group's unsharded parameters when it first gathers them, and then keeps them."""
        for param in params:
            vars(param.tensor).update(users_attributes(self._originals[param.index]))
            self._guard(param, param.tensor)

    def _tensors_of(self, param: ParamInfo) -> list[Tensor]:
        return [param.tensor, self._originals[param.index], self._whole.get(param.index, param.tensor)]

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        if self.mesh.dims.dp_replicate > 1:
            self.root.set_requires_all_reduce(last)
        return nullcontext()

    def _forward(self, compute: Callable[[], T], trains: bool) -> T:
        def inside_root() -> T:
            if self._root_params and self._root_params[0].index not in self._whole:
                self._guard_unsharded(self._root_params)
            for param in self._scalars:
                self._show_as_scalar(param)
            return compute()

        if trains and not self.is_static:
            # Backward runs the latest operation first, so it comes to this one just before FSDP2's final callback.
            self._anchor = torch.zeros((), device=self.world.device, requires_grad=True).clone()
            self._anchor.register_hook(weak_hook(self._finish_backward))
        result = self.root(inside_root)
        if not trains or isinstance(result, BaseException):
            self._reshard()
        if isinstance(result, BaseException):
            getattr(self.root, "reset_iter_state", lambda: None)()  # torch 2.11 lacks it, and keeps no such state
            raise result
        return result

    def _show_as_scalar(self, param: ParamInfo) -> None:
        """Until the root is resharded, the model has a view of the one element that FSDP2 has gathered."""
        with no_torch_function():
            view = param.tensor.view(())
        vars(view).update(users_attributes(param.tensor))
        if not self.is_static:
            watch.watch(view, param, Role.WHOLE, self, not self.compiler, base=self._classes[param.index])
        param.put(view)

    def _backward(self, loss: Tensor) -> None:
        anchor, self._anchor = self._anchor, None
        gpu.mark()
        try:
            if anchor is not None:
                has = "has a" if loss.requires_grad else "has no"
                self._order.report(f"{has} gradient for its loss", forward_of(self.model))
            if loss.requires_grad:
                torch.autograd.backward([loss] if anchor is None else [loss, anchor])
        finally:
            self._reshard()

    def _reshard(self) -> None:
        """Without a backward, FSDP2 leaves the groups unsharded that it has kept for one."""
        for module in self._modules:
            module.reshard()

    def _finish_backward(self, _gradient: Tensor) -> None:
        self._order.report("ends its backward", forward_of(self.model))
        for guard in dict.fromkeys(self._guards.values()):
            guard.close()
        UnitGuard.fill_missing_gradients([self._whole[param.index] for param in self._root_params])

    def _require_own_backward(self, what: str) -> None:
        if not self._in_backward:
            raise unsupported(f"the loss makes a backward of its own through {what}")

    def require_values(self, param: ParamInfo) -> None:
        """Raise unless the parameter is unsharded. FSDP2 frees the memory of the whole values, and of their views."""
        super().require_values(param)
        if param.tensor is self.layout.tensors[param.index] and param.shape.numel():
            raise unsupported(f"{param.name}, or a view of it, is used after its unit has been resharded")

    def require_in_backward(self, param: ParamInfo, place: Frame | None) -> None:
        """Raise unless backward has come to the parameter's unit by way of its outputs, which unshards it."""
        if (guard := self._guards.get(param.index)) and not guard.is_in_backward:
            self._require_own_backward(guard.name)
            what = f"a result of {param.name} leaves {guard.name} otherwise than as a tensor that it returns"
            raise unsupported(what, str(place or self._place_of(param.index)))

    def _receive(self, param: ParamInfo, parameter: Any) -> None:
        super()._receive(param, parameter)
        self.require_in_backward(param, None)
        if self._counts:
            self.used.add(param.index)

    def _take_gradients(self) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None] * len(self.shards)
        with torch.no_grad():
            for index, parameter in enumerate(self.layout.tensors):
                if (gradient := parameter.grad) is not None:
                    local = gradient.to_local() if isinstance(gradient, DTensor) else gradient
                    gradients[index], parameter.grad = local.view(-1), None
        if self.is_static and (used := {index for index, it in enumerate(gradients) if it is not None}):
            # FSDP2 reduces only the gradients that there are, so a change here may differ from the other ranks'.
            if changed := used ^ self._used_before.setdefault(self._trainable, used):
                what = f"{self.layout.params[min(changed)].name} gets a gradient in some steps only"
                raise unsupported(what, self._place_of(min(changed)))
            self.used |= used
        return gradients


@cache
def _under_own_name(original: Any) -> type:
    """FSDP2 gives a `Block` the class `FSDPBlock`. Models go by their blocks' class names, so this one is `Block`."""
    return type(original.__name__, (FSDPModule, original), {"__module__": original.__module__})
