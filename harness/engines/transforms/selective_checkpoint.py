"""Selective checkpointing: a block's matrix products are kept from the forward, and only the rest is recomputed."""

from typing import Any

import torch
from torch import Tensor

from harness.compat.torch_names import TorchDispatchMode, schema_of, storage_id, tree_leaves

_MATMULS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)  # what linear layers dispatch to


class SavedMatmuls(TorchDispatchMode):
    """A dispatch mode that saves matrix products the first time it is entered, and replays them each later time.

    torch's own selective checkpointing raises an error if a saved result is changed in place, as by an in-place ReLU,
    and also in a second backward. This mode recomputes a changed result, and can replay any number of times.
    """

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[int, Tensor] = {}  # by the product's number: 1 for a run's first product, and so on
        self._numbers: dict[int, int] = {}  # each product's number, by the id of its result's storage
        self._runs = 0

    def __enter__(self) -> Any:
        self._runs += 1
        self._number = 0
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _MATMULS:
            if self._runs == 1 and schema_of(func).is_mutable:
                self._forget(tree_leaves((args, kwargs)))
            return func(*args, **kwargs)
        self._number += 1
        if self._runs == 1:
            result = func(*args, **kwargs)
            self._numbers[storage_id(result.untyped_storage())] = self._number
            self._results[self._number] = result.detach()
            return result
        saved = self._results.get(self._number)
        if saved is not None and saved.shape == (args[-2].shape[0], args[-1].shape[1]):
            return saved.detach()
        return func(*args, **kwargs)

    def _forget(self, operands: list[Any]) -> None:
        """Drop the saved results that share a storage with an operand of an in-place operation."""
        for operand in operands:
            is_dense = isinstance(operand, Tensor) and operand.layout == torch.strided
            if is_dense and (number := self._numbers.pop(storage_id(operand.untyped_storage()), None)):
                del self._results[number]
