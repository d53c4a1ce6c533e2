"""Serializing the state of a user's object, such as a callback. Decoding builds only plain data, so it runs no code."""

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
    "pathlib._local": ("PosixPath", "PurePosixPath"),  # Python 3.13 defines the path classes here.
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
}


def encode(state: Any) -> bytes:
    """Return `state` as bytes. Equal states give equal bytes, so ranks can compare their states by the result.

    Raises:
        pickle.PickleError: The state holds something that `decode` could not rebuild.
    """
    content = io.BytesIO()
    pickler = _Pickler(content, protocol=4)
    # Turn off pickle's memo. The memo writes a repeated object as a reference, so the bytes would depend on whether two
    # equal values are the same object.
    pickler.fast = True
    try:
        pickler.dump(state)
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise pickle.PicklingError(str(error)) from None
    decode(content.getvalue(), torch.device("cpu"))  # Fail now, and not when the run is resumed.
    return content.getvalue()


def decode(content: bytes, device: torch.device) -> Any:
    """Return the state that `encode` turned into `content`. Tensors that were on a GPU are put on `device`.

    Raises:
        pickle.UnpicklingError: The content holds anything other than plain data.
    """
    return _Unpickler(content, device).load()


class _Pickler(pickle.Pickler):
    """Stores tensors, arrays and sets through pickle's persistent ids.

    The stored forms are the same in every process, and can be read without running code from the pickle.
    """

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            content = safetensors.torch.save({"tensor": value.detach().to("cpu", copy=True).contiguous()})
            return "cpu tensor" if value.is_cpu else "device tensor", content
        if isinstance(value, np.ndarray | np.generic):
            file = io.BytesIO()
            np.save(file, value, allow_pickle=False)
            return "array" if isinstance(value, np.ndarray) else "array scalar", file.getvalue()
        if type(value) is set:  # The order of a set differs between processes.
            return "set", sorted(value, key=repr)
        return None


class _Unpickler(pickle.Unpickler):
    """Builds only the allowed classes, and the persistent ids of `_Pickler`."""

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
