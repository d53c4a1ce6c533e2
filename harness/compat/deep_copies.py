"""A deep copy that also copies what functions have captured, which `copy.deepcopy` shares with the original."""

import contextlib
import copy
import types
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

_LARGE = 2**20  # elements of a tensor or an array that is taken to be data, and is shared


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """Like `copy.deepcopy`. A hook such as `lambda *_: self.record()` then acts on the copy of `self`."""
    table: dict[type, Any] = copy._deepcopy_dispatch  # type: ignore[attr-defined]
    before = dict(table)
    table |= dict.fromkeys((types.ModuleType, dist.ProcessGroup), lambda it, _memo: it)
    table |= {types.FunctionType: _function, Tensor: _tensor, np.ndarray: _array}
    try:
        return copy.deepcopy(value, memo)
    finally:
        table.clear()
        table.update(before)


def _function(function: Any, memo: dict[int, Any]) -> Any:
    if not (function.__closure__ or function.__defaults__):
        return function
    cells = [memo.setdefault(id(cell), types.CellType()) for cell in function.__closure__ or ()]
    twin = types.FunctionType(function.__code__, function.__globals__, function.__name__, None, tuple(cells))
    memo[id(function)] = twin  # before its cells are filled, which may lead back to it
    twin.__defaults__, twin.__kwdefaults__ = copy.deepcopy((function.__defaults__, function.__kwdefaults__), memo)
    vars(twin).update(vars(function))
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # its variable has no value yet
            cell.cell_contents = copy.deepcopy(original.cell_contents, memo)
    return twin


def _tensor(tensor: Tensor, _memo: dict[int, Any]) -> Tensor:
    if tensor.numel() > _LARGE and not tensor.requires_grad:
        return tensor
    return tensor.detach().clone().requires_grad_(tensor.requires_grad and tensor.is_leaf)


def _array(array: np.ndarray, _memo: dict[int, Any]) -> np.ndarray:
    return array if array.size > _LARGE else array.copy()
