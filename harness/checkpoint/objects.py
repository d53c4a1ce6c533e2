"""The state of a user's own object as bytes. Reading them back builds plain data only, and so runs no code."""

import io
import pickle
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

SUPPORTED = "numbers, text, tensors, NumPy arrays, paths, dates, and Python's own containers of them"

_ALLOWED = {
    "builtins": ("bool", "bytearray", "complex", "dict", "float", "frozenset", "int", "list", "range", "set", "str"),
    "collections": ("Counter", "OrderedDict", "defaultdict", "deque"),
    "datetime": ("date", "datetime", "timedelta", "timezone"),
    "pathlib": ("PosixPath", "PurePosixPath"),
    "pathlib._local": ("PosixPath", "PurePosixPath"),  # their module in Python 3.13
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
}


def encode(state: Any) -> bytes:
    """Equal states give equal bytes. Raises pickle.PickleError for a state that `decode` could not rebuild."""
    pickler = _Pickler(content := io.BytesIO(), protocol=4)
    pickler.fast = True  # no memo, whose content depends on which equal objects happen to be one object
    try:
        pickler.dump(state)
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise pickle.PicklingError(str(error)) from None
    decode(content.getvalue(), torch.device("cpu"))
    return content.getvalue()


def decode(content: bytes, device: torch.device) -> Any:
    """The state again. Tensors that were on a GPU are put on `device`."""
    return _Unpickler(content, device).load()


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            content = safetensors.torch.save({"tensor": value.detach().to("cpu", copy=True).contiguous()})
            return "cpu tensor" if value.is_cpu else "device tensor", content
        if isinstance(value, np.ndarray | np.generic):
            np.save(file := io.BytesIO(), value, allow_pickle=False)
            return "array" if isinstance(value, np.ndarray) else "array scalar", file.getvalue()
        if type(value) is set:  # whose order differs between processes
            return "set", sorted(value, key=repr)
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, device: torch.device) -> None:
        super().__init__(io.BytesIO(content))
        self._device = device

    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, ()):
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return super().find_class(module, name)

    def persistent_load(self, stored: Any) -> Any:
        kind, content = stored
        if kind == "set":
            return set(content)
        if kind.endswith("tensor"):
            return safetensors.torch.load(content)["tensor"].to(self._device if kind == "device tensor" else "cpu")
        array = np.load(io.BytesIO(content), allow_pickle=False)
        return array if kind == "array" else array[()]
