"""Loading a map-style dataset's batches for one rank."""

import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from harness import seeding
from harness.compat.torch_names import tree_map
from harness.config.schema import LoaderConfig, TrainerConfig
from harness.data.loading.order import Order, Position, deal
from harness.distributed import environment, failure, signals
from harness.distributed.world import World
from harness.errors import HarnessError
from harness.pulse import heartbeat, phase

Collate = Callable[[list[Any]], Any]


class MicroBatch(NamedTuple):
    """With no indices it is padding: real samples that weigh nothing, so that this rank makes the same calls."""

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


class Request(NamedTuple):
    epoch: int
    groups: list[Sequence[int]]
    padding: Sequence[int]
    after: Position


class Fetcher(Dataset):
    """Builds a request's batch. Each sample is drawn under a seed of its own, wherever and whenever that happens."""

    def __init__(self, split: Split, seed: int, rank: int) -> None:
        self._split, self._seed, self._rank = split, seed, rank
        self._is_random = getattr(split.dataset, "is_random", True)

    def __getitem__(self, request: Request) -> Batch | HarnessError:
        if torch.utils.data.get_worker_info() is None:
            with seeding.preserved():
                return self.fetch(request)
        try:
            return self.fetch(request)
        except Exception as error:  # DataLoader would flatten it into a string
            traceback.print_exc()
            return failure.explain(error, f"a loader worker of rank {self._rank}", "while loading data")

    def fetch(self, request: Request) -> Batch:
        parts = []
        for group in request.groups:
            samples = [self._sample(request.epoch, index) for index in group or request.padding]
            parts.append(MicroBatch(self._split.collate(samples), group))
        return Batch(parts, request.after)

    def _sample(self, epoch: int, index: int) -> Any:
        heartbeat()
        if self._is_random:
            seeding.seed_all(seeding.derive(self._seed, self._split.name, epoch, index))
        return self._split.dataset[index]


class MapBatches:
    """Training batches of a dataset that has a length."""

    def __init__(self, split: Split, trainer: TrainerConfig, loader: LoaderConfig, seed: int, world: World) -> None:
        self._order = Order(split.length or 0, trainer.batch_size, seed, trainer.shuffle, trainer.drop_last)
        self._fetcher, self._trainer, self._loader, self._world = (
            Fetcher(split, seed, world.rank),
            trainer,
            loader,
            world,
        )

    def steps_until(self, position: Position, epochs: int) -> int | None:
        if position.epoch >= epochs:
            return 0
        order = self._order
        whole_epochs = (epochs - position.epoch - 1) * order.steps_in(order.length)
        return max(0, order.steps_in(order.length - position.offset)) + whole_epochs

    def starting_at(self, position: Position) -> Iterator[Batch]:
        world, micro = self._world, self._trainer.micro_batch_size
        requests = (
            # Padding has two samples, as BatchNorm refuses one.
            Request(epoch, deal(indices, world.rank, world.size, micro), (indices * 2)[:2], after)
            for epoch, indices, after in self._order.batches(position)
        )
        return _checked(_data_loader(self._fetcher, requests, self._loader, world))


class MapValidation:
    """Validation batches. They are the same on any rank count, and dealt out in turn."""

    def __init__(self, split: Split, batch_size: int, loader: LoaderConfig, seed: int, world: World) -> None:
        everything = range(split.length or 0)
        starts = range(world.rank * batch_size, len(everything) + world.rank * batch_size, batch_size * world.size)
        requests = [Request(0, [everything[start : start + batch_size]], [0], Position()) for start in starts]
        self._loader = _data_loader(Fetcher(split, seed, world.rank), requests, loader, world)

    def __iter__(self) -> Iterator[MicroBatch]:
        return (batch.parts[0] for batch in _checked(self._loader))


def to_device(data: Any, device: torch.device, channels_last: bool) -> Any:
    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.to(device) if hasattr(leaf, "to") else leaf
        layout = torch.channels_last if channels_last and leaf.dim() == 4 else torch.preserve_format
        return leaf.to(device, non_blocking=True, memory_format=layout)

    return data if device.type == "cpu" and not channels_last else tree_map(move, data)


def _data_loader(fetcher: Fetcher, requests: Iterable[Request], config: LoaderConfig, world: World) -> DataLoader:
    computing = torch.get_num_threads() if world.device.type == "cpu" else 1
    spare = max(0, environment.cores_per_rank(world.local_size) - computing)
    workers = min(8, spare) if config.workers is None else config.workers
    with_workers: dict[str, Any] = {
        "prefetch_factor": config.prefetch,
        "persistent_workers": True,
        "worker_init_fn": _start_worker,
        "multiprocessing_context": "fork" if sys.platform == "linux" else None,
    }
    return DataLoader(
        fetcher,
        batch_size=None,
        sampler=requests,
        collate_fn=_as_it_is,
        num_workers=workers,
        pin_memory=world.device.type == "cuda",
        generator=torch.Generator(),  # or starting an iterator would draw from the run's
        **(with_workers if workers else {}),
    )


def _checked(loader: DataLoader) -> Iterator[Batch]:
    batches = iter(loader)
    while True:
        with phase("data"):
            batch = next(batches, None)
            if isinstance(batch, HarnessError):
                raise batch
        if batch is None:
            return
        yield batch


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_worker(_: int) -> None:
    signals.die_with_parent(os.getppid())
    for number in signals.STOP_SIGNALS:  # a scheduler signals every process, and the rank needs data until it has saved
        signal.signal(number, signal.SIG_IGN)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
