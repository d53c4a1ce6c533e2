"""Loading a map-style dataset's batches for one rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from harness import seeding
from harness.compat.torch_names import tree_leaves, tree_map
from harness.config.schema import LoaderConfig, TrainerConfig
from harness.data.loading.order import Order, Position, deal, micro_batch_count, split
from harness.data.loading.workers import Loader
from harness.distributed.world import World
from harness.pulse import heartbeat

Collate = Callable[[list[Any]], Any]


class MicroBatch(NamedTuple):
    """Collated samples, and their indices.

    One with no indices is padding: real samples that weigh nothing, so that this rank makes the others' calls too.
    """

    data: Any
    indices: Sequence[int]


class Batch(NamedTuple):
    """This rank's share of one step."""

    parts: list[MicroBatch]
    after: Position


@dataclass(frozen=True)
class Split:
    """A dataset, with what it takes to batch it. `length` is None for an iterable dataset."""

    name: str
    dataset: Any
    collate: Collate
    length: int | None
    collate_may_draw: bool = True  # random numbers; the harness's own function does not


class Request(NamedTuple):
    """One batch to load: the indices of each micro-batch, and those that stand in for an empty one."""

    epoch: int
    groups: list[Sequence[int]]
    padding: Sequence[int]
    after: Position


class Fetcher:
    """Builds a request's batch. Each sample is drawn under a seed of its own, wherever and whenever that happens."""

    def __init__(self, split: Split, seed: int) -> None:
        self._split, self._seed = split, seed
        self._is_random = getattr(split.dataset, "is_random", True)
        self.may_draw = self._is_random or split.collate_may_draw

    def fetch(self, request: Request) -> Batch:
        """Load and collate the request's samples."""
        parts = []
        for group in request.groups:
            samples = [self.sample(request.epoch, index) for index in group or request.padding]
            parts.append(MicroBatch(self._split.collate(samples), group))
        return Batch(parts, request.after)

    def sample(self, epoch: int, index: int) -> Any:
        """One sample. It leaves the generators seeded."""
        heartbeat()
        if self._is_random:
            seeding.seed_all(seeding.derive(self._seed, self._split.name, epoch, index))
        return self._split.dataset[index]


class MapBatches:
    """Training batches of a dataset that has a length."""

    def __init__(self, split: Split, trainer: TrainerConfig, loader: LoaderConfig, seed: int, world: World) -> None:
        self._order = Order(split.length or 0, trainer.batch_size, seed, trainer.shuffle, trainer.drop_last)
        self._fetcher = Fetcher(split, seed)
        self._trainer, self._loader, self._world = trainer, loader, world

    def steps_until(self, position: Position, epochs: int) -> int | None:
        """The steps from a position to the end of so many epochs."""
        if position.epoch >= epochs:
            return 0
        order = self._order
        whole_epochs = (epochs - position.epoch - 1) * order.steps_in(order.length)
        return max(0, order.steps_in(order.length - position.offset)) + whole_epochs

    def starting_at(self, position: Position) -> Iterator[Batch]:
        """This rank's batches from a position on, without end."""
        world, micro = self._world, self._trainer.micro_batch_size
        requests = (
            # Padding has two samples, as BatchNorm refuses one.
            Request(epoch, deal(indices, world.data_rank, world.data_size, micro), (indices * 2)[:2], after)
            for epoch, indices, after in self._order.batches(position)
        )
        return iter(Loader(self._fetcher.fetch, requests, self._loader, world, self._fetcher.may_draw))


class MapValidation:
    """Validation batches of `batch_size`, which are the same on any rank count.

    They are dealt out in turn; or if the ranks work on each `together`, each is divided among them.
    """

    def __init__(
        self, source: Split, batch_size: int, together: bool, loader: LoaderConfig, seed: int, world: World
    ) -> None:
        everything, rank, ranks = range(source.length or 0), world.data_rank, world.data_size
        size = batch_size if together else batch_size * ranks
        rounds = (everything[start : start + size] for start in everything[::size])
        groups = [split(it, ranks)[rank] if together else it[rank * batch_size :][:batch_size] for it in rounds]
        requests = [Request(0, [group], [0], Position()) for group in groups]
        self._loader = Loader(Fetcher(source, seed).fetch, requests, loader, world)

    def __iter__(self) -> Iterator[MicroBatch]:
        return (batch.parts[0] for batch in self._loader)


def cut_own_batch(data: Any, samples: int, micro_batch_size: int, world: World) -> list[MicroBatch] | None:
    """Collective. A batch that the user made, as micro-batches, equally many on all ranks.

    None unless every rank's batch is nothing but tensors with a row for each sample.
    """
    has_rows = samples and all(isinstance(it, torch.Tensor) and it.shape[:1] == (samples,) for it in tree_leaves(data))
    sizes = world.gather(samples if has_rows else 0)
    if not all(sizes):
        return None
    groups = split(range(samples), micro_batch_count(max(sizes), micro_batch_size))
    rows = [list(group) or [0, 0] for group in groups]
    return [MicroBatch(tree_map(itemgetter(own), data), group) for own, group in zip(rows, groups, strict=True)]


def to_device(data: Any, device: torch.device, channels_last: bool) -> Any:
    """A batch with its tensors on the device. Copies to a GPU do not block."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.to(device) if hasattr(leaf, "to") else leaf
        layout = torch.channels_last if channels_last and leaf.dim() == 4 else torch.preserve_format
        return leaf.to(device, non_blocking=True, memory_format=layout)

    return data if device.type == "cpu" and not channels_last else tree_map(move, data)
