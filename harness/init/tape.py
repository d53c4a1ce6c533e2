"""The operations that a constructor asked for, from which any one tensor can be computed alone."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from harness.compat.torch_names import storage_id, tree_leaves, tree_map_only
from harness.init.seeded import aten, execute

# These replace all of their first argument, so whatever wrote to it before can be skipped.
_OVERWRITE = (aten.normal_, aten.uniform_, aten.fill_, aten.zero_, aten.copy_)


@dataclass(frozen=True)
class View:
    """A tensor as a window on a storage. Writes through any view of a storage count for all of them."""

    storage: int
    storage_bytes: int
    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, meta: Tensor) -> "View":
        """The view that a meta tensor is."""
        storage = meta.untyped_storage()
        return cls(
            storage_id(storage), storage.nbytes(), meta.dtype, meta.shape, meta.stride(), int(meta.storage_offset())
        )

    @property
    def is_whole(self) -> bool:
        """Whether it covers all of its storage."""
        return torch.Size(self.size).numel() * self.dtype.itemsize == self.storage_bytes and 0 not in self.stride

    def on(self, storages: dict[int, Any]) -> Tensor:
        """The real tensor, on its storage among `storages`, which is allocated if it is not there."""
        if self.storage not in storages:
            storages[self.storage] = torch.UntypedStorage(self.storage_bytes)
        return torch.empty(0, dtype=self.dtype).set_(storages[self.storage], self.offset, self.size, self.stride)


@dataclass
class Step:
    """One recorded operation, with the storages that it reads, and those that it fills entirely."""

    operation: Any
    arguments: Any  # (args, kwargs), with a View for each deferred tensor
    seed: int | None
    results: list[View | None]  # None where the result is not a new tensor
    reads: set[int]
    replaces: set[int]


class Tape:
    """A constructor's operations, in order."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._writers: dict[int, list[int]] = defaultdict(list)

    def add(
        self, operation: Any, arguments: Any, seed: int | None, results: list[View | None], writes: list[View]
    ) -> None:
        """Record an operation that makes `results` and changes `writes`."""
        inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, View)]
        replaces = {view.storage for view in results if view is not None}
        if operation.overloadpacket in _OVERWRITE and inputs[0].is_whole:
            replaces.add(inputs.pop(0).storage)
        for storage in replaces | {view.storage for view in writes}:
            self._writers[storage].append(len(self._steps))
        self._steps.append(Step(operation, arguments, seed, results, {view.storage for view in inputs}, replaces))

    @torch.no_grad()
    def compute(self, wanted: View) -> Tensor:
        """Run just the operations that this tensor depends on."""
        needed = self._needed(wanted.storage)
        last_use = {storage: index for index in needed for storage in self._steps[index].reads}
        storages: dict[int, Any] = {}
        for index in needed:
            self._run(self._steps[index], storages)
            for storage in self._steps[index].reads:
                if last_use[storage] == index and storage != wanted.storage:
                    del storages[storage]
        return wanted.on(storages)

    @staticmethod
    def _run(step: Step, storages: dict[int, Any]) -> None:
        args, kwargs = tree_map_only(View, lambda view: view.on(storages), step.arguments)
        results = tree_leaves(execute(step.operation, args, kwargs, step.seed))
        for view, result in zip(step.results, results, strict=False):
            if view is None:
                continue
            if (result.stride(), result.storage_offset()) == (view.stride, view.offset):
                storages[view.storage] = result.untyped_storage()
            else:
                view.on(storages).copy_(result)

    def _needed(self, storage: int) -> list[int]:
        """The steps on which the storage's present content depends, in order."""
        needed: set[int] = set()
        pending = [(storage, len(self._steps))]
        while pending:
            storage, before = pending.pop()
            for index in reversed([index for index in self._writers[storage] if index < before]):
                step = self._steps[index]
                if index not in needed:
                    needed.add(index)
                    pending += [(read, index) for read in step.reads]
                if storage in step.replaces:
                    break
        return sorted(needed)
