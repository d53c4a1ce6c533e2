"""The types of batches, and the loading of one rank's batches from a map-style dataset.

The rank lists the indices of each of its batches in a `BatchRequest`. A `Fetcher`, which usually runs in a loader
worker, turns the request into a `Batch`. The random generators are seeded anew for each sample, so that augmentation
does not depend on the number of ranks or workers.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch.utils.data import ConcatDataset, Subset

from harness import seeding
from harness.compat.torch_names import tree_leaves, tree_map
from harness.config.sections import DataSettings
from harness.data.loading.order import (
    Position,
    SampleOrder,
    Sampler,
    micro_batch_count,
    rank_micro_batches,
    split_evenly,
)
from harness.data.loading.workers import Loader
from harness.data.mixup import Mixup
from harness.distributed.world import World
from harness.engines.plain_state import is_user_class
from harness.errors import Refusal
from harness.liveness import heartbeat

Collate = Callable[[list[Any]], Any]


class MicroBatch(NamedTuple):
    """Collated samples, and their indices in the dataset.

    A micro-batch with no indices is *padding*. It holds real samples whose weight is zero, so that a rank that has run
    out of samples still makes the same collective calls as the others.
    """

    data: Any
    indices: Sequence[int]


class Batch(NamedTuple):
    """This rank's part of one global batch: its micro-batches, and the position in the data after that batch."""

    parts: list[MicroBatch]
    after: Position


@dataclass(frozen=True)
class Split:
    """A dataset, with everything that is needed to make batches of it.

    Attributes:
        name: The dataset's key under `data`, such as "train". It is part of each sample's seed.
        dataset: A map-style or an iterable dataset.
        collate: Makes a batch from a list of samples.
        length: How many samples are used, or None for an iterable dataset.
        collate_may_be_random: Whether `collate` may draw random numbers. The harness's default function draws none.
        limit: The most samples to use, from `trainer.max_train_samples` or `trainer.max_val_samples`.
        spread_limit: Whether a limit takes its samples from all over the dataset, and not from its start.
    """

    name: str
    dataset: Any
    collate: Collate
    length: int | None
    collate_may_be_random: bool = True
    limit: int | None = None
    spread_limit: bool = False

    def dataset_index(self, position: int) -> int:
        """Return the dataset's index of the sample at `position` among the `length` samples that are used.

        With `spread_limit`, the dataset is cut into `length` equal ranges, and each range gives one sample. That sample
        is chosen at random, since evenly spaced samples could all have one label. Every run makes the same choice.
        """
        if not (self.spread_limit and self.length and self.length == self.limit):
            return position
        start, stop = (edge * len(self.dataset) // self.length for edge in (position, position + 1))
        return start + seeding.derive("limit", position) % (stop - start)

    def with_current_length(self) -> "Split":
        """Return this split with `length` measured again, since the user's code may have resized the dataset."""
        return replace(self, length=min(len(self.dataset), self.limit or len(self.dataset)))


class BatchRequest(NamedTuple):
    """The samples of one `Batch` that is to be loaded.

    Attributes:
        epoch: The batch's epoch, which is part of each sample's seed.
        groups: For each micro-batch, its samples' positions in the split.
        padding: The positions of the samples to load in place of an empty group.
        after: The position in the data after this batch.
        pairs: Only for a dataset with mixup. Maps each position in `groups` to the pair that it belongs to. If the
            samples at 7 and 3 are mixed with each other, then both 7 and 3 map to `(7, 3)`.
    """

    epoch: int
    groups: list[Sequence[int]]
    padding: Sequence[int]
    after: Position
    pairs: Mapping[int, tuple[int, int]] | None = None


class Fetcher:
    """Loads samples of `split`, each under a seed of its own that is derived from the run's `seed`.

    A dataset whose `is_random` is False is not seeded, which saves time.

    `has_draws` says that the requests come from a sampler. A sampler may draw one sample several times in an epoch, and
    each copy needs a seed of its own. So a request then lists `position + split.length * draw` in place of each
    position, where `draw` numbers the epoch's draws from 1.

    Attributes:
        may_be_random: Whether loading a batch may seed or use the global random generators.
    """

    def __init__(self, split: Split, seed: int, has_draws: bool = False) -> None:
        self._split, self._seed, self._has_draws = split, seed, has_draws
        self._is_random = getattr(split.dataset, "is_random", True)
        self.may_be_random = self._is_random or split.collate_may_be_random

    def fetch(self, request: BatchRequest) -> Batch:
        """Load and collate the samples of `request`.

        Raises:
            RuntimeError: The user's code has raised StopIteration, which a loader would take for the end of the data.
        """
        try:
            return self._fetch(request)
        except StopIteration as error:
            failure = RuntimeError(f"data.{self._split.name} raised StopIteration for a sample that it should have")
            raise failure.with_traceback(error.__traceback__) from None

    def _fetch(self, request: BatchRequest) -> Batch:
        parts = []
        for group in request.groups:
            positions = group or request.padding
            indices = [self._locate(position)[0] for position in positions]
            if request.pairs and group:
                pairs = [request.pairs[position] for position in group]
                mixed = {pair: self._mixed(request.epoch, pair) for pair in dict.fromkeys(pairs)}
                samples = [mixed[pair][pair.index(position)] for pair, position in zip(pairs, group, strict=True)]
            elif self._has_draws:
                samples = [self._load(self._split.dataset, request.epoch, *self._locate(at)) for at in positions]
            else:
                samples = [self.sample(request.epoch, index) for index in indices]
            # A random collate function needs a seed. If the dataset is random, loading its last sample has set one.
            if self._split.collate_may_be_random and not self._is_random:
                seeding.seed_all(seeding.derive(self._seed, self._split.name, request.epoch, indices[-1]))
            parts.append(MicroBatch(self._split.collate(samples), indices if group else group))
        return Batch(parts, request.after)

    def sample(self, epoch: int, index: int) -> Any:
        """Return the sample at `index` as it is in `epoch`. The global random generators are not restored."""
        return self._load(self._split.dataset, epoch, index)

    def _locate(self, position: int) -> tuple[int, ...]:
        """Return the dataset's index for a position in a request, followed by the number of its draw if it has one."""
        if not self._has_draws:
            return (self._split.dataset_index(position),)
        draw, position = divmod(position, self._split.length or 1)
        return self._split.dataset_index(position), draw

    def _load(self, dataset: Any, epoch: int, index: int, *draw: int) -> Any:
        heartbeat()
        if self._is_random:
            seeding.seed_all(seeding.derive(self._seed, self._split.name, epoch, index, *draw))
        # A DataLoader prefers `__getitems__`, so the user may have put a transform there. If the method returns a whole
        # batch and not a list of samples, `__getitem__` is used.
        whole = dataset
        while type(whole) is Subset:
            whole = whole.dataset
        if callable(method := getattr(whole, "__getitems__", None)) and is_user_class(method):
            samples = dataset.__getitems__([index])
            if isinstance(samples, list) and len(samples) == 1:
                return samples[0]
        return dataset[index]

    def _mixed(self, epoch: int, pair: tuple[int, int]) -> list[Any]:
        """Return the two samples of a `pair`, each mixed with the other."""
        dataset = self._split.dataset
        samples = [self._load(dataset.unmixed, epoch, *self._locate(position)) for position in pair]
        # The mixing needs no seed of its own, since the random generators have just been seeded for the second sample.
        return dataset.mix_pair(*samples)


class MapBatches:
    """The training batches of a map-style dataset, for one rank.

    Args:
        split: The training data.
        settings: The batch sizes, the loader's settings and the seed.
        world: The ranks that share each global batch.
        may_change: Whether the user's code may change the dataset between epochs. If so, the loader workers are started
            anew for each epoch, because each worker holds a copy of the dataset and would not see the change.
        sampler_for: Takes the split at its present length, and returns the sampler of `loader.sampler`, or None.

    Raises:
        Refusal: The dataset is too short for one batch.
    """

    def __init__(
        self,
        split: Split,
        settings: DataSettings,
        world: World,
        may_change: bool,
        sampler_for: Callable[[Split], Sampler | None],
    ) -> None:
        self._sampler_for = sampler_for
        self._split, self._settings, self._world, self._may_change = split, settings, world, may_change
        self._order = self._order_of(split)

    def steps_until(self, position: Position, epochs: int, step: int = 1) -> int | None:
        """Return the number of steps until `epochs` whole epochs are done, if `step` begins at `position`."""
        return self._order.steps_until(position, epochs, step)

    def starting_at(self, position: Position, step: int = 1) -> Iterator[Batch]:
        """Yield this rank's batches from `position` on, without end. The first is for `step`."""
        while True:
            self.set_epoch(position.epoch)
            order = self._order
            fetcher = Fetcher(self._split, self._settings.seed, has_draws=order.sampler is not None)
            requests = (self._request(*batch) for batch in self._global_batches(order, position, step))
            loader = Loader(
                fetcher.fetch, requests, self._settings.loader, self._world, fetcher.may_be_random, is_training=True
            )
            for batch in loader:
                position, step = batch.after, step + 1
                yield batch

    def set_epoch(self, epoch: int) -> None:
        """Call the dataset's `set_epoch` with `epoch` if it has that method, and measure the dataset again.

        The call has a seed of its own, so a dataset that draws the epoch's samples there draws the same ones on all
        ranks and after a resume.
        """
        if datasets := _with_set_epoch(self._split.dataset):
            with seeding.preserved():
                seeding.seed_all(seeding.derive(self._settings.seed, "set_epoch", epoch))
                for dataset in datasets:
                    dataset.set_epoch(epoch)
            _measure_concatenations(self._split.dataset)
        self._split = self._split.with_current_length()
        self._order = self._order_of(self._split)

    def _request(self, epoch: int, positions: list[int], after: Position) -> BatchRequest:
        """Return this rank's request for the global batch of these `positions`."""
        groups, pairs = self._micro_batches(positions), None
        if isinstance(self._split.dataset, Mixup) and self._settings.trainer.shuffle and len(positions) > 1:
            # Neighbours form the pairs. If one sample is left over, it is mixed with the first.
            own, ring = {position for group in groups for position in group}, [*positions, positions[0]]
            pairs = {at: (ring[place & ~1], ring[place | 1]) for place, at in enumerate(positions) if at in own}
        # Padding has two samples, since BatchNorm refuses a batch of one.
        return BatchRequest(epoch, groups, (positions * 2)[:2], after, pairs)

    def _micro_batches(self, indices: Sequence[int]) -> list[Sequence[int]]:
        world = self._world
        return rank_micro_batches(indices, world.data_rank, world.data_size, self._settings.trainer.micro_batch_size)

    def _global_batches(
        self, order: SampleOrder, position: Position, step: int
    ) -> Iterator[tuple[int, list[int], Position]]:
        """Yield the global batches from `position` and `step` on, for as long as the same workers can load them.

        The workers hold copies of the dataset. So the batches stop at the end of the epoch if the dataset may change or
        has `set_epoch`. Otherwise they never stop.
        """
        for epoch, indices, after in order.batches(position, step):
            yield epoch, indices, after
            if after.epoch > epoch and (self._may_change or _with_set_epoch(self._split.dataset)):
                return

    def _order_of(self, split: Split) -> SampleOrder:
        trainer = self._settings.trainer
        length, largest = split.length or 0, max(trainer.batch_sizes.all)
        if not length or (trainer.drop_last and length < largest):
            cause = f"data.train has {length} samples, fewer than one batch of {largest}."
            raise Refusal(cause, "Lower trainer.batch_size, or set trainer.drop_last=false.")
        sampler, torch_seed = self._sampler_for(split), self._settings.loader.sampler_seed
        return SampleOrder(
            length, trainer.batch_sizes, self._settings.seed, trainer.shuffle, trainer.drop_last, sampler, torch_seed
        )


def _with_set_epoch(dataset: Any) -> list[Any]:
    """Return the datasets whose `set_epoch` has to be called for `dataset`, each once.

    These are `dataset` itself, the sources of a mixture, and what a Subset or a ConcatDataset wraps. A wrapper that has
    its own `set_epoch` is left to pass the call on.
    """
    found = [dataset] if hasattr(dataset, "set_epoch") else []
    parts = []
    if isinstance(sources := getattr(dataset, "sources", None), dict):
        parts = list(sources.values())
    elif not found and isinstance(dataset, Subset | ConcatDataset):
        parts = [dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets
    found += [inner for part in parts for inner in _with_set_epoch(part)]
    return list({id(inner): inner for inner in found}.values())


def _measure_concatenations(dataset: Any) -> None:
    """If `dataset` is a ConcatDataset, renew its record of its parts' lengths, and do the same for those parts."""
    if type(dataset) is ConcatDataset:
        for part in dataset.datasets:
            _measure_concatenations(part)
        dataset.cumulative_sizes = dataset.cumsum(dataset.datasets)  # type: ignore[no-untyped-call]


class MapValidation:
    """One rank's validation batches of a map-style dataset. All ranks have equally many, some of which may be padding.

    The dataset is cut into consecutive batches, which are therefore the same on any number of ranks.

    Args:
        data: The validation data.
        batch_size: The size of the consecutive batches.
        together: Whether each batch is divided among all ranks. Otherwise the ranks take whole batches in turn.
        settings: The loader's settings and the seed.
        world: The ranks that share the work.
    """

    def __init__(self, data: Split, batch_size: int, together: bool, settings: DataSettings, world: World) -> None:
        positions = range(data.length or 0)
        rank, ranks = world.data_rank, world.data_size
        groups: Iterable[Sequence[int]]
        if together:
            groups = (split_evenly(positions[start:][:batch_size], ranks)[rank] for start in positions[::batch_size])
        else:
            groups = (positions[start + rank * batch_size :][:batch_size] for start in positions[:: batch_size * ranks])
        self._requests = [BatchRequest(0, [group], [0], Position()) for group in groups]
        self._loader = Loader(Fetcher(data, settings.seed).fetch, self._requests, settings.loader, world)

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[MicroBatch]:
        return (batch.parts[0] for batch in self._loader)


def split_user_batch(data: Any, samples: int, micro_batch_size: int, world: World) -> list[MicroBatch] | None:
    """Collective. Cut a batch that the user's own loop has made into micro-batches, equally many on all ranks.

    Args:
        data: This rank's batch.
        samples: How many samples the batch has.
        micro_batch_size: The most samples in a micro-batch.
        world: The ranks that take the step.

    Returns:
        The micro-batches. None if any rank's batch holds anything other than tensors with one row for each sample.
    """
    has_rows = all(isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (samples,) for leaf in tree_leaves(data))
    sizes = world.gather(samples if has_rows else 0)
    if not all(sizes):
        return None
    groups = split_evenly(range(samples), micro_batch_count(max(sizes), micro_batch_size))
    # An empty group becomes padding, which holds the first row twice.
    return [MicroBatch(tree_map(itemgetter(list(group) or [0, 0]), data), group) for group in groups]


def to_device(data: Any, device: torch.device, channels_last: bool) -> Any:
    """Return the batch `data` on `device`, without blocking. With `channels_last`, 4-D tensors get that layout."""

    def move(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf.to(device) if hasattr(leaf, "to") else leaf
        layout = torch.channels_last if channels_last and leaf.dim() == 4 else torch.preserve_format
        return leaf.to(device, non_blocking=True, memory_format=layout)

    return data if device.type == "cpu" and not channels_last else tree_map(move, data)
