"""A range of a flattened tensor as rectangular boxes of its full shape, which is what DCP stores."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    """A rectangular part of a tensor."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def numel(self) -> int:
        """The elements in it."""
        return math.prod(self.sizes)

    def overlap(self, other: "Box") -> "Box | None":
        """What two boxes have in common, or None."""
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = [min(a + n, b + m) for a, n, b, m in zip(*self, *other, strict=True)]
        sizes = tuple(stop - start for start, stop in zip(starts, stops, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index of this box in a tensor that holds `outer`."""
        return tuple(slice(at - base, at - base + size) for at, size, base in zip(*self, outer.offsets, strict=True))


def cover(shape: Sequence[int], start: int, stop: int, limit: int = 2**62) -> Iterator[Box]:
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
