"""Named tensors from which a rank can read just its own part."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from harness.engines.boxes import Region

_READ_ELEMENTS = 2**22  # bounds the memory of what is read and then dropped, around a box of some columns


class Source(ABC):
    """A file or folder of weights, with the shape of each."""

    shapes: dict[str, torch.Size]
    objects: Mapping[str, Any] = {}  # the entries of a state dict that are not tensors
    identity: str | None = None  # stands in for a checksum, where the values are computed and may round otherwise

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """A whole tensor, in the type that it was stored in."""

    @abstractmethod
    def read(self, name: str, start: int, out: Tensor) -> None:
        """Fill the flat `out` with the flattened tensor's elements from `start`, converting type and device."""

    def read_region(self, name: str, region: Region, out: Tensor) -> None:
        """Fill the flat `out` with a region's values, converting type and device."""
        start, stop = region.extent
        if stop - start == region.numel:
            self.read(name, start, out)
            return
        for first in range(start, stop, _READ_ELEMENTS):
            rows = Region.of_range(region.shape, first, min(first + _READ_ELEMENTS, stop))
            self.read(name, first, values := torch.empty(rows.numel, dtype=out.dtype))
            region.fill(out, rows, values)

    def read_whole(self, name: str, dtype: torch.dtype) -> Tensor:
        """All of a tensor, on the CPU."""
        whole = torch.empty(self.shapes[name], dtype=dtype)
        self.read(name, 0, whole.view(-1))
        return whole


def copy_overlap(out: Tensor, out_start: int, values: Tensor, values_start: int) -> None:
    """Copy what two flat ranges of one tensor have in common."""
    start, stop = max(out_start, values_start), min(out_start + out.numel(), values_start + values.numel())
    if start < stop:
        out[start - out_start : stop - out_start].copy_(values[start - values_start : stop - values_start])
