"""What an optimizer remembers, as plain data that a checkpoint can hold, and back."""

import pickle
import random
import sys
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from harness.checkpoint import objects
from harness.errors import Refusal

_TAG = "__packed__"  # the first item of a tuple that stands for something else
ABSENT = (_TAG, "absent")  # a tensor that belongs to a parameter which another rank owns


class Packer:
    """Parameters are packed as their names, and objects of the optimizer's own package as their attributes."""

    def __init__(self, optimizer: Any, parameters: dict[str, nn.Parameter], device: torch.device) -> None:
        self._package, self._parameters, self.device = _package_of(type(optimizer)), parameters, device
        self._names: dict[int, str] = {}

    def name_of(self, value: Any) -> str | None:
        """The name of one of the optimizer's parameters; None for anything else."""
        if len(self._names) != len(self._parameters):  # some have thawed
            self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        return self._names.get(id(value))

    def parameters_called(self, names: list[str]) -> list[nn.Parameter]:
        """Those of these parameters that the optimizer was given."""
        return [self._parameters[name] for name in names if name in self._parameters]

    def pack(self, value: Any) -> Any:
        """Raises pickle.PickleError for what cannot be packed. Tensors are not copied."""
        try:
            return self._pack(value)
        except RecursionError:
            raise pickle.PicklingError("it refers to itself") from None

    def _pack(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if name := self.name_of(value):
            return _TAG, "parameter", name
        if kind in (Tensor, nn.Parameter) and value.layout == torch.strided:
            return ABSENT if value.is_meta else value.detach()
        if isinstance(value, dict):
            return {self._pack(key): self._pack(it) for key, it in value.items()}
        if kind in (list, tuple):
            return kind(map(self._pack, value))
        if kind is deque:
            return _TAG, "deque", list(map(self._pack, value)), value.maxlen
        if kind is torch.device:
            return _TAG, "device", value.type
        if kind is torch.Generator:
            return _TAG, "generator", value.get_state(), value.device.type
        if kind is random.Random:
            return _TAG, "random", value.getstate()
        if isinstance(value, LRScheduler):
            return _TAG, "scheduler", self._pack(value.state_dict())
        if isinstance(value, Tensor | nn.Module) or is_optimizer(value):
            raise pickle.PicklingError(f"it holds a {kind.__name__}")
        if _package_of(kind) == self._package != "torch" and hasattr(value, "__dict__"):
            return _TAG, "object", kind.__module__, kind.__qualname__, self._pack(vars(value))
        objects.encode(value)
        return value

    def unpack(self, packed: Any, old: Any = None) -> Any:
        """`old` is what stands in its place now. Containers and tensors are filled in place: others may hold them."""
        if isinstance(packed, Tensor):
            if not isinstance(old, Tensor):
                return packed
            if old.is_meta:
                return old
            fits = (old.shape, old.dtype) == (packed.shape, packed.dtype)
            return old.detach().copy_(packed) if fits else packed.to(old.device)
        if isinstance(packed, dict):
            target = old if isinstance(old, dict) else {}
            olds = dict(target)
            target.clear()
            for key, value in zip(map(self.unpack, packed), packed.values(), strict=True):
                target[key] = self.unpack(value, olds.get(key))
            return target
        if type(packed) is tuple and packed and isinstance(packed[0], str) and packed[0] == _TAG:
            return self._unpack_tagged(packed[1], packed[2:], old)
        if type(packed) in (list, tuple):
            in_place = old if isinstance(old, list | tuple) and len(old) == len(packed) else [None] * len(packed)
            items = type(packed)(map(self.unpack, packed, in_place))
            if type(old) is list:
                old[:] = items
            return old if type(old) is list else items
        return packed

    def _unpack_tagged(self, tag: str, content: tuple[Any, ...], old: Any) -> Any:
        if tag == "parameter":
            return self._parameters.get(content[0])
        if tag == "deque":
            return deque(self.unpack(content[0]), content[1])
        if tag == "device":
            return torch.device("cpu") if content[0] == "cpu" else self.device
        if tag == "generator":
            generator = old or torch.Generator("cpu" if content[1] == "cpu" else self.device)
            return generator.set_state(content[0]) if generator.device.type == content[1] else generator
        if tag == "random":
            (old := old or random.Random()).setstate(content[0])
        elif tag == "scheduler" and old is not None:
            old.load_state_dict(self.unpack(content[0]))
        elif tag == "object":
            kind = self._own_class(*content[:2])
            old = old if type(old) is kind else object.__new__(kind)
            self.unpack(content[2], vars(old))
        return old

    def _own_class(self, module: str, name: str) -> type:
        """Nothing is imported, and nothing is called."""
        found: Any = sys.modules.get(module)
        for part in name.split("."):
            found = getattr(found, part, None)
        if not isinstance(found, type) or _package_of(found) != self._package:
            raise Refusal(
                f"the saved optimizer state holds a {module}.{name}, which this run's optimizer does not define.",
                "Use the run's own optimizer, or take only the weights with init.weights.",
            )
        return found


def is_optimizer(value: Any) -> bool:
    """Whether it is one, or a wrapper that acts as one."""
    return callable(getattr(value, "step", None)) and isinstance(getattr(value, "param_groups", None), list)


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]
