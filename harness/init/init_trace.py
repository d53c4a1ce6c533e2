"""The trace of a constructor's tensor operations, from which any one tensor can be computed without the others.

`deferred.py` records the trace. Dependencies are tracked by storage, so a write through one view counts for all views.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from harness.compat.torch_names import storage_id, tree_leaves, tree_map_only
from harness.init.seeded import aten, execute

# These operations overwrite all of their first argument, so earlier writes to it need not be replayed.
_OVERWRITING = (aten.normal_, aten.uniform_, aten.fill_, aten.zero_, aten.copy_)


@dataclass(frozen=True)
class View:
    """A tensor in the trace: the id and size of its storage, and the tensor's layout on that storage."""

    storage: int
    storage_bytes: int
    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, meta: Tensor) -> "View":
        """Return the view that describes the tensor `meta`."""
        storage = meta.untyped_storage()
        return cls(
            storage_id(storage), storage.nbytes(), meta.dtype, meta.shape, meta.stride(), int(meta.storage_offset())
        )

    @property
    def is_whole(self) -> bool:
        """Whether the view covers all of its storage."""
        return torch.Size(self.size).numel() * self.dtype.itemsize == self.storage_bytes and 0 not in self.stride

    def materialize(self, storages: dict[int, Any]) -> Tensor:
        """Return this view as a real tensor. Its storage is looked up in `storages`, or allocated and added there."""
        if self.storage not in storages:
            storages[self.storage] = torch.UntypedStorage(self.storage_bytes)
        return torch.empty(0, dtype=self.dtype).set_(storages[self.storage], self.offset, self.size, self.stride)


@dataclass
class TracedOp:
    """One operation of the trace.

    Attributes:
        operation: The ATen operator.
        arguments: Its `(args, kwargs)`, with a View in place of each deferred tensor.
        seed: The seed under which it runs, if it is random.
        results: A View for each result that has a new storage, and None for each other result.
        reads: The storages on whose earlier content the operation depends.
        overwrites: The storages that it fills entirely.
        default_dtype: torch's default dtype when the operation was recorded. A constructor may have changed it.
    """

    operation: Any
    arguments: Any
    seed: int | None
    results: list[View | None]
    reads: set[int]
    overwrites: set[int]
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)

    def replay(self, storages: dict[int, Any]) -> None:
        """Run the operation on the real `storages`, and add the storages of its results to that dict."""
        args, kwargs = tree_map_only(View, lambda view: view.materialize(storages), self.arguments)
        present = torch.get_default_dtype()
        torch.set_default_dtype(self.default_dtype)
        try:
            results = tree_leaves(execute(self.operation, args, kwargs, self.seed))
        finally:
            torch.set_default_dtype(present)
        for view, result in zip(self.results, results, strict=False):
            if view is None:
                continue
            if (result.dtype, result.stride(), result.storage_offset()) == (view.dtype, view.stride, view.offset):
                storages[view.storage] = result.untyped_storage()
            else:  # the CPU kernel has chosen another layout than the meta kernel
                view.materialize(storages).copy_(result)


class InitTrace:
    """A constructor's operations, in order."""

    def __init__(self) -> None:
        self._ops: list[TracedOp] = []
        self._writers: dict[int, list[int]] = defaultdict(list)  # by storage, the indices of the ops that write to it

    def add(
        self, operation: Any, arguments: Any, seed: int | None, results: list[View | None], writes: list[View]
    ) -> None:
        """Append an `operation` to the trace.

        `writes` has the tensors that the operation changes in place. See TracedOp for `arguments`, `seed` and
        `results`.
        """
        inputs = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, View)]
        overwrites = {view.storage for view in results if view is not None}
        if operation.overloadpacket in _OVERWRITING and inputs[0].is_whole:
            overwrites.add(inputs.pop(0).storage)
        for storage in overwrites | {view.storage for view in writes}:
            self._writers[storage].append(len(self._ops))
        self._ops.append(TracedOp(operation, arguments, seed, results, {view.storage for view in inputs}, overwrites))

    @torch.no_grad()
    def compute(self, wanted: View) -> Tensor:
        """Return the values of `wanted`, replaying only the operations that it depends on.

        Each intermediate storage is freed after its last use.
        """
        needed = self._dependencies(wanted.storage)
        last_use = {storage: op for op in needed for storage in op.reads}
        storages: dict[int, Any] = {}
        for op in needed:
            op.replay(storages)
            for storage in op.reads:
                if last_use[storage] is op and storage != wanted.storage:
                    del storages[storage]
        return wanted.materialize(storages)

    def _dependencies(self, wanted: int) -> list[TracedOp]:
        """Return, in order, the operations on which the present content of the storage `wanted` depends."""
        needed: set[int] = set()
        # Each item is (storage, index). It asks for the content that the storage had just before the op at that index.
        pending = [(wanted, len(self._ops))]
        while pending:
            storage, before = pending.pop()
            for index in reversed([writer for writer in self._writers[storage] if writer < before]):
                op = self._ops[index]
                if index not in needed:
                    needed.add(index)
                    pending += [(read, index) for read in op.reads]
                if storage in op.overwrites:
                    break
        return [self._ops[index] for index in sorted(needed)]
