"""A deep copy that also copies the values that functions have captured. `copy.deepcopy` shares those values."""

import contextlib
import copy
import types
from typing import Any
from unittest import mock

import numpy as np
import torch.distributed as dist
from torch import Tensor

_LARGE = 2**20  # a tensor or array with more elements is taken to be data, and is shared and not copied


def deep_copy(value: Any, memo: dict[int, Any]) -> Any:
    """Copy `value` as `copy.deepcopy` does with this `memo`, and copy the closures and defaults of functions too.

    A hook such as `lambda *_: self.record()` then acts on the copy of `self`. Some objects are shared with the
    original and not copied: Python modules, process groups, large arrays, and large tensors that need no gradient.
    Other tensors of the exact class `Tensor` are copied without their autograd graph.
    """
    copiers: dict[type, Any] = {types.FunctionType: _function, Tensor: _tensor, np.ndarray: _array}
    copiers |= dict.fromkeys((types.ModuleType, dist.ProcessGroup), lambda shared, _memo: shared)
    with mock.patch.dict(copy._deepcopy_dispatch, copiers):  # type: ignore[attr-defined]
        return copy.deepcopy(value, memo)


def _function(function: Any, memo: dict[int, Any]) -> Any:
    if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
        return function
    cells = [memo.setdefault(id(cell), types.CellType()) for cell in function.__closure__ or ()]
    duplicate = types.FunctionType(function.__code__, function.__globals__, function.__name__, None, tuple(cells))
    memo[id(function)] = duplicate  # before the cells are copied, since they may refer back to the function
    duplicate.__defaults__ = copy.deepcopy(function.__defaults__, memo)
    duplicate.__kwdefaults__ = copy.deepcopy(function.__kwdefaults__, memo)
    vars(duplicate).update(vars(function))
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the captured variable has no value yet
            cell.cell_contents = copy.deepcopy(original.cell_contents, memo)
    return duplicate


def _tensor(tensor: Tensor, _memo: dict[int, Any]) -> Tensor:
    if tensor.numel() > _LARGE and not tensor.requires_grad:
        return tensor
    return tensor.detach().clone().requires_grad_(tensor.requires_grad and tensor.is_leaf)


def _array(array: np.ndarray, _memo: dict[int, Any]) -> np.ndarray:
    return array if array.size > _LARGE else array.copy()
