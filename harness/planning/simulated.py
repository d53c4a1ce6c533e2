"""Stand-ins for the process groups and for activation offloading, for a memory estimate in a single process.

With these stand-ins, one process can run a model with tensor, context or expert parallelism on fake tensors. Each
method returns a tensor of the shape that the real call would return, and counts the bytes that the real call would
move.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from harness.config.parse import leaves
from harness.distributed.mesh import ParallelDims
from harness.engines.transforms.offload import HostCopy
from harness.parallel.groups import Group, Groups


class SimulatedGroup(Group):
    """Acts as rank 0 of a group of `size` ranks, without communicating.

    Attributes:
        sent_bytes: The bytes that the rank would have sent so far, in forward and backward passes.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.sent_bytes = size, 0.0

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """Return a tensor with the whole `length` along `dim`."""
        return part if self.size == 1 else self._counted(_resized(part, dim, length), part.nbytes * self.size)

    def reduce_scatter(self, term: Tensor, dim: int) -> Tensor:
        """Return a copy of this rank's part of `term` along `dim`."""
        return term if self.size == 1 else self._counted(self.chunk(term, dim).clone(), term.nbytes)

    def all_reduce(self, term: Tensor) -> Tensor:
        """Return a copy of the `term`."""
        return term if self.size == 1 else self._counted(term.clone(), 2 * term.nbytes)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Return a tensor with `sum(received)` rows."""
        return self._counted(_resized(rows.contiguous(), 0, sum(received)), rows.nbytes)

    def exchange_counts(self, counts: Tensor, total: int) -> tuple[Tensor, list[int], list[int]]:
        """Return the counts that would result if the `total` tokens were routed evenly among the ranks."""
        return counts, self.lengths(total), self.lengths(total)

    def _counted(self, result: Tensor, nbytes: int) -> Tensor:
        """Count the traffic of a collective call on a tensor whose full size is `nbytes`, and return `result`.

        The call's backward moves as many bytes again. Those bytes are counted when the gradient of `result` is
        computed.
        """

        def count(_gradient: Tensor | None = None) -> None:
            self.sent_bytes += nbytes * (self.size - 1) / self.size

        count()
        if result.requires_grad:
            result.register_hook(count)
        return result


class SimulatedGroups(Groups):
    """The groups of rank 0 on a mesh with the sizes `dims`.

    Hidden states travel between blocks as plain tensors, and not as the DTensors of a real run.
    """

    def __init__(self, dims: ParallelDims) -> None:
        self._all = [SimulatedGroup(size) for size in (dims.tp, dims.cp, dims.ep)]
        (self.tp, self.cp, self.ep), self.rank = self._all, 0
        self._length = 0  # the full length of the sequence that `pack` was last given

    @property
    def sent_bytes(self) -> float:
        """The bytes that the rank would have sent in all its groups so far."""
        return sum(group.sent_bytes for group in self._all)

    def pack(self, tokens: Tensor, length: int, names: Sequence[str]) -> Tensor:
        """Remember the `length`, and return the `tokens`."""
        self._length = length
        return tokens

    def unpack(self, hidden: Tensor) -> tuple[Tensor, int]:
        """Return `hidden`, and the length that `pack` remembered. The length is 0 if `hidden` has all the tokens."""
        return hidden, self._length if hidden.shape[1] < self._length else 0


class SimulatedHostCopy(HostCopy):
    """Stands in for the host's copy of `tensor`. It only appends the bytes of the tensor's storage to `sizes`."""

    def __init__(self, sizes: list[int], tensor: Tensor) -> None:
        sizes.append(tensor.untyped_storage().nbytes())

    def view(self, empty: Tensor, offset: int, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
        """Return a new tensor of this `shape`."""
        return empty.new_empty(shape)


def _resized(tensor: Tensor, dim: int, length: int) -> Tensor:
    return tensor.index_select(dim, tensor.new_zeros(length, dtype=torch.long))


@contextmanager
def without_needless_masks(batch: Any) -> Iterator[None]:
    """Inside the block, transformers builds no attention mask that a real run of `batch` would not need.

    transformers leaves out the mask if no token is padding and no row is packed. On fake tensors, transformers cannot
    check those conditions, and would always build a mask whose size is quadratic in the sequence length.
    """
    masking = sys.modules.get("transformers.masking_utils")
    if masking is None or any(key.endswith("position_ids") for key, _ in leaves(batch)):
        yield
        return
    functions = masking.ALL_MASK_ATTENTION_FUNCTIONS
    build = functions["sdpa"]

    def build_if_needed(**arguments: Any) -> Tensor | None:
        has_window = arguments["kv_length"] >= (arguments.get("local_size") or math.inf)
        return build(**arguments) if has_window or arguments.get("attention_mask") is not None else None

    functions["sdpa"] = build_if_needed
    try:
        yield
    finally:
        # In transformers' registry, an assignment only adds an override. Deleting the key restores the original.
        del functions["sdpa"]
