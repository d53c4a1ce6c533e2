"""torch's `fully_shard` on the model's own blocks, with FSDP2's own hooks, prefetching and mixed precision.

A *unit* is a module that `fully_shard` wraps, usually one block, and is one FSDP parameter group. The *root* holds all
other parameters, such as those of the embedding and the head. Its forward computes the task's whole loss, so those
parameters stay unsharded for as long as the loss may use them.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from harness.compat.autograd_names import no_torch_function, repoint
from harness.compat.torch_names import foreach_copy_
from harness.distributed.watchdog import gpu
from harness.distributed.watchdog.stacks import Frame
from harness.engines import collectives
from harness.engines.boxes import Box, Region
from harness.engines.layout import ParamInfo, Unit, user_attributes
from harness.engines.native import watch
from harness.engines.native.engine import NativeEngine, weak_hook
from harness.engines.native.refusals import definition_of, forward_of, unsupported
from harness.engines.native.unit_guard import UnitGuard, fill_missing_gradients
from harness.engines.native.watch import Role
from harness.engines.shards import Shard
from harness.engines.tree import outermost_modules
from harness.liveness import heartbeat

T = TypeVar("T")
_LARGE = 2**20  # in elements; a gradient of this size gets an all-reduce of its own


class _Fsdp2Root(nn.Module):
    """Holds the model and the task's modules, and computes the task's whole loss while `params` are unsharded.

    FSDP2 unshards all parameters of a group in one dtype. So there is one root for each dtype. The roots are
    nested: each calls its `inner` root, and the innermost one computes the loss.
    """

    def __init__(self, params: list[ParamInfo], modules: list[nn.Module], inner: "_Fsdp2Root | None") -> None:
        super().__init__()
        # `fully_shard` does not look inside a unit that is wrapped already, so the root lists its parameters itself.
        # FSDP2 then replaces each of them in all the modules that hold it.
        self.params = nn.ParameterList([param.tensor for param in params])
        self.held = nn.ModuleList(modules)
        self.inner = inner

    def forward(self, compute: Callable[[], T]) -> T | BaseException:
        """Return the result of `compute`, or the error that it raises.

        An error is returned and not raised, so that FSDP2's post-forward hooks still run and the model can run again.
        """
        if self.inner is not None:
            return self.inner(compute)
        try:
            return compute()
        except BaseException as error:
            return error


class NativeFsdp2(NativeEngine):
    """The engine that runs a model as a training script written for FSDP2 would."""

    root: Any

    def _shard(self) -> list[Shard]:
        params = self.layout.params
        # FSDP2 warns of any view that a unit returns, since an in-place operation on the view would drop the unit's
        # pre-backward hook. The warning is not needed. The models that `static.py` lists make no such operation, and if
        # another model makes one, `require_in_backward` stops it.
        warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")
        self._originals = [param.tensor for param in params]  # the Parameters that FSDP2 is about to replace
        self._shards: dict[int, Shard] = {}  # by the parameter's index
        self._fsdp_modules: list[Any] = []
        self._guards: dict[int, UnitGuard] = {}  # maps a parameter's index to the guard of its unit
        self._scalars = [param for param in params if not param.shape]
        # The indices of the parameters that got a gradient in the first step. The key is `(phase, _trainable)`, since
        # another phase, or freezing a parameter, rightly changes which parameters get one.
        self._first_used: dict[Any, set[int]] = {}
        self._backward_end: Tensor | None = None  # see `_forward`
        trainable = [parameter.requires_grad for parameter in self._originals]
        for param in params:
            if any(isinstance(module, torch.jit.ScriptModule) for module, _ in param.sites):
                what = f"{param.name} belongs to a TorchScript module, which `fully_shard` cannot wrap"
                raise unsupported(what, definition_of(type(self.model).__init__))
            if not param.shape.numel():  # an empty parameter stays outside FSDP2
                repoint(param.tensor, torch.empty(param.shape, dtype=self.dtype_of(param), device=self.world.device))
        self._tp_replicas: list[int] = []  # the indices of the parameters that tensor parallelism does not divide
        for unit in [*self._units_of_experts(), *self.layout.units]:
            self._shard_unit(unit)
        self._shard_root()
        # FSDP2 fixes the dtype of a group's gradients at its first forward, and looks only at the parameters that
        # require a gradient then. So run that forward now, while every parameter that may ever train requires one.
        with torch.no_grad():
            self._forward(lambda: None, trains=False)
        self._wait_for_shards()
        for param, requires_grad in zip(params, trainable, strict=True):
            param.tensor.requires_grad_(requires_grad)
        empty = torch.empty(0, device=next(iter(self._shards.values())).values.device)
        return [self._shards.get(param.index) or Shard(param, Region.whole(param.shape), empty) for param in params]

    def _shard_unit(self, unit: Unit) -> None:
        """Wrap a unit with `fully_shard`.

        The unit unshards in the dtype of its largest parameter. Its parameters that the model must see in another
        dtype are left to the root, and so are its scalars.
        """
        if not (params := [param for param in unit.params if param.index not in self._shards]):
            return
        dtype = self.dtype_of(max(params, key=lambda param: param.shape.numel()))
        group = [param for param in params if param.shape and param.shape.numel() and self.dtype_of(param) == dtype]
        if not group:
            return
        reshards = self.config.sharding != "grad_op" or unit.belongs_to_teacher
        self._fully_shard(unit.module, group, dtype, reshard_after_forward=reshards)
        unit.module.__class__ = _fsdp_class_of(type(unit.module).__bases__[1])
        guard = UnitGuard(unit, group, self._order, self._guard_group, self._require_engines_backward, self.is_static)
        self._guards |= {param.index: guard for param in group}

    def _units_of_experts(self) -> list[Unit]:
        """Return a unit for each module whose experts are divided by expert parallelism.

        Such a module needs a unit of its own, since it is sharded over fewer ranks than the rest of its block.
        """
        units: dict[nn.Module, Unit] = {}
        for param in filter(self._is_expert, self.layout.params):
            module = param.sites[0][0]
            units.setdefault(module, Unit(param.name.rpartition(".")[0], module)).params.append(param)
        return list(units.values())

    def _is_expert(self, param: ParamInfo) -> bool:
        return param.cut is not None and param.cut.group is self.parallel[0].groups.ep

    def _shard_root(self) -> None:
        """Wrap all parameters that no unit has taken, in one nested root for each dtype."""
        by_dtype = defaultdict(list)
        for param in self.layout.params:
            if param.index not in self._shards and param.shape.numel():
                by_dtype[self.dtype_of(param)].append(param)
        self._root_params = [param for params in by_dtype.values() for param in params]
        self.root = None
        for dtype, params in (by_dtype or {self.precision.dtype: []}).items():
            self.root = _Fsdp2Root(params, outermost_modules(self.tree), inner=self.root)
            self._fully_shard(self.root, params, dtype, reshard_after_forward=False)

    def _fully_shard(
        self, module: nn.Module, params: list[ParamInfo], dtype: torch.dtype, reshard_after_forward: bool
    ) -> None:
        """Make `params`, and no other parameters of `module`, one FSDP parameter group that unshards in `dtype`."""
        for param in params:
            self._materialize(param, self._stored_dtype(param))
            parameter = param.tensor.requires_grad_(not param.never_trains)
            if not param.shape:  # FSDP2 rejects a scalar
                repoint(parameter, parameter.detach().view(1))
        axis = "expert_shard" if params and self._is_expert(params[0]) else "dp_shard"
        sharded = collectives.summing_fsdp2(
            module,
            self.world,
            self.config.cpu_offload,
            mesh=self.mesh.submesh("dp_replicate", axis),
            reshard_after_forward=reshard_after_forward,
            mp_policy=MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
            ignored_params=set(module.parameters()).difference(param.tensor for param in params),
        )
        self._fsdp_modules.append(sharded)
        for param in params:
            self._record_shard(param, axis)
        heartbeat()

    def _stored_dtype(self, param: ParamInfo) -> torch.dtype:
        """Return the dtype of a parameter's shards, which is fp32 unless the parameter never trains."""
        if param.is_base:
            return self.dtype_of(param)
        return (param.teacher.dtype or param.dtype) if param.teacher and not param.follows else torch.float32

    def _record_shard(self, param: ParamInfo, axis: str) -> None:
        """Record the shard that FSDP2 has cut along the mesh's `axis`, and free the original Parameter's values."""
        mesh, sharded, original = self.mesh, param.tensor, self._originals[param.index]
        replica_index, replica_count = mesh.coordinate("dp_replicate"), mesh.dims.dp_replicate
        if param.cut is None and mesh.dims.tp > 1:
            replica_index = replica_index * mesh.dims.tp + mesh.coordinate("tp")
            replica_count *= mesh.dims.tp
            self._tp_replicas.append(param.index)
        (start,), (length,) = Box.whole(sharded.shape[:1]).chunk(0, getattr(mesh.dims, axis), mesh.coordinate(axis))
        with torch.no_grad():
            values = sharded.to_local().detach().view(-1)  # type: ignore[attr-defined]
        rows = slice(start, start + length)
        self._shards[param.index] = self._shard_of(param, rows, values, replica_index, replica_count)
        vars(sharded).update(user_attributes(original))
        repoint(original, original.new_empty(()).expand(param.shape))
        if not self.is_static:
            watch.watch(sharded, param, Role.SHARD, self, DTensor)
            watch.watch(original, param, Role.REPLACED, self, type(original))

    def _guard_group(self, params: list[ParamInfo]) -> None:
        """Begin to guard a group's unsharded Parameters, which FSDP2 creates at the first unshard and then keeps."""
        for param in params:
            vars(param.tensor).update(user_attributes(self._originals[param.index]))
            self._guard(param, param.tensor)

    def _tensors_of(self, param: ParamInfo) -> list[Tensor]:
        return [param.tensor, self._originals[param.index], self._unsharded.get(param.index, param.tensor)]

    def _accumulating(self, last: bool) -> AbstractContextManager[Any]:
        if self.mesh.dims.dp_replicate > 1:
            self.root.set_requires_all_reduce(last)
        return nullcontext()

    def _forward(self, compute: Callable[[], T], trains: bool) -> T:
        def inside_root() -> T:
            if self._root_params and self._root_params[0].index not in self._unsharded:
                self._guard_group(self._root_params)
            for param in self._scalars:
                self._view_as_scalar(param)
            return compute()

        if trains and not self.is_static:
            # `_finish_backward` must run at the very end of the backward, just before FSDP2's final callback. So it is
            # hooked to a dummy tensor, which `_backward` differentiates along with the loss. Autograd runs the newest
            # operation first, and the dummy's `clone` is older than the whole forward, so its hook runs last.
            self._backward_end = torch.zeros((), device=self.world.device, requires_grad=True).clone()
            self._backward_end.register_hook(weak_hook(self._finish_backward))
        result = self.root(inside_root)
        if isinstance(result, BaseException):
            self._reshard()
            if hasattr(self.root, "reset_iter_state"):  # torch 2.11 lacks it, and keeps no such state
                self.root.reset_iter_state()
            raise result
        if not trains:
            self._reshard()
        return result

    def _view_as_scalar(self, param: ParamInfo) -> None:
        """Give the model a 0-d view of a scalar parameter, which FSDP2 holds in the shape (1,).

        The view stays in the model until the root is resharded.
        """
        with no_torch_function():
            view = param.tensor.view(())
        vars(view).update(user_attributes(param.tensor))
        if not self.is_static:
            base = self._original_classes[param.index]
            watch.watch(view, param, Role.UNSHARDED, self, base, sees_operations=not self.compiler)
        param.put(view)

    def _backward(self, loss: Tensor) -> None:
        outputs = [loss]
        gpu.mark()
        try:
            if self._backward_end is not None:
                outputs.append(self._backward_end)
                self._backward_end = None
                event = "has a gradient for its loss" if loss.requires_grad else "has no gradient for its loss"
                self._order.report(event, forward_of(self.model))
            if loss.requires_grad:
                torch.autograd.backward(outputs)
        finally:
            self._reshard()

    def _reshard(self) -> None:
        """Reshard all groups. FSDP2 keeps some groups unsharded for backward, even if no backward follows."""
        for module in self._fsdp_modules:
            module.reshard()

    def _finish_backward(self, _gradient: Tensor) -> None:
        """Fill in the missing gradients of the groups that FSDP2's final callback is about to reduce.

        Those groups are the root, and the units whose backward has begun but not ended.
        """
        self._order.report("ends its backward", forward_of(self.model))
        for guard in self._guards.values():
            guard.close()
        fill_missing_gradients([self._unsharded[param.index] for param in self._root_params])

    def _require_engines_backward(self, unit_name: str) -> None:
        """Refuse a backward through a unit, unless `Engine.backward` has started it."""
        if not self._in_backward:
            raise unsupported(f"the loss makes a backward of its own through {unit_name}")

    def require_values(self, param: ParamInfo) -> None:
        """Raise unless the parameter is unsharded. Resharding frees the memory of its values, and of their views."""
        super().require_values(param)
        if param.tensor is self.layout.tensors[param.index] and param.shape.numel():
            raise unsupported(f"{param.name}, or a view of it, is used after its unit has been resharded")

    def require_in_backward(self, param: ParamInfo, place: Frame | None) -> None:
        """Raise if backward needs `param` before FSDP2 has unsharded the parameter's unit for backward.

        FSDP2 does so when backward reaches a tensor that the unit has returned. A result that leaves the unit in
        another way, such as in an attribute, bypasses that hook. `place` is the source line to blame, if it is known.
        """
        if (guard := self._guards.get(param.index)) and not guard.is_in_backward:
            self._require_engines_backward(guard.name)
            what = f"a tensor computed from {param.name} is used outside {guard.name}, which does not return it"
            raise unsupported(what, str(place or self._place_of(param.index)))

    def _on_gradient(self, param: ParamInfo, parameter: Any) -> None:
        super()._on_gradient(param, parameter)
        self.require_in_backward(param, None)
        if self._has_samples:
            self.used.add(param.index)

    def _take_gradients(self) -> list[Tensor | None]:
        gradients: list[Tensor | None] = [None] * len(self.shards)
        used = set()
        with torch.no_grad():
            for index, parameter in enumerate(self.layout.tensors):
                if (gradient := parameter.grad) is not None:
                    local = gradient.to_local() if isinstance(gradient, DTensor) else gradient
                    gradients[index] = local.view(-1)
                    parameter.grad = None
                    used.add(index)
        if self.is_static and used:
            # FSDP2 reduces only the gradients that exist, so all ranks must have gradients for the same parameters. If
            # that set of parameters changes between steps, it may differ between the ranks too.
            if changed := used ^ self._first_used.setdefault((self.phase, self._trainable), used):
                what = f"{self.layout.params[min(changed)].name} gets a gradient in some steps only"
                raise unsupported(what, self._place_of(min(changed)))
            self.used |= used
        self._sum_over_tp([gradient for index in self._tp_replicas if (gradient := gradients[index]) is not None])
        return gradients

    def _sum_over_tp(self, gradients: list[Tensor]) -> None:
        """Collective. Sum `gradients` over the tensor-parallel ranks, since FSDP2 does not reduce over those ranks.

        The gradients belong to the parameters that tensor parallelism does not divide.
        """
        small = [gradient for gradient in gradients if gradient.numel() < _LARGE]
        joined = [torch.cat(small)] if small else []
        for tensor in joined + [gradient for gradient in gradients if gradient.numel() >= _LARGE]:
            gpu.mark()
            dist.all_reduce(tensor, group=self.mesh.group("tp"))
        if small:
            foreach_copy_(small, joined[0].split([gradient.numel() for gradient in small]))


@cache
def _fsdp_class_of(original: Any) -> type:
    """Return a class like the one that `fully_shard` derives from `original`, but with the name of `original`.

    FSDP2 would rename a `Block` to `FSDPBlock`, and some models rely on their modules' class names.
    """
    return type(original.__name__, (FSDPModule, original), {"__module__": original.__module__})
