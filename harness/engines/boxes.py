"""A rank's part of a tensor, as rectangular boxes of the tensor's full shape. torch's checkpoints store such boxes too.

FSDP2 gives a rank some whole rows, which are one box. So are some columns, under tensor parallelism. A flat parameter
gives it a range of the flattened tensor, which is a few boxes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_NO_LIMIT = 2**62


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        """The box that is all of a tensor of this shape."""
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def from_extent(cls, shape: Sequence[int], start: int, stop: int) -> "Box":
        """The inverse of `extent`."""
        first, last = (tuple(map(int, np.unravel_index(position, shape))) for position in (start, stop - 1))
        return cls(first, tuple(high - low + 1 for low, high in zip(first, last, strict=True)))

    @property
    def numel(self) -> int:
        """The number of elements in the box."""
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index of the box in the whole tensor."""
        return tuple(slice(offset, offset + size) for offset, size in zip(*self, strict=True))

    def extent(self, shape: Sequence[int]) -> tuple[int, int]:
        """The shortest range of the flattened tensor that holds the box. It is empty for an empty box."""
        first = last = 0
        for offset, size, length in zip(*self, shape, strict=True):
            first, last = first * length + offset, last * length + offset + size - 1
        return (first, last + 1) if self.numel else (0, 0)

    def chunk(self, dim: int, count: int, index: int) -> "Box":
        """The piece number `index` of `count` along a dimension, cut as `torch.chunk` and DTensor cut."""
        length = -(-self.sizes[dim] // count)
        start, stop = (min(number * length, self.sizes[dim]) for number in (index, index + 1))
        offsets, sizes = list(self.offsets), list(self.sizes)
        offsets[dim], sizes[dim] = offsets[dim] + start, stop - start
        return Box(tuple(offsets), tuple(sizes))

    def overlap(self, other: "Box") -> "Box | None":
        """What two boxes have in common, or None."""
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = [min(a + n, b + m) for a, n, b, m in zip(*self, *other, strict=True)]
        sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        return tuple(slice(at - base, at - base + size) for at, size, base in zip(*self, outer.offsets, strict=True))


def cover(shape: Sequence[int], start: int, stop: int, limit: int = _NO_LIMIT) -> Iterator[Box]:
    """Boxes of at most `limit` elements that, flattened and laid end to end, are elements `start` to `stop`."""
    if not shape:
        if start < stop:
            yield Box((), ())
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        rows = 0 if inside else min(stop - start, limit) // row
        if rows:
            yield Box((index, *[0] * (len(shape) - 1)), (rows, *shape[1:]))
            start += rows * row
        else:
            end = min(row, inside + stop - start)
            for box in cover(shape[1:], inside, end, limit):
                yield Box((index, *box.offsets), (1, *box.sizes))
            start += end - inside


@dataclass(frozen=True)
class Region:
    """Some boxes of a tensor, none of them empty. The region's *values* are those boxes flattened and joined."""

    shape: torch.Size
    boxes: tuple[Box, ...]

    @classmethod
    def of_box(cls, shape: torch.Size, box: Box) -> "Region":
        """The region that is one box, or nothing if the box is empty."""
        return cls(shape, (box,) if box.numel else ())

    @classmethod
    def of_range(cls, shape: torch.Size, start: int, stop: int) -> "Region":
        """The region that is elements `start` to `stop` of the flattened tensor."""
        return cls(shape, tuple(cover(shape, start, stop)))

    @classmethod
    def whole(cls, shape: torch.Size) -> "Region":
        """The region that is all of the tensor."""
        return cls.of_box(shape, Box.whole(shape))

    @cached_property
    def numel(self) -> int:
        """The number of elements in the region."""
        return sum(box.numel for box in self.boxes)

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The shortest range of the flattened tensor that holds the region."""
        extents = [box.extent(self.shape) for box in self.boxes] or [(0, 0)]
        return min(start for start, _ in extents), max(stop for _, stop in extents)

    @property
    def has_first_element(self) -> bool:
        """Whether the tensor's first element lies in the region."""
        return bool(self.boxes) and self.extent[0] == 0

    def narrow(self, start: int, stop: int, limit: int = _NO_LIMIT) -> "Region":
        """The region of the values from `start` to `stop`, in boxes of at most `limit` elements."""
        boxes = []
        for box in self.boxes:
            for inner in cover(box.sizes, max(start, 0), min(stop, box.numel), limit):
                boxes.append(Box(tuple(map(sum, zip(box.offsets, inner.offsets, strict=True))), inner.sizes))
            start, stop = start - box.numel, stop - box.numel
        return Region(self.shape, tuple(boxes))

    def pieces(self, values: Tensor) -> list[tuple[Box, Tensor]]:
        """Each box, with a view of its part of the flat `values` in the box's shape."""
        parts = values.split([box.numel for box in self.boxes]) if self.boxes else ()
        return [(box, part.view(box.sizes)) for box, part in zip(self.boxes, parts, strict=True)]

    def take(self, whole: Tensor) -> Tensor:
        """A copy of the region's values, out of the whole tensor."""
        values, whole = whole.new_empty(self.numel), whole.reshape(self.shape)
        for box, piece in self.pieces(values):
            piece.copy_(whole[box.slices])
        return values

    def put(self, whole: Tensor, values: Tensor) -> None:
        """Write the region's values into the whole tensor."""
        for box, piece in self.pieces(values):
            whole[box.slices] = piece

    def fill(self, values: Tensor, other: "Region", others_values: Tensor) -> None:
        """Copy into this region's `values` what it has in common with another region of the same tensor."""
        for source_box, source in other.pieces(others_values):
            for box, piece in self.pieces(values):
                if (common := box.overlap(source_box)) is not None:
                    piece[common.within(box)] = source[common.within(source_box)]
