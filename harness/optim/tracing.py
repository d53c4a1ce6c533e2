"""Traces an optimizer's operations, to detect a *coupling*: an update of one parameter that depends on another.

An optimizer that needs full parameters updates each parameter on only one rank, which has no values for most other
parameters. That rank would compute a coupled update wrongly.

The check is a taint analysis. Each storage has *sources*, which are the names of the parameters whose weights or
gradients have flowed into the storage. A write to parameter A is a coupling if the written value has any other
parameter among its sources.

A number that is read into Python, as by `item()`, cannot be followed. A number computed from parameter A may therefore
go unseen into the update of another parameter, B. So these two patterns of reads count as couplings too:

- A number computed from parameter A is read while the update of parameter B is under way.
- A number computed from parameter A is read, and then B is updated before A is.
"""

import math
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.compat.torch_names import tree_leaves, tree_map_only

# Functions that hand a tensor's content to Python.
_ARRAY_READS = {"tolist", "numpy", "__array__"}
_FLOAT_READS = {"item", "__float__"}
_INT_READS = {"__int__", "__index__", "data_ptr"}
_READS = {*_ARRAY_READS, *_FLOAT_READS, *_INT_READS, "__bool__", "is_nonzero", "equal", "allclose"}
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor")
_IN_PLACE_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_OVERWRITES = {"copy_", "zero_", "fill_"}  # The result does not depend on the target's old values.
_CASTS = {"to", "type_as", "view_as", "reshape_as", "expand_as"}  # A second tensor gives only a dtype or a shape.
Sources = frozenset[str]


class Coupling(Exception):
    """A coupling was found.

    The message, such as "uses A in the update of B", is shown after the optimizer's name.
    """


class Tracer(TorchFunctionMode):
    """Follows the flow of data between parameters, and lets an optimizer compute on parameters that this rank lacks.

    A *placeholder* stands for a parameter whose values are on other ranks. An operation on a placeholder runs on the
    meta device, and so takes no memory. `placeholder_value` is the number that Python gets if it reads a placeholder or
    a meta tensor.

    Attributes:
        written: The names of the parameters that have been written to since `begin`.
        has_used_parameters: Whether, since `begin`, a parameter has been used for more than its shape and dtype.
    """

    def __init__(self, placeholder_value: float = math.nan) -> None:
        super().__init__()
        self._placeholder_value = placeholder_value
        self._sources: weakref.WeakKeyDictionary[Any, Sources] = weakref.WeakKeyDictionary()  # by storage
        self._placeholders: weakref.WeakSet[Any] = weakref.WeakSet()  # the placeholders' storages
        self.begin({}, checks=False)

    def placeholder(self, shape: torch.Size, device: torch.device) -> Tensor:
        """Return a tensor of `shape` on `device` for a parameter whose values are on other ranks. It stores one NaN."""
        tensor = torch.full((), math.nan, device=device).expand(shape)
        self._placeholders.add(tensor.untyped_storage())
        return tensor

    def begin(self, parameters: Mapping[str, Tensor], checks: bool) -> None:
        """Prepare to trace one call of the optimizer on `parameters`. If `checks`, a coupling will raise `Coupling`."""
        self._checks = checks
        self._name_by_id = {id(parameter): name for name, parameter in parameters.items()}
        self._name_by_storage = {parameter.untyped_storage(): name for name, parameter in parameters.items()}
        self._reads: list[Sources] = []  # the sources of each number that Python has read
        self._reads_before_use: dict[str, int] = {}  # the length of `_reads` when each parameter was first used
        self._read_but_unwritten: set[str] = set()
        self.written: set[str] = set()
        self.has_used_parameters = False
        for name, parameter in parameters.items():
            for tensor in (parameter, parameter.grad):
                if tensor is not None:
                    self._sources[tensor.untyped_storage()] = frozenset([name])

    @property
    def has_read_numbers(self) -> bool:
        """Whether Python has read any number that depends on a parameter."""
        return bool(self._reads)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__", "__delete__", "requires_grad_"):
            if name == "__set__" and func.__self__.__name__ == "data" and id(args[0]) in self._name_by_id:
                # `parameter.data = new` counts as a write of `new` to the parameter.
                self._name_by_storage[args[1].untyped_storage()] = self._name_by_id[id(args[0])]
                self._write(args[1], frozenset())
            return func(*args)
        tensors = _tensors((args, kwargs))
        if any(map(self._has_no_values, tensors)):
            return self._run_on_meta(func, name, args, kwargs)
        result = func(*args, **kwargs)
        if name in _READS:
            self._read(self._use(tensors))
        elif name.startswith(("_foreach_", "_fused_")):
            self._follow_lists(name, [*args, *kwargs.values()], result)
        elif outputs := _tensors(result) or _targets(name, args, kwargs):
            self.has_used_parameters |= any(tensor.untyped_storage() in self._name_by_storage for tensor in tensors)
            self._follow(name, args, kwargs, outputs)
        return result

    def _follow(self, name: str, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        """Pass the sources of a function's inputs on to the tensors that it has written or returned."""
        targets = _targets(name, args, kwargs)
        ignores_first = name in _OVERWRITES or name.endswith("_like") or name.startswith("new_")
        inputs = [args[1:] if ignores_first else args, [value for key, value in kwargs.items() if key != "out"]]
        sources = self._use(_tensors(args[:1] if name in _CASTS else inputs))
        for target in targets:
            self._write(target, sources, overwrites=name in _OVERWRITES or "out" in kwargs)
        if sources and not targets:
            for output in outputs:
                self._sources[output.untyped_storage()] = self._sources_of(output) | sources

    def _follow_lists(self, name: str, arguments: list[Any], result: Any) -> None:
        """Pass sources through a foreach or fused function, which treats each position of its lists separately."""
        self.has_used_parameters = True
        shared = self._use([argument for argument in arguments if isinstance(argument, Tensor)])
        lists = [items for items in arguments if isinstance(items, list | tuple) and len(items) == len(arguments[0])]
        for position, items in enumerate(zip(*lists, strict=True)):
            sources = shared | self._use(_tensors(items))
            if "fused" in name:  # A fused optimizer kernel may write to any of its lists.
                written = items
            elif name.endswith("_"):
                written = items[0]
            else:
                written = result[position]
            for target in _tensors(written):
                self._write(target, sources)

    def _run_on_meta(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        """Run a function that has a placeholder or a meta tensor among its arguments."""
        targets = _targets(name, args, kwargs)
        if self._checks and (name in _READS or not all(map(self._has_no_values, targets))):
            raise Coupling("reads parameters that have no gradient on this rank")
        if name in _READS:
            self.has_used_parameters = True
            return _made_up_read(name, args[0], self._placeholder_value)
        args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        if name in ("to", "cpu", "cuda", "pin_memory"):  # The tensor must stay on meta, so only a dtype is applied.
            dtypes = (value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype))
            result = args[0].to(next(dtypes, None))
        else:
            result = func(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
        self.has_used_parameters |= bool(targets or _tensors(result))
        return result

    def _has_no_values(self, tensor: Tensor) -> bool:
        return tensor.is_meta or tensor.untyped_storage() in self._placeholders

    def _sources_of(self, tensor: Tensor) -> Sources:
        return self._sources.get(tensor.untyped_storage(), frozenset())

    def _use(self, tensors: list[Tensor]) -> Sources:
        """Return the combined sources of `tensors`, which are a function's inputs.

        A parameter's update counts as under way from the first time that the parameter is among those sources.
        """
        sources: Sources = frozenset().union(*map(self._sources_of, tensors))
        for name in sources:
            self._reads_before_use.setdefault(name, len(self._reads))
        # Two sources are enough to prove a coupling, so no more are kept.
        return frozenset(sorted(sources)[:2]) if len(sources) > 2 else sources

    def _read(self, sources: Sources) -> None:
        """Record that Python has read a number with these sources."""
        if sources:
            self.has_used_parameters = True
            self._reads.append(sources)
            self._read_but_unwritten |= sources - self.written

    def _write(self, target: Tensor, sources: Sources, overwrites: bool = False) -> None:
        """Record a write of values with these sources, and check it if the target is a parameter."""
        storage = target.untyped_storage()
        if not (overwrites and target.nbytes == storage.nbytes()):
            sources |= self._sources_of(target)
        if (name := self._name_by_storage.get(storage)) is not None:
            reads_during_update = self._reads[self._reads_before_use.get(name, len(self._reads)) :]
            others = sources.union(self._read_but_unwritten, *reads_during_update) - {name}
            if self._checks and others:
                raise Coupling(f"uses {min(others)} in the update of {name}")
            self.written.add(name)
            self._read_but_unwritten.discard(name)
            sources |= {name}
        self._sources[storage] = sources


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def _targets(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the tensors that the function `name` writes to: its first argument if it works in place, or else `out`."""
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return _tensors((args or list(kwargs.values()))[:1] if is_in_place else kwargs.get("out"))


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _made_up_read(name: str, tensor: Tensor, value: float) -> Any:
    """Return a result of the right type for the read `name` of a tensor that has no values."""
    if name in _FLOAT_READS:
        return value
    if name in _ARRAY_READS:
        return getattr(torch.full((), value).expand(tensor.shape), name)()
    return 1 if name in _INT_READS else True
