"""Which samples make up each global batch, and which of them each rank gets.

Everything here is a pure function of the seed, so a checkpoint needs only a `Position` to resume on any number of
ranks. Checkpoints do not store the order, so existing checkpoints would resume wrongly if this code gave another one.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from harness.config.schema import BatchSizes
from harness.seeding import derive

T = TypeVar("T")
Sampler = Callable[[int], np.ndarray]  # takes an epoch's seed, and returns the indices of the samples that it draws
_BLOCK = 8192  # This many positions are shuffled at once, so that NumPy's overhead is not paid at each step.


class Position(NamedTuple):
    """A place in the data: `epoch` epochs are finished, and the ranks together took `offset` samples of the next."""

    epoch: int = 0
    offset: int = 0


class DataLoaderState(Position):
    """A position, with the further state that a stream or a mixture needs in order to resume.

    Each batch carries the state that holds after that batch. So a checkpoint has the state after the last batch that
    was trained on, however far the loader has read ahead.

    Attributes:
        state: What the stream or the mixture needs to continue from here. It is stored in checkpoints.
        logged: Metrics about the data, for the log.
    """

    state: dict[str, Any]
    logged: dict[str, float]

    @classmethod
    def at(cls, position: Position, state: dict[str, Any], logged: dict[str, float] | None = None) -> "DataLoaderState":
        """Return `position` with `state` and the `logged` metrics attached."""
        result = cls(*position)
        result.state, result.logged = state, logged or {}
        return result


def shuffled(positions: np.ndarray, length: int, key: int) -> np.ndarray:
    """Return the values at `positions` of the permutation of range(`length`) that is seeded by `key`.

    The permutation is never held in memory. A Feistel network permutes a range whose size is a power of four, and
    values of `length` or more go through it again until they are below `length` (cycle walking).
    """
    bits = np.uint64(max(2, ((length - 1).bit_length() + 1) // 2))  # in each half of a value
    mask = (np.uint64(1) << bits) - np.uint64(1)
    round_keys = [np.uint64(derive(key, number)) for number in range(8)]
    values = positions.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> bits, values[pending] & mask
        for round_key in round_keys:
            mixed = (right + round_key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
        values[pending] = (left << bits) | right
        pending = pending[values[pending] >= length]
    return values.astype(np.int64)


@dataclass(frozen=True)
class SampleOrder:
    """The global batches of a dataset of `length` samples. `shuffle` and `drop_last` are as in a DataLoader.

    A `sampler` may draw one sample several times in an epoch, and each copy must be augmented differently. So a batch
    then lists `sample + length * (draw + 1)` in place of the sample's index, where `draw` counts the epoch's draws from
    0. For example, with a `length` of 100, sample 7 is listed as 107 if it is drawn first, and as 207 if drawn second.

    With a `torch_seed`, each epoch is shuffled as torch's DistributedSampler would shuffle it with that seed.
    """

    length: int
    sizes: BatchSizes
    seed: int
    shuffle: bool
    drop_last: bool
    sampler: Sampler | None = None
    torch_seed: int | None = None

    def steps_in(self, samples: int, step: int) -> int:
        """Return the number of batches that `samples` samples make, in the batch size of `step`."""
        size = self.sizes.at(step)
        return max(0, samples // size if self.drop_last else -(-samples // size))

    def steps_until(self, position: Position, epochs: int, step: int = 1) -> int:
        """Return how many steps it takes to get from `position` to the end of the run's first `epochs` epochs.

        `step` is the number of the first of those steps. It matters if the batch size changes during the run.
        """
        (epoch, offset), first = position, step
        while epoch < epochs:
            left = self.steps_in(self.length - offset, step)
            change = min((start for start in self.sizes.ramp if start > step), default=None)
            if change is None:
                return step - first + left + (epochs - epoch - 1) * self.steps_in(self.length, step)
            taken = min(left, change - step)
            offset, step = offset + taken * self.sizes.at(step), step + taken
            if not self.steps_in(self.length - offset, step):
                epoch, offset = epoch + 1, 0
        return step - first

    def batches(self, position: Position, step: int = 1) -> Iterator[tuple[int, list[int], Position]]:
        """Yield each global batch from `position` on, without end: its epoch, its indices and the position after it.

        The first batch is for `step`, which decides its size.
        """
        epoch, offset = position
        if not self.steps_in(self.length - offset, step):  # No batch is left, as after a resume with larger batches.
            epoch, offset = epoch + 1, 0
        upcoming: list[int] = []  # the indices from `offset` on, as far as they have been computed
        sampler = self.sampler and lru_cache(1)(self.sampler)
        torch_order = lru_cache(1)(self._torch_order)
        while True:
            size = self.sizes.at(step)
            if len(upcoming) < size:
                block = np.arange(offset, min(offset + max(_BLOCK, size), self.length))
                if sampler:
                    block = sampler(derive(self.seed, "order", epoch))[block] + self.length * (block + 1)
                elif self.shuffle and self.torch_seed is not None:
                    block = torch_order(epoch)[block]
                elif self.shuffle:
                    block = shuffled(block, self.length, derive(self.seed, "order", epoch))
                upcoming = block.tolist()
            indices = upcoming[:size]
            del upcoming[:size]
            if sampler:  # Spread the copies of a sample over the batch, so that mixup seldom pairs two of them.
                places = shuffled(np.arange(len(indices)), len(indices), derive(self.seed, "batch", epoch, offset))
                indices = [indices[place] for place in places]
            offset, step = offset + len(indices), step + 1
            if self.steps_in(self.length - offset, step):
                yield epoch, indices, Position(epoch, offset)
            else:
                yield epoch, indices, Position(epoch + 1, 0)
                epoch, offset, upcoming = epoch + 1, 0, []

    def _torch_order(self, epoch: int) -> np.ndarray:
        generator = torch.Generator().manual_seed((self.torch_seed or 0) + epoch)
        return torch.randperm(self.length, generator=generator).numpy()


def split_evenly(items: Sequence[T], parts: int) -> list[Sequence[T]]:
    """Cut `items` into `parts` consecutive slices whose sizes differ by at most one, the larger ones first."""
    size, larger = divmod(len(items), parts)
    bounds = [part * size + min(part, larger) for part in range(parts + 1)]
    return [items[bounds[part] : bounds[part + 1]] for part in range(parts)]


def micro_batch_count(largest_share: int, micro_batch_size: int | None) -> int:
    """Return how many micro-batches every rank runs in a step.

    `largest_share` is the largest number of samples that any rank has in the step. `micro_batch_size` is the limit on
    the samples in a micro-batch, or None.
    """
    return -(-largest_share // micro_batch_size) if micro_batch_size else 1


def micro_batch_size(batch_size: int, ranks: int, limit: int | None) -> int:
    """Return the size of the largest micro-batch when `ranks` ranks share a global batch of `batch_size`.

    `limit` is `trainer.micro_batch_size`. The result may be below it, since a rank divides its samples evenly.
    """
    share = -(-batch_size // ranks)
    return -(-share // micro_batch_count(share, limit))


def rank_micro_batches(items: Sequence[T], rank: int, ranks: int, micro_batch_size: int | None) -> list[Sequence[T]]:
    """Return the micro-batches of `rank`, of up to `micro_batch_size`, when `ranks` ranks share the batch `items`.

    All ranks get equally many micro-batches, so some may be empty.
    """
    shares = split_evenly(items, ranks)
    return split_evenly(shares[rank], micro_batch_count(len(shares[0]), micro_batch_size))


def stratified_holdout(labels: Sequence[object], fraction: float, seed: int) -> np.ndarray:
    """Return a mask, chosen by `seed`, of about `fraction` of the samples of each class in `labels`.

    At least one sample of each class stays unmarked, and at least one is marked if the class has two.
    """
    indices_by_label = defaultdict(list)
    for index, label in enumerate(labels):
        indices_by_label[label].append(index)
    mask = np.zeros(len(labels), bool)
    for label, indices in indices_by_label.items():
        count = min(max(1, round(len(indices) * fraction)), len(indices) - 1)
        mask[np.take(indices, shuffled(np.arange(count), len(indices), derive(seed, "split", label)))] = True
    return mask


def evenly_spaced(length: int, count: int) -> list[int]:
    """Return up to `count` evenly spaced indices into a sequence of `length`, from its first to its last."""
    return np.linspace(0, length - 1, min(length, count)).astype(int).tolist()
