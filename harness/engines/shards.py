"""The one thing that every engine exposes: a contiguous range of each flattened parameter."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engines.layout import Entry


@dataclass(frozen=True)
class Shard:
    """This rank's range of one parameter, perhaps empty. `values` is a flat view of the fp32 master weights."""

    entry: Entry
    start: int
    values: Tensor
    copy: int = 0  # under DDP or hybrid sharding, which of the ranks with this same range this one is
    copies: int = 1

    @property
    def name(self) -> str:
        return self.entry.name

    @property
    def shape(self) -> torch.Size:
        return self.entry.shape

    @property
    def span(self) -> slice:
        """Where `values` lies in the flattened parameter."""
        return slice(self.start, self.start + self.values.numel())

    @property
    def duty(self) -> slice:
        """The part of `values` that this rank saves and counts. Over all ranks, these cover the parameter once."""
        count = self.values.numel()
        return slice(count * self.copy // self.copies, count * (self.copy + 1) // self.copies)


@dataclass(frozen=True)
class Piece:
    """`length` elements of a parameter, from `start`, which lie at `offset` in a block."""

    entry: Entry
    start: int
    offset: int
    length: int


@dataclass(frozen=True)
class Block:
    """A flat tensor that an engine keeps on this rank: a shard of one parameter, or of several flattened together.

    `take_gradient` returns its reduced gradient, if it has one, and leaves the engine with none.
    """

    values: Tensor
    pieces: list[Piece]
    take_gradient: Callable[[], Tensor | None]


def pieces_of_flat(entries: list[Entry], first: int, count: int) -> list[Piece]:
    """What falls in `count` elements, from `first`, of these parameters laid end to end."""
    pieces, position = [], 0
    for entry in entries:
        size = entry.shape.numel()
        start = min(max(first - position, 0), size)
        stop = min(max(first + count - position, 0), size)
        pieces.append(Piece(entry, start, position + start - first if stop > start else 0, stop - start))
        position += size
    return pieces


def take_grad(parameter: Tensor) -> Tensor | None:
    gradient, parameter.grad = parameter.grad, None
    return gradient
