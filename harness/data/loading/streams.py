"""Batches from an iterable dataset, whether it gives all ranks the same samples or each its own."""

import hashlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from harness import seeding
from harness.compat.torch_names import tree_leaves
from harness.config.schema import LoaderConfig, TrainerConfig
from harness.data.loading.batches import Batch, MicroBatch, Split
from harness.data.loading.order import Position, micro_batch_count, split
from harness.distributed.world import World
from harness.errors import Refusal
from harness.pulse import heartbeat, phase

_END = object()


class Stream:
    """Collective. An iterable dataset, read in the rank's own process, a global batch at a time."""

    def __init__(self, source: Split, config: LoaderConfig, seed: int, world: World, limit: int | None) -> None:
        self._source, self._seed, self._world, self._limit = source, seed, world, limit
        with seeding.preserved():
            first = list(itertools.islice(self._samples(0), 8))
        prints = world.gather((_fingerprint(first), first[:1]))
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

    def rounds(self, epoch: int, size: int, micro: int | None, skip: int = 0) -> Iterator[tuple[list[MicroBatch], int]]:
        """Collective. This rank's micro-batches of up to `size` samples over all ranks, and how many those are."""
        world = self._world
        shares = [len(share) for share in split(range(size), world.data_size)]
        if not self.shared and not shares[-1]:
            raise Refusal(f"each rank reads its own stream, so trainer.batch_size must be at least {world.data_size}.")
        wanted = size if self.shared else shares[world.data_rank]
        samples = self._samples(epoch)
        with phase("data"), seeding.preserved():
            for _ in itertools.islice(samples, skip if self.shared else skip // size * wanted):
                pass
        taken = skip
        while True:
            with phase("data"), seeding.preserved():
                own = list(itertools.islice(samples, wanted))
            own = split(own, world.data_size)[world.data_rank] if self.shared else own  # type: ignore[assignment]
            own_count = [len(own) if rank == world.data_rank else 0 for rank in range(world.data_size)]
            counts = [int(count) for count in world.all_reduce_sum(own_count)]
            if not sum(counts):
                return
            first = taken + sum(counts[: world.data_rank])
            groups = split(range(len(own)), micro_batch_count(max(counts), micro))
            with phase("data"), seeding.preserved():
                collated = [self._source.collate([own[i] for i in group] or [self.example] * 2) for group in groups]
            indices = [[first + i for i in group] for group in groups]
            yield list(map(MicroBatch, collated, indices)), sum(counts)
            taken += sum(counts)

    def _samples(self, epoch: int) -> Iterator[Any]:
        dataset = self._source.dataset
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        iterator = None
        for index in itertools.islice(itertools.count(), self._limit):
            seeding.seed_all(seeding.derive(self._seed, self._source.name, epoch, index))
            iterator = iter(dataset) if iterator is None else iterator
            if (sample := next(iterator, _END)) is _END:
                return
            heartbeat()
            yield sample


class StreamBatches:
    """Training batches of an iterable dataset."""

    def __init__(self, stream: Stream, trainer: TrainerConfig) -> None:
        self._stream, self._trainer = stream, trainer

    def steps_until(self, position: Position, epochs: int) -> int | None:
        """None, since a stream's length is not known."""
        return None

    def starting_at(self, position: Position) -> Iterator[Batch]:
        """Collective. A stream cannot seek, so a resume reads it again up to `position`."""
        size, (epoch, offset) = self._trainer.batch_size, position
        drops = self._trainer.drop_last and self._stream.shared  # a rank's own stream may end long before another's
        while True:
            rounds = self._stream.rounds(epoch, size, self._trainer.micro_batch_size, offset)
            batches = (parts for parts, count in rounds if count == size or not drops)
            current = next(batches, None)
            if current is None and not offset:
                raise Refusal(
                    f"data.train yields less than one batch of {size} in epoch {epoch + 1}.",
                    "Lower trainer.batch_size, or set trainer.drop_last=false.",
                )
            while current is not None:
                following = next(batches, None)  # to know where the epoch ends
                offset += size
                yield Batch(current, Position(epoch, offset) if following else Position(epoch + 1, 0))
                current = following
            epoch, offset = epoch + 1, 0


class StreamValidation:
    """Validation batches of an iterable dataset: one pass, of `round_size` samples over all ranks at a time."""

    def __init__(self, stream: Stream, round_size: int) -> None:
        self._stream, self._round_size = stream, round_size

    def __iter__(self) -> Iterator[MicroBatch]:
        return (parts[0] for parts, _ in self._stream.rounds(0, self._round_size, None))


def _fingerprint(samples: list[Any]) -> str:
    digest = hashlib.sha256()
    for leaf in tree_leaves(samples):
        if isinstance(leaf, torch.Tensor):
            digest.update(leaf.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes())
        elif isinstance(leaf, np.ndarray) or hasattr(leaf, "tobytes"):  # also images
            digest.update(leaf.tobytes())
        elif isinstance(leaf, str | bytes | int | float):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()
