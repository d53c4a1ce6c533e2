"""Batches from an iterable dataset, whether it gives all ranks the same samples or each its own."""

import collections
import copy
import hashlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from harness import seeding
from harness.compat.torch_names import tree_leaves
from harness.config.schema import LoaderConfig, TrainerConfig
from harness.data.loading.batches import Batch, MicroBatch, Split
from harness.data.loading.order import Bookmark, Position, micro_batch_count, split
from harness.distributed.world import World
from harness.errors import Refusal
from harness.pulse import heartbeat, phase

_END = object()


class Round(NamedTuple):
    """This rank's micro-batches, and all ranks' count of samples."""

    parts: list[MicroBatch]
    samples: int


class Stream:
    """Collective. An iterable dataset, read in the rank's own process, a global batch at a time."""

    def __init__(self, source: Split, config: LoaderConfig, seed: int, world: World, limit: int | None) -> None:
        self._source, self._seed, self._world, self._limit = source, seed, world, limit
        self.last_mark: dict[str, Any] | None = None  # before the last round that was read, even an empty one
        self._iterator: Iterator[Any] | None = None
        self._looked_at: list[Any] = []
        self._read = 0  # samples of this epoch, on this rank
        with seeding.preserved():
            self._fresh = _state_of(source.dataset)
            first = list(itertools.islice(self._samples(0), 8))
            self.rewind()
            self._looked_at = first if self._fresh is _END else []
        self.digest = _fingerprint(first)
        prints = world.gather((self.digest, first[:1]))
        self.example = next((samples[0] for _, samples in prints if samples), _END)
        self.first_samples = world.broadcast(first, next((rank for rank, it in enumerate(prints) if it[1]), 0))
        if self.example is _END:
            raise Refusal(
                f"data.{source.name} is empty: it yields no sample on any rank.", "Check its path and filters."
            )
        alike = len({fingerprint for fingerprint, _ in prints}) == 1
        if config.stream == "shared" and not alike:
            raise Refusal(f"loader.stream=shared, but data.{source.name} differs between ranks.", "Use per_rank.")
        self.shared = alike if config.stream == "auto" else config.stream == "shared"

    def rounds(
        self, epoch: int, size: int, micro: int | None, skip: int = 0, resumed: Iterator[Any] | None = None
    ) -> Iterator[Round]:
        """Collective. Rounds of up to `size` samples over all ranks, after `skip` of them, or as `resumed`."""
        world = self._world
        shares = [len(share) for share in split(range(size), world.data_size)]
        if not self.shared and not shares[-1]:
            raise Refusal(f"each rank reads its own stream, so trainer.batch_size must be at least {world.data_size}.")
        wanted = size if self.shared else shares[world.data_rank]
        samples = self._samples(epoch) if resumed is None else resumed
        passed = skip if self.shared else skip // size * wanted
        with phase("data"), seeding.preserved():
            for _ in itertools.islice(samples, passed if resumed is None else 0):
                pass
        taken, has_ended, self._read = skip, False, self._read if skip else 0
        while True:
            with phase("data"), seeding.preserved():
                is_ahead = resumed is not None and taken == skip  # `resume` has read one sample, and left its mark
                before = self.last_mark if is_ahead or has_ended else self._mark(epoch)
                own = list(itertools.islice(samples, wanted))
            if before:
                # A stream may reset its state at its end, so the mark stays before it, and says so.
                has_ended = has_ended or before["is_used_up"]
                self.last_mark = before | ({"is_used_up": True} if has_ended else {"next": _fingerprint(own[:1])})
            has_ended = has_ended or len(own) < wanted
            own = split(own, world.data_size)[world.data_rank] if self.shared else own  # type: ignore[assignment]
            own_count = [len(own) if rank == world.data_rank else 0 for rank in range(world.data_size)]
            counts = [int(count) for count in world.sum_over_data(own_count)]
            if not sum(counts):
                return
            first = taken + sum(counts[: world.data_rank])
            groups = split(range(len(own)), micro_batch_count(max(counts), micro))
            with phase("data"), seeding.preserved():
                collated = [self._source.collate([own[i] for i in group] or [self.example] * 2) for group in groups]
            indices = [[first + i for i in group] for group in groups]
            yield Round(list(map(MicroBatch, collated, indices)), sum(counts))
            taken += sum(counts)

    def resume(self, mark: dict[str, Any], warn: Callable[[str], None]) -> Iterator[Any] | None:
        """The samples after a mark, through the dataset's `load_state_dict`. None if it must be read again."""
        name, world = f"data.{self._source.name}", self._world
        if (
            self._fresh is _END
            or mark["ranks"] not in (None, world.data_size)
            or (mark["ranks"] is None) != self.shared
        ):
            return None
        with phase("data"), seeding.preserved():
            samples = self._samples(mark["epoch"], mark["read"], mark["state"])
            first, self.last_mark = list(itertools.islice(samples, 1)), mark
        if _fingerprint(first) == mark["next"]:
            return itertools.chain(first, samples)
        if self.digest != mark["digest"]:  # it does not repeat itself, so reading it again would be no better
            warn(f"{name} goes on from its own state, but with another sample than the run would have had next")
            return itertools.chain(first, samples)
        warn(f"the state_dict of {name} loses samples, as one with a shuffle buffer does, so it is read again instead")
        self.rewind()
        return None

    def _mark(self, epoch: int) -> dict[str, Any] | None:
        """What `resume` needs to go on from here."""
        if self._fresh is _END or self._source.name != "train":
            return None
        place = {"epoch": epoch, "read": self._read, "digest": self.digest, "is_used_up": False}
        return place | {
            "ranks": None if self.shared else self._world.data_size,
            "state": _state_of(self._source.dataset),
        }

    def rewind(self) -> None:
        """Put a stream that keeps its place back at its start."""
        if self._fresh is not _END:
            self._source.dataset.load_state_dict(copy.deepcopy(self._fresh))

    def _samples(self, epoch: int, start: int = 0, state: Any = _END) -> Iterator[Any]:
        dataset = self._source.dataset
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if state is not _END:
            dataset.load_state_dict(copy.deepcopy(state))
        iterator, self._read = None, start
        for index in itertools.islice(itertools.count(), start, self._limit):
            seeding.seed_all(seeding.derive(self._seed, self._source.name, epoch, index))
            if iterator is None:
                earlier, self._iterator = self._iterator, iter(dataset)
                # One that always returns the same generator would have lost the samples that were only looked at.
                is_same = earlier is self._iterator and earlier is not dataset
                iterator, self._looked_at = itertools.chain(self._looked_at if is_same else [], self._iterator), []
            if (sample := next(iterator, _END)) is _END:
                return
            heartbeat()
            self._read = index + 1
            yield sample


class StreamBatches:
    """Training batches of an iterable dataset."""

    def __init__(self, stream: Stream, trainer: TrainerConfig, warn: Callable[[str], None]) -> None:
        self._stream, self._trainer, self._warn = stream, trainer, warn

    def steps_until(self, position: Position, epochs: int) -> int | None:
        """None, since a stream's length is not known."""
        return None

    def starting_at(self, position: Position) -> Iterator[Batch]:
        """Collective. A resume goes through the stream's own state, or else reads it again up to `position`."""
        stream, size, (epoch, offset) = self._stream, self._trainer.batch_size, position
        drops = self._trainer.drop_last and stream.shared  # a rank's own stream may end long before another's
        mark = position.state if isinstance(position, Bookmark) and "read" in position.state else None
        resumed = stream.resume(mark, self._warn) if mark else None
        if (
            mark and resumed is not None and (mark["epoch"] < epoch or mark["is_used_up"])
        ):  # the run had read on to the end, and must again
            with phase("data"), seeding.preserved():
                collections.deque(resumed, maxlen=0)
            resumed = resumed if mark["epoch"] == epoch else None
        while True:
            rounds = stream.rounds(epoch, size, self._trainer.micro_batch_size, offset, resumed)
            current = next(rounds, None)
            if (current is None or (drops and current.samples < size)) and not offset:
                raise Refusal(
                    f"data.train yields less than one batch of {size} in epoch {epoch + 1}.",
                    "Lower trainer.batch_size, or set trainer.drop_last=false.",
                )
            while current is not None and (current.samples == size or not drops):
                following, mark = next(rounds, None), stream.last_mark  # to know where the epoch ends
                offset += size
                goes_on = following is not None and (following.samples == size or not drops)
                after = Position(epoch, offset) if goes_on else Position(epoch + 1, 0)
                yield Batch(current.parts, Bookmark.at(after, mark) if mark else after)
                current = following
            epoch, offset, resumed = epoch + 1, 0, None


class StreamValidation:
    """Validation batches of an iterable dataset: one pass, of `round_size` samples over all ranks at a time."""

    def __init__(self, stream: Stream, round_size: int) -> None:
        self._stream, self._round_size = stream, round_size

    def __iter__(self) -> Iterator[MicroBatch]:
        self._stream.rewind()  # the last validation may have stopped short of its end
        return (it.parts[0] for it in self._stream.rounds(0, self._round_size, None))


def _state_of(dataset: Any) -> Any:
    """A copy of its `state_dict`, or _END if it has none."""
    has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
    return copy.deepcopy(dataset.state_dict()) if has_state and not isinstance(dataset, torch.nn.Module) else _END


def _fingerprint(samples: list[Any], depth: int = 0) -> str:
    digest = hashlib.sha256()
    for leaf in tree_leaves(samples):
        if isinstance(leaf, torch.Tensor):
            digest.update(leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, np.ndarray) or hasattr(leaf, "tobytes"):  # also images
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            digest.update(repr(leaf).encode())
        elif depth < 3 and not callable(leaf):  # a dataclass, or any other object
            names = [*getattr(leaf, "__dict__", ()), *getattr(type(leaf), "__slots__", ())]
            digest.update(
                _fingerprint([getattr(leaf, name, None) for name in names], depth + 1).encode() if names else b""
            )
    return digest.hexdigest()
