"""Selective checkpointing: a unit's matrix products are kept from its first run, and only the rest is recomputed."""

from typing import Any

import torch
from torch import Tensor

from harness.compat.torch_names import TorchDispatchMode, storage_id, tree_leaves, writes_in_place

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)  # what linear layers come down to


class KeptProducts(TorchDispatchMode):
    """Enter it around the first run, and then around each recomputation.

    torch's own selective checkpointing raises an error if a kept result is changed in place, as by an in-place ReLU,
    and in a second backward. Here such a result is computed again.
    """

    def __init__(self) -> None:
        super().__init__()
        self._results: list[Tensor | None] = []
        self._by_storage: dict[int, int] = {}
        self._runs = self._place = 0

    def __enter__(self) -> Any:
        self._runs, self._place = self._runs + 1, 0
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS:
            for leaf in tree_leaves((args, kwargs)) if self._runs == 1 and writes_in_place(func) else ():
                is_dense = isinstance(leaf, Tensor) and leaf.layout == torch.strided
                if is_dense and (place := self._by_storage.pop(storage_id(leaf.untyped_storage()), None)) is not None:
                    self._results[place] = None
            return func(*args, **(kwargs or {}))
        if self._runs == 1:
            result = func(*args, **(kwargs or {}))
            self._by_storage[storage_id(result.untyped_storage())] = len(self._results)
            self._results.append(result.detach())
            return result
        kept = self._results[self._place] if self._place < len(self._results) else None
        self._place += 1
        is_same = kept is not None and kept.shape == (args[-2].shape[0], args[-1].shape[1])
        return kept.detach() if kept is not None and is_same else func(*args, **(kwargs or {}))
