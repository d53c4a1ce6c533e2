"""Watching what the user's own code does with the parameters, when the native schedule is forced on it.

FSDP2 and DDP never learn of a weight that is changed in place, hooked or used outside its block, and would go on with
a wrong result. So each Parameter gets a subclass of its own class, which refuses such a use at the line that makes it.
A model that is known to be static is not watched, and runs on torch's own classes.
"""

import copy
import inspect
import weakref
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from harness.compat.autograd_names import no_torch_function, storage_id_of, version_of
from harness.compat.torch_names import tree_leaves, tree_map
from harness.distributed import own_collectives
from harness.distributed.watchdog.stacks import Frame
from harness.engines.layout import ParamInfo, users_attributes
from harness.engines.native.refusals import unsupported
from harness.engines.operations import classify
from harness.errors import Refusal

_KEY = "_harness_watched"  # the attribute under which a tensor holds its `_Record`
_DRIVERS = ("torch.distributed.fsdp.", "torch.nn.parallel.", "harness.compat.cpu_collectives")
_TRUSTED = ("harness.", "peft.", "transformers.", "torchmetrics.")
_COLLECTIVE_STEMS = ("all_reduce", "all_gather", "all_to_all", "reduce", "broadcast", "gather", "scatter")
_COLLECTIVES = frozenset(
    function
    for name, function in vars(torch.distributed).items()
    if name.startswith(_COLLECTIVE_STEMS) and type(function) is FunctionType
)


class Role(Enum):
    """What a watched tensor is to its parameter."""

    WHOLE = "it has the whole values, or is a view of them"
    SHARD = "it is the DTensor that a module holds while its unit is not running"
    REPLACED = "it is the Parameter that the model was built with, which FSDP2 has replaced"
    STALE_VIEW = "it is a view that the constructor has made of the memory which the parameter had then"


class Owner(Protocol):
    """The engine, as the watched tensors see it."""

    def require_values(self, param: ParamInfo) -> None:
        """Raise unless the parameter's whole values may be used now."""

    def require_in_backward(self, param: ParamInfo, place: Frame | None) -> None:
        """Raise unless backward may use the parameter's whole values now, for the operation at `place`."""


class _Record(NamedTuple):
    param: ParamInfo
    role: Role
    owner: "weakref.ref[Owner]"


def watch(tensor: Tensor, param: ParamInfo, role: Role, owner: Owner, sees_operations: bool, base: type) -> None:
    """Give a parameter's tensor a subclass of `base` that refuses what the native schedule cannot do.

    Unless it `sees_operations`, which the compiler could not trace, the engine finds changes by the version counter.
    """
    vars(tensor)[_KEY] = _Record(param, role, weakref.ref(owner))
    tensor.__class__ = _watched_class(base, sees_operations, is_parameter=True)


def watch_view(view: Tensor, param: ParamInfo, role: Role, owner: Owner) -> None:
    """The same for a plain tensor on the parameter's memory."""
    vars(view)[_KEY] = _Record(param, role, weakref.ref(owner))
    view.__class__ = _watched_class(Tensor, True, is_parameter=False)


def require_unwatched(parameter: Tensor) -> None:
    """Refuse a parameter that a Trainer on the native schedule has taken over, as those of its task are."""
    if record := vars(parameter).get(_KEY):
        raise Refusal(f"an earlier Trainer has taken over {record.param.name}.", "Make a task for each Trainer.")


class CollectiveWatch(TorchFunctionMode):
    """Inside the block, `report` hears of each collective call that FSDP2 and DDP do not make themselves."""

    def __init__(self, report: Callable[[str], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _COLLECTIVES and not (caller := _caller()).module.startswith(_DRIVERS):
            if func.__name__.startswith("all_gather") and not caller.module.startswith(_TRUSTED):
                what = "an all-gather would take in the padding of a rank with no samples"
                raise unsupported(what, cure=f"{own_collectives.CURE} Or set engine.schedule=on_demand.")
            self._report(f"calls {func.__name__}")
        return func(*args, **(kwargs or {}))


def _caller() -> Frame:
    """The nearest frame that is not torch's or this file's, unless FSDP2 or DDP comes first."""
    frame: Any = inspect.currentframe()
    while True:
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_DRIVERS) or not (module.startswith("torch.") or module == __name__) or not frame.f_back:
            return Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, module)
        frame = frame.f_back


def _refuse_users(tensor: Tensor, what: str) -> None:
    caller = _caller()
    if not caller.module.startswith((*_DRIVERS, *_TRUSTED)) or caller.module.startswith("harness.models."):
        raise unsupported(f"{vars(tensor)[_KEY].param.name} {what}")


class _WatchedParameter:
    """The part of the watch that needs no `__torch_function__`, and so also holds in compiled code."""

    @property
    def data(self: Any) -> Tensor:
        return self.detach()  # unlike `.data` it shares the version counter, on which a write then shows

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == "data":
            raise unsupported(f"{vars(self)[_KEY].param.name} is given other values")
        if name == "grad":
            _refuse_users(self, "has its gradient set")
        elif name == "requires_grad" and value != self.requires_grad:
            _refuse_users(self, "is frozen or unfrozen during the run")
        super().__setattr__(name, value)

    def requires_grad_(self: Any, requires_grad: bool = True) -> Tensor:
        self.requires_grad = requires_grad
        return self

    def register_hook(self: Any, hook: Any) -> Any:
        raise unsupported(f"{vars(self)[_KEY].param.name} is given a hook, which would not see the whole gradient")

    register_post_accumulate_grad_hook = register_hook

    def copy_(self: Any, source: Tensor, non_blocking: bool = False) -> Tensor:
        """A model's own state dict, loaded into it again, changes nothing."""
        return self if source is self else Tensor.copy_(self, source, non_blocking)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        twin = nn.Parameter(self.detach().as_subclass(Tensor).clone(), self.requires_grad)
        twin.__class__ = self.plain_class
        vars(twin).update(copy.deepcopy(users_attributes(self), memo))
        return memo.setdefault(id(self), twin)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


@cache
def _watched_class(base: type, sees_operations: bool, is_parameter: bool) -> type:
    members: dict[str, Any] = {"plain_class": base}
    if sees_operations:
        members["__torch_function__"] = classmethod(_intercept)
    return type(base.__name__, (_WatchedParameter, base) if is_parameter else (base,), members)


def _record_of(value: Any) -> _Record | None:
    return vars(value).get(_KEY) if isinstance(value, Tensor) else None


def _live(value: Any) -> Any:
    """What the module holds now, in place of a Parameter that FSDP2 has replaced."""
    record = _record_of(value)
    return record.param.tensor if record and record.role is Role.REPLACED else value


@torch.compiler.disable
def _intercept(_cls: type, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    operation, uses_values = classify(function)
    if operation == "data":  # of a view
        function = Tensor.detach
    elif not uses_values and operation not in ("_version", "grad"):
        with no_torch_function():
            return function(*args, **(kwargs or {}))
    args, kwargs = tree_map(_live, (args, kwargs or {}))
    watched = [(leaf, record) for leaf in tree_leaves((args, kwargs)) if (record := _record_of(leaf))]
    for _, (param, role, owner) in watched:
        if (operation == "grad" and not uses_values) or (engine := owner()) is None:
            continue
        if role is Role.SHARD:
            raise unsupported(f"{param.name} is used while its unit is not running, and so is only a shard")
        if role is Role.STALE_VIEW:
            raise unsupported(f"the constructor's view of {param.name} is used, which no longer follows that parameter")
        if operation in ("numpy", "__array__"):
            raise unsupported(f"{param.name} is handed to NumPy, which would hold on to its memory")
        engine.require_values(param)
    with no_torch_function():
        versions = [version_of(leaf) for leaf, _ in watched]
        result = function(*args, **kwargs)
        for (leaf, record), version in zip(watched, versions, strict=True):
            if version_of(leaf) != version:
                raise unsupported(f"{record.param.name} is changed in place")
        for output in tree_leaves(result) if uses_values or operation == "data" else ():
            if type(output) is Tensor:
                _follow(output, watched)
    return result


def _follow(output: Tensor, watched: list[tuple[Tensor, _Record]]) -> None:
    """Watch an operation's result if it is a view of a parameter, and the moment at which backward comes to it."""
    for leaf, record in watched:
        if (engine := record.owner()) is None:
            continue
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(partial(_before_backward, record, _caller()))
        with suppress(RuntimeError, NotImplementedError):  # a sparse tensor has no storage, and nor has one under vmap
            if type(output) is Tensor and storage_id_of(output) == storage_id_of(leaf):
                watch_view(output, record.param, Role.WHOLE, engine)


def _before_backward(record: _Record, caller: Frame, _gradients: Any) -> None:
    if engine := record.owner():
        engine.require_in_backward(record.param, caller)
