"""A rank's part of a tensor, described as rectangular boxes within the tensor's full shape.

torch's distributed checkpoints store such boxes too. FSDP2 gives a rank consecutive whole rows, which are one box.
The columns that tensor parallelism gives a rank are also one box. A flat parameter, as in FSDP1, gives a rank a range
of the flattened tensor, which takes a few boxes. For example, the range 2 to 9 of a 3 x 4 matrix takes three: the end
of the first row, the whole second row, and the start of the third row.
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
    """A rectangular part of a tensor, given by its offset and its size along each dimension."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        """Return the box that covers a whole tensor of this `shape`."""
        return cls((0,) * len(shape), tuple(shape))

    @classmethod
    def from_extent(cls, shape: Sequence[int], start: int, stop: int) -> "Box":
        """Return the box whose `extent` in a tensor of this `shape` is `start` to `stop`."""
        first, last = (tuple(map(int, np.unravel_index(position, shape))) for position in (start, stop - 1))
        return cls(first, tuple(high - low + 1 for low, high in zip(first, last, strict=True)))

    @property
    def numel(self) -> int:
        """The number of elements in the box."""
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that selects the box from the full tensor."""
        return tuple(slice(offset, offset + size) for offset, size in zip(*self, strict=True))

    def extent(self, shape: Sequence[int]) -> tuple[int, int]:
        """Return the start and stop of the shortest flat range that contains the box, in a tensor of this `shape`.

        An empty box has the extent (0, 0).
        """
        first = last = 0
        for offset, size, length in zip(*self, shape, strict=True):
            first, last = first * length + offset, last * length + offset + size - 1
        return (first, last + 1) if self.numel else (0, 0)

    def narrow(self, dim: int, start: int, length: int) -> "Box":
        """Keep `length` indices along `dim`, as `torch.narrow` does. `start` counts from the box's own beginning."""
        offsets, sizes = list(self.offsets), list(self.sizes)
        offsets[dim], sizes[dim] = offsets[dim] + start, length
        return Box(tuple(offsets), tuple(sizes))

    def chunk(self, dim: int, count: int, index: int) -> "Box":
        """Cut the box into `count` pieces along `dim`, as `torch.chunk` and DTensor do, and return piece `index`."""
        length = -(-self.sizes[dim] // count)
        start, stop = (min(number * length, self.sizes[dim]) for number in (index, index + 1))
        return self.narrow(dim, start, stop - start)

    def overlap(self, other: "Box") -> "Box | None":
        """Return the intersection with the box `other`, or None if the intersection is empty."""
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = [
            min(at + size, other_at + other_size) for at, size, other_at, other_size in zip(*self, *other, strict=True)
        ]
        sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Return the index that selects this box from a tensor that holds just the box `outer`."""
        return tuple(slice(at - base, at - base + size) for at, size, base in zip(*self, outer.offsets, strict=True))


def cover(shape: Sequence[int], start: int, stop: int, limit: int = _NO_LIMIT) -> Iterator[Box]:
    """Yield the boxes that cover the flat range `start` to `stop` of a tensor of this `shape`.

    Flattened and concatenated, the boxes give the range's elements in order. No box has more than `limit` elements.
    """
    if not shape:
        if start < stop:
            yield Box((), ())
        return
    row = math.prod(shape[1:])  # the elements under one index of the first dimension
    while start < stop:
        index, inside = divmod(start, row)
        rows = 0 if inside else min(stop - start, limit) // row
        if rows:
            yield Box((index, *[0] * (len(shape) - 1)), (rows, *shape[1:]))
            start += rows * row
        else:  # Only a part of this row is needed, so cover that part along the remaining dimensions.
            end = min(row, inside + stop - start)
            for box in cover(shape[1:], inside, end, limit):
                yield Box((index, *box.offsets), (1, *box.sizes))
            start += end - inside


@dataclass(frozen=True)
class Region:
    """A part of a tensor that consists of any number of non-empty boxes.

    The region's *values* are a flat tensor: the elements of its boxes, flattened and concatenated.

    Attributes:
        shape: The shape of the full tensor.
        boxes: The boxes, in the order of the values.
    """

    shape: torch.Size
    boxes: tuple[Box, ...]

    @classmethod
    def of_box(cls, shape: torch.Size, box: Box) -> "Region":
        """Return the region that consists of `box` in a tensor of this `shape`. An empty box is left out."""
        return cls(shape, (box,) if box.numel else ())

    @classmethod
    def of_range(cls, shape: torch.Size, start: int, stop: int) -> "Region":
        """Return the region that covers the flat range `start` to `stop` of a tensor of this `shape`."""
        return cls(shape, tuple(cover(shape, start, stop)))

    @classmethod
    def whole(cls, shape: torch.Size) -> "Region":
        """Return the region that covers a whole tensor of this `shape`."""
        return cls.of_box(shape, Box.whole(shape))

    @cached_property
    def numel(self) -> int:
        """The number of elements in the region."""
        return sum(box.numel for box in self.boxes)

    @cached_property
    def extent(self) -> tuple[int, int]:
        """The start and stop of the shortest range of the flattened tensor that contains the region."""
        extents = [box.extent(self.shape) for box in self.boxes] or [(0, 0)]
        return min(start for start, _ in extents), max(stop for _, stop in extents)

    @property
    def has_first_element(self) -> bool:
        """Whether the tensor's first element lies in the region."""
        return bool(self.boxes) and self.extent[0] == 0

    def narrow(self, start: int, stop: int, limit: int = _NO_LIMIT) -> "Region":
        """Return the subregion that holds `values[start:stop]`.

        `start` and `stop` count the region's own values. No box of the result has more than `limit` elements.
        """
        boxes = []
        for box in self.boxes:
            for inner in cover(box.sizes, max(start, 0), min(stop, box.numel), limit):
                boxes.append(Box(tuple(map(sum, zip(box.offsets, inner.offsets, strict=True))), inner.sizes))
            start, stop = start - box.numel, stop - box.numel
        return Region(self.shape, tuple(boxes))

    def pieces(self, values: Tensor) -> list[tuple[Box, Tensor]]:
        """Return each box, paired with its part of the region's `values` as a view in the box's shape."""
        parts = values.split([box.numel for box in self.boxes]) if self.boxes else ()
        return [(box, part.view(box.sizes)) for box, part in zip(self.boxes, parts, strict=True)]

    def take(self, whole: Tensor) -> Tensor:
        """Return a copy of the region's values, read from the full tensor `whole`."""
        values, whole = whole.new_empty(self.numel), whole.reshape(self.shape)
        for box, piece in self.pieces(values):
            piece.copy_(whole[box.slices])
        return values

    def put(self, whole: Tensor, values: Tensor) -> None:
        """Write the region's `values` into the full tensor `whole`."""
        for box, piece in self.pieces(values):
            whole[box.slices] = piece

    def fill(self, values: Tensor, other: "Region", other_values: Tensor) -> None:
        """Copy the elements that two regions of one tensor have in common.

        Args:
            values: This region's values, which are written to.
            other: The region to copy from.
            other_values: The values of `other`.
        """
        for source_box, source in other.pieces(other_values):
            for box, piece in self.pieces(values):
                if (common := box.overlap(source_box)) is not None:
                    piece[common.within(box)] = source[common.within(source_box)]
