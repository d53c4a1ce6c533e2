"""Checks each use of a parameter when code that is not known to be safe runs under the hooks of FSDP2 or DDP.

FSDP2 and DDP never learn of a weight that is changed in place, hooked or used outside its block, and would go on with
a wrong result. So each Parameter is *watched*: its class is changed to a subclass that refuses such a use, and names
the line that makes it. A model that static.py knows to be safe is not watched, and keeps torch's own classes.

A *unit* is a module whose parameters FSDP2 unshards together, usually one block.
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
from harness.compat.collective_calls import FUNCTIONAL_OPERATORS, PARALLELISM
from harness.compat.torch_names import tree_leaves, tree_map
from harness.distributed import own_collectives
from harness.distributed.watchdog.stacks import Frame
from harness.engines.layout import ParamInfo, user_attributes
from harness.engines.native.refusals import unsupported
from harness.engines.operations import classify
from harness.errors import Refusal

_KEY = "_harness_watched"  # the attribute under which a tensor holds its `_Record`
# The modules through which FSDP2 and DDP act on the parameters and make their collective calls.
_ENGINE_MODULES = ("torch.distributed.fsdp.", "torch.nn.parallel.", "harness.distributed.cpu.shared_memory")
# The packages that, unlike the user's code, may set gradients, freeze parameters and call an all-gather.
_TRUSTED = ("harness.", "peft.", "transformers.", "torchmetrics.", "torchao.", "bitsandbytes.")
_COLLECTIVE_PREFIXES = ("all_reduce", "all_gather", "all_to_all", "reduce", "broadcast", "gather", "scatter")
_COLLECTIVES = {
    function
    for name, function in vars(torch.distributed).items()
    if name.startswith(_COLLECTIVE_PREFIXES) and type(function) is FunctionType
} | FUNCTIONAL_OPERATORS


class Role(Enum):
    """How a watched tensor relates to its parameter."""

    UNSHARDED = "the parameter's whole values, or a view of them"
    SHARD = "the DTensor that a module holds while its unit is not running"
    REPLACED = "the Parameter that the model was built with, which FSDP2 has replaced"
    STALE_VIEW = "a view that the model's constructor made of the parameter, which has since moved to other memory"


class WatchOwner(Protocol):
    """The part of the engine that watched tensors call."""

    def require_values(self, param: ParamInfo) -> None:
        """Raise an error unless the whole values of `param` may be used now."""

    def require_in_backward(self, param: ParamInfo, place: Frame | None) -> None:
        """Raise an error unless backward may use the whole values of `param` now, for the operation at `place`."""


class _Record(NamedTuple):
    """What a watched tensor knows of its parameter and its engine."""

    param: ParamInfo
    role: Role
    owner: "weakref.ref[WatchOwner]"


def watch(
    tensor: Tensor,
    param: ParamInfo,
    role: Role,
    owner: WatchOwner,
    base: type | None = None,
    sees_operations: bool = True,
) -> None:
    """Change the class of a tensor to one that refuses what the native schedule cannot do.

    Args:
        tensor: The tensor to watch.
        param: The parameter that the tensor belongs to.
        role: How the tensor relates to that parameter.
        owner: The engine, which is held weakly.
        base: If the tensor serves as a Parameter, the class that its new class derives from. None for a plain view.
        sees_operations: Whether to intercept each operation on the tensor. It must be false under `torch.compile`,
            which cannot trace the interception. The engine then detects changes by the version counter.
    """
    vars(tensor)[_KEY] = _Record(param, role, weakref.ref(owner))
    tensor.__class__ = _watched_class(base, sees_operations)


def require_unwatched(parameter: Tensor) -> None:
    """Refuse a `parameter` that an earlier Trainer still watches, as happens when a task is given to two Trainers."""
    if record := _record_of(parameter):
        raise Refusal(f"an earlier Trainer has taken over {record.param.name}.", "Make a task for each Trainer.")


class CollectiveWatch(TorchFunctionMode):
    """A function mode that calls `report` before each collective call that FSDP2 and DDP do not make themselves.

    The mode refuses an all-gather in the user's code. A rank that has no samples runs a stand-in batch of padding, and
    the all-gather would mix that padding with the real samples.
    """

    def __init__(self, report: Callable[[str], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _COLLECTIVES and not (caller := _caller(PARALLELISM)).module.startswith(
            _ENGINE_MODULES + PARALLELISM
        ):
            if func.__name__.startswith("all_gather") and not caller.module.startswith(_TRUSTED):
                what = "an all-gather would take in the padding of a rank with no samples"
                raise unsupported(what, cure=f"{own_collectives.CURE} Or set engine.schedule=on_demand.")
            self._report(f"calls {func.__name__}")
        return func(*args, **(kwargs or {}))


def _caller(also: tuple[str, ...] = ()) -> Frame:
    """Return the nearest calling frame, skipping this file and all of torch except FSDP2, DDP and modules in `also`."""
    frame: Any = inspect.currentframe()
    while True:
        module = frame.f_globals.get("__name__", "")
        is_outside = not module.startswith("torch.") and module != __name__
        if is_outside or module.startswith(_ENGINE_MODULES + also) or not frame.f_back:
            return Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name, module)
        frame = frame.f_back


def _refusal(tensor: Tensor, what: str) -> Refusal:
    """Return the error for a misuse of a watched tensor. `what` is the text after the parameter's name."""
    return unsupported(f"{vars(tensor)[_KEY].param.name} {what}")


def _is_called_by_user() -> bool:
    """Return whether the caller is the user's code or a built-in model, and not a trusted library."""
    module = _caller().module
    return not module.startswith(_ENGINE_MODULES + _TRUSTED) or module.startswith("harness.models.")


class WatchedParameter:
    """A mixin with the checks that need no `__torch_function__`, and so also hold in compiled code."""

    @property
    def data(self: Any) -> Tensor:
        """The values. Unlike the real `.data`, they share the parameter's version counter, so a write is detected."""
        return self.detach()

    @property
    @torch.compiler.disable
    def _version(self: Any) -> int:
        # The compiler would turn the counter into a constant, and a user's cache that depends on it would go stale.
        return version_of(self)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name == "data":
            raise _refusal(self, "is given other values")
        if name == "grad" and _is_called_by_user():
            raise _refusal(self, "has its gradient set")
        if name == "requires_grad" and value != self.requires_grad and _is_called_by_user():
            raise _refusal(self, "is frozen or unfrozen during the run")
        super().__setattr__(name, value)

    def requires_grad_(self: Any, requires_grad: bool = True) -> Tensor:
        """Set `requires_grad` through the attribute, which refuses a change by the user's code."""
        self.requires_grad = requires_grad
        return self

    def register_hook(self: Any, hook: Any) -> Any:
        """Refuse the `hook`."""
        raise _refusal(self, "is given a hook, which would not see the whole gradient")

    register_post_accumulate_grad_hook = register_hook

    def copy_(self: Any, source: Tensor, non_blocking: bool = False) -> Tensor:
        """Copy `source` unless it is the parameter itself, so that a model may load its own state dict.

        `non_blocking` is as in torch.
        """
        return self if source is self else Tensor.copy_(self, source, non_blocking)

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Tensor:
        """Return an unwatched copy."""
        plain = nn.Parameter(self.detach().as_subclass(Tensor).clone(), self.requires_grad)
        plain.__class__ = self.plain_class
        vars(plain).update(copy.deepcopy(user_attributes(self), memo))
        return memo.setdefault(id(self), plain)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.deepcopy(self).__reduce_ex__(protocol)


@cache
def _watched_class(base: type | None, sees_operations: bool) -> type:
    """Return the class that `watch` gives to tensors. It has the name of the class that it derives from."""
    bases = (WatchedParameter, base) if base else (Tensor,)
    members: dict[str, Any] = {"plain_class": bases[-1]}
    if sees_operations:
        members["__torch_function__"] = classmethod(_intercept)
    return type(bases[-1].__name__, bases, members)


def _record_of(value: Any) -> _Record | None:
    return vars(value).get(_KEY) if isinstance(value, Tensor) else None


def _current_tensor(value: Any) -> Any:
    """For a Parameter that FSDP2 has replaced, return what its module holds now. Return other values as they are."""
    record = _record_of(value)
    return record.param.tensor if record and record.role is Role.REPLACED else value


@torch.compiler.disable
def _intercept(_cls: type, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Run an operation on watched tensors, or refuse it. This is their `__torch_function__`."""
    operation, uses_values = classify(function)
    if operation == "data":  # only a view comes here, as `WatchedParameter` overrides `.data`
        function, uses_values = Tensor.detach, True
    elif not uses_values and operation not in ("_version", "grad"):
        with no_torch_function():
            return function(*args, **(kwargs or {}))
    args, kwargs = tree_map(_current_tensor, (args, kwargs or {}))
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
        if (param.cut or param.is_quantized) and _is_called_by_user():
            what = f"{param.name} is used outside its layer, but this rank has only a slice or the 4-bit codes of it"
            raise unsupported(what, cure="Call the layer; or leave out engine.tp_size, ep_size and lora.quantize.")
        engine.require_values(param)
    with no_torch_function():
        versions = [version_of(tensor) for tensor, _ in watched]
        result = function(*args, **kwargs)
        for (tensor, _), version in zip(watched, versions, strict=True):
            if version_of(tensor) != version:
                raise _refusal(tensor, "is changed in place")
        for output in tree_leaves(result):
            if uses_values and type(output) is Tensor:
                _watch_output(output, watched)
    return result


def _watch_output(output: Tensor, inputs: list[tuple[Tensor, _Record]]) -> None:
    """Extend the checks of an operation's watched `inputs` to its `output`.

    A hook checks that the inputs are unsharded when backward reaches `output`. If `output` is a view of an input,
    `output` is watched too.
    """
    for tensor, record in inputs:
        if (engine := record.owner()) is None:
            continue
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(partial(_before_backward, record, _caller()))
        with suppress(RuntimeError):  # a sparse tensor has no storage, and nor has a tensor under vmap
            if type(output) is Tensor and storage_id_of(output) == storage_id_of(tensor):
                watch(output, record.param, Role.UNSHARDED, engine)


def _before_backward(record: _Record, caller: Frame, _gradients: Any) -> None:
    if engine := record.owner():
        engine.require_in_backward(record.param, caller)
