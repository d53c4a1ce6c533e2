"""Loads batches from an iterable dataset, or *stream*, in the rank's own process.

A stream is *shared* if it yields the same samples on all ranks: each rank then reads all of it and keeps its own part.
Otherwise the dataset has divided the data among the ranks itself. The ranks read one global batch at a time, and tell
each other how many samples they got, so that they all reach the end of an epoch together.

A stream with `state_dict` and `load_state_dict` resumes from a *snapshot*, which is taken before each global batch is
read. Any other stream is read again from the start of the epoch. A snapshot is a dict, which checkpoints store:

    epoch, read: The epoch, and the number of samples that this rank had read in it.
    state: The dataset's `state_dict()`.
    ranks: The number of data-parallel ranks, or None if the stream is shared.
    digest: The digest of the stream's first samples, which shows whether every run gets the same samples.
    next: The digest of the sample after the snapshot, which shows whether `load_state_dict` restores the position.
    is_used_up: Whether all samples from the snapshot to the end of the stream have been trained on already.
"""

import copy
import hashlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from harness import seeding
from harness.compat.torch_names import tree_leaves
from harness.config.schema import BatchSizes, TrainerConfig
from harness.config.sections import DataSettings
from harness.data.loading.batches import Batch, MicroBatch, Split
from harness.data.loading.fingerprints import tensor_bytes
from harness.data.loading.order import DataLoaderState, Position, micro_batch_count, split_evenly
from harness.distributed.world import World
from harness.errors import Refusal
from harness.liveness import heartbeat, phase

Snapshot = dict[str, Any]
_END = object()


class GlobalBatch(NamedTuple):
    """One global batch of a stream."""

    parts: list[MicroBatch]  # this rank's micro-batches
    samples: int  # the number of samples on all ranks together
    size: int  # the number of samples that were asked for


class Stream:
    """Collective. An iterable dataset, which the ranks read one global batch at a time.

    The constructor peeks at the first samples, to tell whether the stream is shared.

    Args:
        data: The dataset and its collate function.
        settings: The seed, and `loader.stream`, which is shared, per_rank, or auto to detect the kind of stream.
        world: The ranks that share the data.
        limit: The most samples that this rank reads in an epoch.

    Attributes:
        is_shared: Whether all ranks read the same samples.
        first_samples: Up to 8 samples from the start of the stream, from the first rank that has any.
        digest: The digest of this rank's first samples.
        snapshot: The snapshot that was taken before the latest attempt to read a global batch. It stays None for a
            stream with no state, and for one that is not the training data.

    Raises:
        Refusal: The stream is empty on all ranks, or is declared as shared and differs between them.
    """

    def __init__(self, data: Split, settings: DataSettings, world: World, limit: int | None) -> None:
        self._name, self._dataset, self._collate = data.name, data.dataset, data.collate
        self._seed, self._world, self._limit = settings.seed, world, limit
        has_methods = hasattr(self._dataset, "state_dict") and hasattr(self._dataset, "load_state_dict")
        self._has_state = has_methods and not isinstance(self._dataset, torch.nn.Module)
        self.snapshot: Snapshot | None = None
        self._iterator: Iterator[Any] | None = None  # the last result of iter(dataset)
        self._peeked: list[Any] = []
        self._read_count = 0  # in this epoch, on this rank
        with seeding.preserved():
            self._initial_state = copy.deepcopy(self._dataset.state_dict()) if self._has_state else None
            peeked = list(itertools.islice(self._samples(0), 8))
            self._rewind()
        self._peeked = [] if self._has_state else peeked
        self.digest = digest_of(peeked)
        digests, counts = zip(*world.gather((self.digest, len(peeked))), strict=True)
        self.first_samples = world.broadcast(peeked, next((rank for rank, count in enumerate(counts) if count), 0))
        if not self.first_samples:
            raise Refusal(f"data.{data.name} is empty: it yields no sample on any rank.", "Check its path and filters.")
        mode, ranks_agree = settings.loader.stream, len(set(digests)) == 1
        if mode == "shared" and not ranks_agree:
            raise Refusal(f"loader.stream=shared, but data.{data.name} differs between ranks.", "Use per_rank.")
        self.is_shared = ranks_agree and mode in ("auto", "shared")
        self._snapshot_ranks = None if self.is_shared else world.data_size

    def global_batches(
        self,
        position: Position,
        sizes: BatchSizes,
        step: int,
        micro_batch_size: int | None,
        resumed: Iterator[Any] | None = None,
        balance: bool = True,
    ) -> Iterator[GlobalBatch]:
        """Collective. Yield the global batches up to the end of one epoch.

        Args:
            position: Where to start. Unless the stream is `resumed`, the samples before it are read and discarded.
            sizes: The most samples in each step's global batch.
            step: The step that the first batch is for.
            micro_batch_size: The most samples in a micro-batch, if limited.
            resumed: The samples from `position` on, as `resume` has returned them.
            balance: Whether a shared stream's short last batch is divided evenly among the ranks. If not, the first
                ranks get full parts, which are the batches that a single process would have. For example, 2 ranks
                with 4 samples each divide a last batch of 6 as 4 + 2, and not as 3 + 3.

        Raises:
            Refusal: The stream is not shared, and a batch is too small to give each rank a sample.
        """
        epoch, offset = position
        rank, ranks = self._world.data_rank, self._world.data_size
        if not self.is_shared and min(sizes.all) < ranks:
            raise Refusal(f"each rank reads its own stream, so trainer.batch_size must be at least {ranks}.")
        samples = resumed or self._samples(epoch)
        if not resumed:
            _skip(itertools.islice(samples, offset if self.is_shared else self._own_share(offset, sizes, step)))
        if not offset:
            self._read_count = 0
        has_snapshot = bool(resumed)  # `resume` has read one sample ahead, so its snapshot serves for the first batch.
        has_ended = False
        for size in map(sizes.at, itertools.count(step)):
            rank_slots = split_evenly(range(size), ranks)
            to_read = size if self.is_shared else len(rank_slots[rank])
            with phase("data"), seeding.preserved():
                snapshot = self.snapshot if has_snapshot or has_ended else self._take_snapshot(epoch)
                local = list(itertools.islice(samples, to_read))
            has_snapshot = False
            if snapshot:
                # A stream may reset its state when it ends, so no new snapshot is taken after the end. The last
                # snapshot is kept instead, and "is_used_up" tells a resumed run to skip the samples that follow it.
                has_ended = has_ended or snapshot["is_used_up"]
                self.snapshot = snapshot | ({"is_used_up": True} if has_ended else {"next": digest_of(local[:1])})
            has_ended = has_ended or len(local) < to_read
            if self.is_shared:
                slots = split_evenly(range(len(local)), ranks)[rank] if balance else rank_slots[rank]
                local = [local[slot] for slot in slots if slot < len(local)]
            one_hot_count = [len(local) if other == rank else 0 for other in range(ranks)]
            counts = list(map(int, self._world.sum_over_data(one_hot_count)))
            if not sum(counts):
                return
            first_index = offset + sum(counts[:rank])
            groups = split_evenly(range(len(local)), micro_batch_count(max(counts), micro_batch_size))
            parts = []
            with phase("data"), seeding.preserved():
                for group in groups:  # An empty group becomes padding, of two samples since BatchNorm refuses one.
                    data = self._collate([local[index] for index in group] or self.first_samples[:1] * 2)
                    parts.append(MicroBatch(data, [first_index + index for index in group]))
            yield GlobalBatch(parts, sum(counts), size)
            offset += sum(counts)

    def validation_batches(self, size: int, together: bool) -> Iterator[MicroBatch]:
        """Collective. Yield one pass of micro-batches. `size` and `together` are as in `DataSource.for_validation`."""
        self._rewind()  # The previous validation may have stopped short of the stream's end.
        global_size = size if together else size * self._world.data_size
        for batch in self.global_batches(Position(), BatchSizes(global_size), 1, None, balance=together):
            yield batch.parts[0]

    def resume(self, snapshot: Snapshot, warn: Callable[[str], None]) -> Iterator[Any] | None:
        """Load `snapshot` into the dataset, and return the samples that follow.

        Returns None if the snapshot cannot be used, so that the stream must be read again from the start of the epoch.
        `warn` is told if the next sample is not the one that the snapshot expects.
        """
        if not self._has_state or snapshot["ranks"] != self._snapshot_ranks:
            return None
        with phase("data"), seeding.preserved():
            samples = self._samples(snapshot["epoch"], snapshot)
            following = list(itertools.islice(samples, 1))
        self.snapshot = snapshot
        if digest_of(following) != snapshot["next"]:
            name = f"data.{self._name}"
            if self.digest == snapshot["digest"]:
                loss = f"the state_dict of {name} loses samples, as one with a shuffle buffer does"
                warn(f"{loss}, so it is read again instead")
                self._rewind()
                return None
            # The stream yields other samples in each run, so reading it again would not find the position either.
            warn(f"{name} goes on from its own state, but with another sample than the run would have had next")
        return itertools.chain(following, samples)

    def _own_share(self, offset: int, sizes: BatchSizes, step: int) -> int:
        """Return this rank's share of the epoch's first `offset` samples, which the steps before `step` have used."""
        share = 0
        while offset >= (size := sizes.at(step := step - 1)):
            share += len(split_evenly(range(size), self._world.data_size)[self._world.data_rank])
            offset -= size
        return share

    def _take_snapshot(self, epoch: int) -> Snapshot | None:
        """Return a snapshot of the present position, still without its key "next"."""
        if not self._has_state or self._name != "train":
            return None
        progress = {"epoch": epoch, "read": self._read_count, "digest": self.digest, "is_used_up": False}
        return progress | {"ranks": self._snapshot_ranks, "state": copy.deepcopy(self._dataset.state_dict())}

    def _rewind(self) -> None:
        """Put a stream that has a state back at its start."""
        if self._has_state:
            self._dataset.load_state_dict(copy.deepcopy(self._initial_state))

    def _samples(self, epoch: int, snapshot: Snapshot | None = None) -> Iterator[Any]:
        """Yield this rank's samples of one epoch, from its start or from `snapshot`, each under a seed of its own."""
        dataset = self._dataset
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if snapshot:
            dataset.load_state_dict(copy.deepcopy(snapshot["state"]))
        self._read_count = snapshot["read"] if snapshot else 0
        iterator = None
        for index in itertools.islice(itertools.count(), self._read_count, self._limit):
            seeding.seed_all(seeding.derive(self._seed, self._name, epoch, index))
            if iterator is None:  # `__iter__` runs under the first sample's seed, since it may draw random numbers too.
                previous, self._iterator = self._iterator, iter(dataset)
                # If `__iter__` always returns the same generator, the constructor's peek has used up its first samples.
                # Put those samples back in front.
                is_same_generator = previous is self._iterator and previous is not dataset
                iterator = itertools.chain(self._peeked if is_same_generator else [], self._iterator)
                self._peeked = []
            sample = next(iterator, _END)
            if sample is _END:
                return
            heartbeat()
            self._read_count = index + 1
            yield sample


class StreamBatches:
    """The training batches of `stream`, in the batch sizes of `trainer`. `warn` is told of an inexact resume."""

    def __init__(self, stream: Stream, trainer: TrainerConfig, warn: Callable[[str], None]) -> None:
        self._stream, self._trainer, self._warn = stream, trainer, warn

    def steps_until(self, position: Position, epochs: int, step: int = 1) -> int | None:
        """Return None: the steps from `position` and `step` to the end of `epochs` depend on the unknown length."""
        return None

    def starting_at(self, position: Position, step: int = 1) -> Iterator[Batch]:
        """Collective. Yield this rank's batches from `position` on, without end. The first is for `step`.

        Raises `Refusal` if an epoch has less than one batch.
        """
        stream, sizes = self._stream, self._trainer.batch_sizes
        # Short batches are kept if each rank has its own stream, since one of those may end long before another.
        keeps_short = not (self._trainer.drop_last and stream.is_shared)
        epoch, offset = position
        resumed = self._resume(position)
        while True:
            batches = stream.global_batches(
                Position(epoch, offset), sizes, step, self._trainer.micro_batch_size, resumed
            )
            batches = itertools.takewhile(lambda batch: keeps_short or batch.samples == batch.size, batches)
            current = next(batches, None)
            if current is None and not offset:
                cause = f"data.train yields less than one batch of {sizes.at(step)} in epoch {epoch + 1}."
                raise Refusal(cause, "Lower trainer.batch_size, or set trainer.drop_last=false.")
            while current:
                following = next(batches, None)  # One batch is read ahead, to know whether `current` ends the epoch.
                offset, step = offset + current.size, step + 1
                after = Position(epoch, offset) if following else Position(epoch + 1, 0)
                yield Batch(current.parts, DataLoaderState.at(after, stream.snapshot) if stream.snapshot else after)
                current = following
            epoch, offset, resumed = epoch + 1, 0, None

    def _resume(self, position: Position) -> Iterator[Any] | None:
        """Return the epoch's samples from `position` on, if the stream can get there through its own state."""
        if not (isinstance(position, DataLoaderState) and "read" in position.state):
            return None
        snapshot = position.state
        resumed = self._stream.resume(snapshot, self._warn)
        is_from_last_epoch = snapshot["epoch"] < position.epoch
        if resumed and (is_from_last_epoch or snapshot["is_used_up"]):
            _skip(resumed)  # Read on to the end as the saved run did, since that may change the stream's state.
        return None if is_from_last_epoch else resumed


def _skip(samples: Iterator[Any]) -> None:
    """Read and discard the samples, and leave the random generators as they were."""
    with phase("data"), seeding.preserved():
        deque(samples, maxlen=0)


def digest_of(samples: list[Any], depth: int = 0) -> str:
    """Return a hash of the contents of `samples`, which is equal in any process. `depth` counts nested objects."""
    digest = hashlib.sha256()
    for leaf in tree_leaves(samples):
        if isinstance(leaf, torch.Tensor):
            digest.update(tensor_bytes(leaf))
        elif isinstance(leaf, np.ndarray) and leaf.dtype == object:  # Its bytes are addresses.
            digest.update(digest_of([leaf.tolist()], depth).encode())
        elif hasattr(leaf, "tobytes"):  # a NumPy array or a Pillow image
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            digest.update(repr(leaf).encode())
        elif depth < 3 and not callable(leaf):  # a dataclass, or any other object with attributes
            names = [*getattr(leaf, "__dict__", ()), *getattr(type(leaf), "__slots__", ())]
            if names:
                digest.update(digest_of([getattr(leaf, name, None) for name in names], depth + 1).encode())
    return digest.hexdigest()
