"""Which samples make up each step, and how ranks share them. All of it is a pure function of the seed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from harness.seeding import derive

T = TypeVar("T")
_BLOCK = 8192  # places shuffled at once, so that numpy's overhead is not paid at each step


class Position(NamedTuple):
    """How far training has come: whole epochs, and samples into the next. The same on any rank count."""

    epoch: int = 0
    offset: int = 0


class Bookmark(Position):
    """A position, with what else a stream or a mixture needs to go on from it, and with values for the log."""

    state: dict[str, Any]
    logged: dict[str, float]

    @classmethod
    def at(cls, position: Position, state: dict[str, Any], logged: dict[str, float] | None = None) -> "Bookmark":
        """One for this position."""
        mark = cls(*position)
        mark.state, mark.logged = state, logged or {}
        return mark


def shuffled(places: np.ndarray, length: int, key: int) -> np.ndarray:
    """The samples at these places of a seeded permutation of range(length), in constant memory.

    A Feistel network permutes a range of a power of four; values past `length` go through it again.
    """
    bits = np.uint64(max(2, ((length - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << bits) - np.uint64(1)
    keys = [np.uint64(derive(key, turn)) for turn in range(8)]
    values = places.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> bits, values[pending] & mask
        for turn_key in keys:
            mixed = (right + turn_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[pending] = (left << bits) | right
        pending = pending[values[pending] >= length]
    return values.astype(np.int64)


@dataclass(frozen=True)
class Order:
    """The global batches of a dataset of this length."""

    length: int
    batch_size: int
    seed: int
    shuffle: bool
    drop_last: bool

    def steps_in(self, samples: int) -> int:
        """How many batches so many samples make."""
        return samples // self.batch_size if self.drop_last else -(-samples // self.batch_size)

    def batches(self, position: Position) -> Iterator[tuple[int, list[int], Position]]:
        """Without end: each global batch's epoch and indices, and the position after it."""
        epoch, offset = position
        ready: list[int] = []
        while True:
            if self.steps_in(self.length - offset) <= 0:  # only if a resume changed the batch size or the data
                epoch, offset = epoch + 1, 0
            if len(ready) < self.batch_size:
                places = np.arange(offset, min(offset + max(_BLOCK, self.batch_size), self.length))
                key = derive(self.seed, "order", epoch)
                ready = (shuffled(places, self.length, key) if self.shuffle else places).tolist()
            indices, batch_epoch = ready[: self.batch_size], epoch
            del ready[: self.batch_size]
            offset += len(indices)
            if self.steps_in(self.length - offset) <= 0:
                epoch, offset, ready = epoch + 1, 0, []
            yield batch_epoch, indices, Position(epoch, offset)


def split(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    """Consecutive parts whose sizes differ by at most one, the larger ones first."""
    size, larger = divmod(len(items), parts)
    bounds = [part * size + min(part, larger) for part in range(parts + 1)]
    return [items[bounds[part] : bounds[part + 1]] for part in range(parts)]


def micro_batch_count(largest_share: int, micro_batch_size: int | None) -> int:
    """How many micro-batches every rank runs, given the largest share of a batch that any has."""
    return -(-largest_share // micro_batch_size) if micro_batch_size else 1


def deal(items: Sequence[T], rank: int, ranks: int, micro_batch_size: int | None) -> list[Sequence[T]]:
    """A rank's micro-batches of a global batch. All ranks get equally many; some may be empty."""
    shares = split(items, ranks)
    return split(shares[rank], micro_batch_count(len(shares[0]), micro_batch_size))


def held_out(labels: Sequence[object], fraction: float, seed: int) -> list[bool]:
    """A stratified split: about `fraction` of each label is marked, and at least one of each is not."""
    places: dict[object, list[int]] = {}
    for place, label in enumerate(labels):
        places.setdefault(label, []).append(place)
    marks = [False] * len(labels)
    for label, own in places.items():
        count = min(max(1, round(len(own) * fraction)), len(own) - 1)
        for chosen in shuffled(np.arange(count), len(own), derive(seed, "split", label)):
            marks[own[chosen]] = True
    return marks
