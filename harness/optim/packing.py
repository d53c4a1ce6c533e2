"""Converts an optimizer's state to the plain data that `checkpoint.format.objects` can encode, and back.

Optimizers hold things that are not plain data: references to their parameters, random generators, schedulers, and
helper objects of their own package. Packing replaces each such object with a tuple that starts with `_TAG`, such as
`(_TAG, "parameter", "fc.weight")`. Those tuples are part of the checkpoint format. Unpacking fills existing objects in
place where it can, and never imports a module.
"""

import pickle
import random
import sys
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from harness.checkpoint.format import objects
from harness.errors import Refusal

_TAG = "__packed__"
# The packed form of a meta tensor. An optimizer's state has meta tensors where it was computed from a parameter that
# another rank owns, since this rank has no values of that parameter.
ABSENT = (_TAG, "absent")


class Packer:
    """Packs and unpacks the values that one optimizer holds.

    Args:
        optimizer: The optimizer. An object whose class is from the same top-level package as the optimizer's class is
            packed as a dict of its attributes, unless that package is torch.
        parameters: The optimizer's parameters by name. A reference to a parameter is packed as the parameter's name.
        device: The device to use wherever the saved state names a GPU.
    """

    def __init__(self, optimizer: Any, parameters: dict[str, nn.Parameter], device: torch.device) -> None:
        self._package = _package_of(type(optimizer))
        self._parameters, self.device = parameters, device
        self._names: dict[int, str] = {}

    def names_in(self, group: dict[str, Any]) -> list[str]:
        """Return the names of the model's parameters in the optimizer's parameter group `group`."""
        return list(filter(None, map(self._name_of, group["params"])))

    def parameters_called(self, names: list[str]) -> list[nn.Parameter]:
        """Return the optimizer's parameters with these `names`, skipping any name that is not among them."""
        return [self._parameters[name] for name in names if name in self._parameters]

    def pack(self, value: Any) -> Any:
        """Return `value` as plain data, without copying its tensors. Raises pickle.PickleError on failure."""
        try:
            return self._pack(value)
        except RecursionError:
            raise pickle.PicklingError("it refers to itself") from None

    def unpack(self, packed: Any, old: Any = None) -> Any:
        """Return the value that `packed` stands for.

        `old` is the optimizer's present value, which the caller will replace with the result. Other objects may refer
        to `old`, so where possible it is filled in place and returned.

        Raises:
            Refusal: `packed` holds an object of a class that the optimizer's package does not define.
        """
        if isinstance(packed, Tensor) and isinstance(old, Tensor):
            if old.is_meta:  # The tensor belongs to a parameter that another rank owns.
                return old
            fits = (old.shape, old.dtype) == (packed.shape, packed.dtype)
            return old.detach().copy_(packed) if fits else packed.to(old.device)
        if isinstance(packed, dict):
            target = old if isinstance(old, dict) else {}
            old_values = dict(target)
            target.clear()
            for packed_key, value in packed.items():
                key = self.unpack(packed_key)
                target[key] = self.unpack(value, old_values.get(key))
            return target
        if type(packed) is tuple and packed and isinstance(packed[0], str) and packed[0] == _TAG:
            return self._unpack_tagged(old, *packed[1:])
        if type(packed) in (list, tuple):
            old_items = old if isinstance(old, list | tuple) and len(old) == len(packed) else [None] * len(packed)
            items = type(packed)(map(self.unpack, packed, old_items))
            if type(old) is not list:
                return items
            old[:] = items
            return old
        return packed

    def _name_of(self, value: Any) -> str | None:
        """Return the name of `value` if it is one of the optimizer's parameters."""
        if len(self._names) != len(self._parameters):  # Unfrozen parameters have been added.
            self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        return self._names.get(id(value))

    def _pack(self, value: Any) -> Any:
        cls = type(value)
        if value is None or cls in (bool, int, float, str):
            return value
        if name := self._name_of(value):
            return _TAG, "parameter", name
        if cls in (Tensor, nn.Parameter) and value.layout == torch.strided:
            return ABSENT if value.is_meta else value.detach()
        if isinstance(value, dict):
            return {self._pack(key): self._pack(item) for key, item in value.items()}
        if cls in (list, tuple):
            return cls(map(self._pack, value))
        if cls is deque:
            return _TAG, "deque", list(map(self._pack, value)), value.maxlen
        if cls is torch.device:
            return _TAG, "device", value.type
        if cls is torch.Generator:
            return _TAG, "generator", value.get_state(), value.device.type
        if cls is random.Random:
            return _TAG, "random", value.getstate()
        if isinstance(value, LRScheduler):
            return _TAG, "scheduler", self._pack(value.state_dict())
        if isinstance(value, Tensor | nn.Module) or is_optimizer(value):
            raise pickle.PicklingError(f"it holds a {cls.__name__}")
        if _package_of(cls) == self._package != "torch" and hasattr(value, "__dict__"):
            return _TAG, "object", cls.__module__, cls.__qualname__, self._pack(vars(value))
        objects.encode(value)  # This raises an error unless the value is plain data already.
        return value

    def _unpack_tagged(self, old: Any, *tagged: Any) -> Any:
        match tagged:
            case "parameter", name:
                return self._parameters.get(name)
            case "deque", items, maxlen:
                return deque(self.unpack(items), maxlen)
            case "device", device_type:
                return self._device_of_type(device_type)
            case "generator", state, device_type:
                old = old or torch.Generator(self._device_of_type(device_type))
                if old.device.type == device_type:  # A CUDA generator's state does not fit a CPU generator.
                    old.set_state(state)
            case "random", state:
                old = old or random.Random()
                old.setstate(state)
            case "scheduler", state if old is not None:
                old.load_state_dict(self.unpack(state))
            case "object", module, name, attributes:
                cls = self._find_class(module, name)
                old = old if type(old) is cls else object.__new__(cls)
                self.unpack(attributes, vars(old))
        return old

    def _device_of_type(self, device_type: str) -> torch.device:
        return torch.device("cpu") if device_type == "cpu" else self.device

    def _find_class(self, module: str, name: str) -> type:
        """Look up a class of the optimizer's package. Nothing is imported, so that a checkpoint cannot run code."""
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
    """Return whether `value` acts as an optimizer. Many wrappers do not inherit from `torch.optim.Optimizer`."""
    return callable(getattr(value, "step", None)) and isinstance(getattr(value, "param_groups", None), list)


def _package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]
