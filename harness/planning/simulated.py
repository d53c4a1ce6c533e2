"""Stand-ins for other ranks and for host memory, with which one process can run a divided model on fake tensors.

Each returns a new tensor of the shape that the real call would, and counts the bytes that the real call would move.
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
    """The first rank of a group of this `size`.

    Attributes:
        sent_bytes: What the rank would have sent so far, in forwards and in backwards.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size, self.sent_bytes = size, 0.0

    def gather(self, part: Tensor, dim: int, length: int) -> Tensor:
        """Return a tensor with the whole `length` along `dim`."""
        return part if self.size == 1 else self._counted(_resized(part, dim, length), part.nbytes * self.size)

    def reduce_scatter(self, term: Tensor, dim: int) -> Tensor:
        """Return a copy of this rank's part."""
        return term if self.size == 1 else self._counted(self.chunk(term, dim).clone(), term.nbytes)

    def all_reduce(self, term: Tensor) -> Tensor:
        """Return a copy of the `term`."""
        return term if self.size == 1 else self._counted(term.clone(), 2 * term.nbytes)

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Return as many rows as are `received`."""
        return self._counted(_resized(rows.contiguous(), 0, sum(received)), rows.nbytes)

    def exchange_counts(self, counts: Tensor, total: int) -> tuple[Tensor, list[int], list[int]]:
        """Answer as if the tokens were routed evenly."""
        return counts, self.lengths(total), self.lengths(total)

    def _counted(self, result: Tensor, nbytes: int) -> Tensor:
        """Count a call on `nbytes` in all, and its transpose once backward reaches the `result`."""

        def count(_gradient: Tensor | None = None) -> None:
            self.sent_bytes += nbytes * (self.size - 1) / self.size

        count()
        if result.requires_grad:
            result.register_hook(count)
        return result


class SimulatedGroups(Groups):
    """The first rank's groups on a mesh with the sizes `dims`. Hidden states travel between blocks as they are."""

    def __init__(self, dims: ParallelDims) -> None:
        self._all = [SimulatedGroup(size) for size in (dims.tp, dims.cp, dims.ep)]
        (self.tp, self.cp, self.ep), self.rank = self._all, 0
        self._length = 0  # of the sequence that was last divided

    @property
    def sent_bytes(self) -> float:
        """What the rank would have sent in all its groups so far."""
        return sum(group.sent_bytes for group in self._all)

    def pack(self, tokens: Tensor, length: int, names: Sequence[str]) -> Tensor:
        """Remember the `length`, and return the `tokens`."""
        self._length = length
        return tokens

    def unpack(self, hidden: Tensor) -> tuple[Tensor, int]:
        """Return `hidden`, and the remembered length if `hidden` is shorter than that."""
        return hidden, self._length if hidden.shape[1] < self._length else 0


class SimulatedHostCopy(HostCopy):
    """Notes the size of the storage of `tensor` in the list `sizes`, and copies nothing."""

    def __init__(self, sizes: list[int], tensor: Tensor) -> None:
        sizes.append(tensor.untyped_storage().nbytes())

    def view(self, empty: Tensor, offset: int, shape: torch.Size, strides: tuple[int, ...]) -> Tensor:
        """Return a new tensor of this `shape`."""
        return empty.new_empty(shape)


def _resized(tensor: Tensor, dim: int, length: int) -> Tensor:
    return tensor.index_select(dim, tensor.new_zeros(length, dtype=torch.long))


@contextmanager
def without_needless_masks(batch: Any) -> Iterator[None]:
    """Keep transformers from building an attention mask inside the block where a real run of `batch` would build none.

    transformers leaves out the mask if no token is padding and no row is packed. It cannot see that on fake tensors,
    and would build a mask that grows with the square of the length.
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
        del functions["sdpa"]  # An entry that is set in this way only hides the registered one.
