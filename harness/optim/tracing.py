"""Following an optimizer's operations, to see whether the update of one parameter depends on another.

A rank that owns only some parameters would compute such an update wrongly. Each tensor is marked with the parameters
whose weights or gradients have flowed into it, and a write to one parameter of what carries another's mark is a
coupling. A number that is read into Python loses its mark. So it is a coupling too if one parameter's number is read
while another parameter's update is under way, or before that update and its own.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from harness.compat.torch_names import tree_leaves, tree_map_only

_NUMBERS = {"item", "__float__", "__int__", "__index__", "__bool__", "is_nonzero", "equal", "allclose"}
_READS = {*_NUMBERS, "tolist", "numpy", "__array__", "data_ptr"}
_WRITES = {"__setitem__", *(f"__i{it}__" for it in ("add", "sub", "mul", "div", "truediv", "pow", "and", "or", "xor"))}
_OVERWRITES = {"copy_", "zero_", "fill_"}
_CASTS = {"to", "type_as", "view_as", "reshape_as", "expand_as"}  # their other tensors give only a type or a shape
_NO_MARK: frozenset[str] = frozenset()


class Coupling(Exception):
    """Its text completes a sentence that starts with the optimizer's name."""


class Tracer(TorchFunctionMode):
    """Inside it, operations on the placeholders of absent parameters run on the meta device, and take no memory."""

    def __init__(self) -> None:
        super().__init__()
        self._marks: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()  # by storage
        self._placeholders: weakref.WeakSet[Any] = weakref.WeakSet()
        self.absent_number = math.nan  # what Python reads from an absent parameter
        self.begin({}, checks=False)

    def placeholder(self, shape: torch.Size, device: torch.device) -> Tensor:
        """What stands for a parameter whose values are on other ranks."""
        tensor = torch.full((), math.nan, device=device).expand(shape)
        self._placeholders.add(tensor.untyped_storage())
        return tensor

    def begin(self, parameters: dict[str, Tensor], checks: bool) -> None:
        """Before each use: the parameters by name. If it `checks`, a coupling raises Coupling."""
        self._checks, self._names = checks, {id(parameter): name for name, parameter in parameters.items()}
        self._weights = {parameter.untyped_storage(): name for name, parameter in parameters.items()}
        self._begun: dict[str, int] = {}  # how many numbers had been read when each parameter was first used
        self._reads: list[frozenset[str]] = []
        self._unfinished: set[str] = set()  # a number of theirs has been read, and they have not been written
        self.written: set[str] = set()
        self.has_used_parameters = False  # for anything but a look at their shapes and types
        for name, parameter in parameters.items():
            for tensor in (parameter, parameter.grad):
                if tensor is not None:
                    self._marks[tensor.untyped_storage()] = frozenset([name])

    @property
    def has_read_numbers(self) -> bool:
        """Whether Python has been given any number that depends on a parameter."""
        return bool(self._reads)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__", "__delete__", "requires_grad_"):
            if name == "__set__" and func.__self__.__name__ == "data" and id(args[0]) in self._names:
                self._weights[args[1].untyped_storage()] = self._names[id(args[0])]
                self._write(args[1], _NO_MARK, overwrites=False)
            return func(*args)
        tensors = _tensors((args, kwargs))
        if any(it.is_meta or it.untyped_storage() in self._placeholders for it in tensors):
            return self._run_absent(func, name, args, kwargs)
        result = func(*args, **kwargs)
        if name in _READS:
            self._read(self._use(tensors))
        elif name.startswith(("_foreach_", "_fused_")):
            self._follow_lists(name, [*args, *kwargs.values()], result)
        elif outputs := _tensors(result) or _targets(name, args, kwargs):
            self.has_used_parameters |= any(it.untyped_storage() in self._weights for it in tensors)
            self._follow(name, args, kwargs, outputs)
        return result

    def _follow(self, name: str, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        targets = _targets(name, args, kwargs)
        sources = [args, {key: it for key, it in kwargs.items() if key != "out"}]
        if name in _OVERWRITES or name.endswith("_like") or name.startswith("new_"):
            sources[0] = args[1:]
        mark = self._use(_tensors(args[:1] if name in _CASTS else sources))
        for target in targets:
            self._write(target, mark, overwrites=name in _OVERWRITES or "out" in kwargs)
        for output in outputs if mark and not targets else ():
            self._marks[output.untyped_storage()] = self._mark_of(output) | mark

    def _follow_lists(self, name: str, arguments: list[Any], result: Any) -> None:
        """torch's functions on lists of tensors treat each place in the lists alone."""
        self.has_used_parameters = True
        common = self._use([it for it in arguments if isinstance(it, Tensor)])
        lists = [it for it in arguments if isinstance(it, list | tuple) and len(it) == len(arguments[0])]
        for place, items in enumerate(zip(*lists, strict=True)):
            mark = common | self._use(_tensors(items))
            for target in _tensors(items if "fused" in name else items[0] if name.endswith("_") else result[place]):
                self._write(target, mark, overwrites=False)

    def _run_absent(self, func: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
        targets = _targets(name, args, kwargs)
        if self._checks and (
            name in _READS or any(not it.is_meta and it.untyped_storage() not in self._placeholders for it in targets)
        ):
            raise Coupling("reads parameters that have no gradient on this rank")
        if name in _READS:
            self.has_used_parameters = True
            return _absent_read(name, args[0], self.absent_number)
        args, kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        if name in ("to", "cpu", "cuda", "pin_memory"):
            result = args[0].to(next((it for it in (*args, *kwargs.values()) if isinstance(it, torch.dtype)), None))
        else:
            result = func(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
        self.has_used_parameters |= bool(targets or _tensors(result))
        return result

    def _mark_of(self, tensor: Tensor) -> frozenset[str]:
        return self._marks.get(tensor.untyped_storage(), _NO_MARK)

    def _use(self, tensors: list[Tensor]) -> frozenset[str]:
        mark = _NO_MARK.union(*map(self._mark_of, tensors))
        for name in mark:
            self._begun.setdefault(name, len(self._reads))
        return frozenset(sorted(mark)[:2]) if len(mark) > 2 else mark  # two are as bad as many

    def _read(self, mark: frozenset[str]) -> None:
        if mark:
            self.has_used_parameters = True
            self._reads.append(mark)
            self._unfinished |= mark - self.written

    def _write(self, target: Tensor, mark: frozenset[str], overwrites: bool) -> None:
        storage = target.untyped_storage()
        if not (overwrites and target.nbytes == storage.nbytes()):
            mark |= self._mark_of(target)
        if (name := self._weights.get(storage)) is not None:
            read = self._unfinished.union(*self._reads[self._begun.get(name, len(self._reads)) :])
            if self._checks and (others := (mark | read) - {name}):
                raise Coupling(f"uses {min(others)} in the update of {name}")
            self.written.add(name)
            self._unfinished.discard(name)
            mark |= {name}
        self._marks[storage] = mark


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.layout == torch.strided]


def _targets(name: str, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors that a function writes to."""
    is_in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
    return _tensors((args or list(kwargs.values()))[:1] if is_in_place else kwargs.get("out"))


def _on_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _absent_read(name: str, tensor: Tensor, number: float) -> Any:
    if name in ("item", "__float__"):
        return number
    if name in _READS - _NUMBERS - {"data_ptr"}:
        return getattr(torch.full((), number).expand(tensor.shape), name)()
    return 1 if name in ("__int__", "__index__", "data_ptr") else True
