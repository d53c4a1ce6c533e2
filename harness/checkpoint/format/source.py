"""The interface to stored weights of any format, through which a rank reads only its own part of each tensor."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from harness.engines.boxes import Region

# A region that has only some of a tensor's columns is not contiguous. It is cut out of whole rows, which are read this
# many elements at a time to bound the temporary memory.
_READ_ELEMENTS = 2**22


class TensorSource(ABC):
    """A file or folder of named tensors.

    Attributes:
        shapes: Each tensor's shape, by name.
        objects: The entries of the stored state dict that are not tensors.
        identity: A hash that identifies the source in place of a checksum of its values, or None. A source that
            computes its values while they are read sets this attribute. Computed values may round differently on
            another machine, so their checksum would not be stable.
    """

    shapes: dict[str, torch.Size]
    objects: Mapping[str, Any] = {}
    identity: str | None = None

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """Return the whole tensor `name`, in the dtype that it was stored in."""

    @abstractmethod
    def read(self, name: str, start: int, out: Tensor) -> None:
        """Fill the flat `out` with the flattened tensor `name` from element `start` on, converting dtype and device."""

    def read_region(self, name: str, region: Region, out: Tensor) -> None:
        """Fill the flat `out` with the values in `region` of the tensor `name`, converting dtype and device."""
        start, stop = region.extent
        if stop - start == region.numel:
            self.read(name, start, out)
            return
        for first in range(start, stop, _READ_ELEMENTS):
            rows = Region.of_range(region.shape, first, min(first + _READ_ELEMENTS, stop))
            values = torch.empty(rows.numel, dtype=out.dtype)
            self.read(name, first, values)
            region.fill(out, rows, values)

    def read_whole(self, name: str, dtype: torch.dtype) -> Tensor:
        """Return the whole tensor `name` on the CPU, converted to `dtype`."""
        whole = torch.empty(self.shapes[name], dtype=dtype)
        self.read(name, 0, whole.view(-1))
        return whole


def copy_overlap(out: Tensor, out_start: int, values: Tensor, values_start: int) -> None:
    """Copy the elements that two flat ranges of one tensor have in common, from `values` to `out`.

    `out_start` and `values_start` are the positions at which the ranges begin in the flattened tensor.
    """
    start, stop = max(out_start, values_start), min(out_start + out.numel(), values_start + values.numel())
    if start < stop:
        out[start - out_start : stop - out_start].copy_(values[start - values_start : stop - values_start])
