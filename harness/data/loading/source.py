"""A dataset as the ranks use it: checked to be the same on all of them, and cut into each one's batches."""

import copy
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

from harness import seeding
from harness.config import targets
from harness.config.schema import Config, Spec
from harness.data.loading import fingerprints, splits
from harness.data.loading.batches import Collate, Fetcher, MapBatches, MapValidation, MicroBatch
from harness.data.loading.mixing import DrawFetcher, Draws, Mixture, MixtureBatches
from harness.data.loading.streams import Stream, StreamBatches, StreamValidation
from harness.distributed.world import World
from harness.errors import Refusal


class DataSource:
    """Collective. `name` is its key under `data`. `dataset` is the dataset itself, or a spec that builds it.

    Its labels are renumbered to follow `classes`, if those are given.
    """

    def __init__(
        self,
        name: str,
        dataset: Any,
        collate: Collate | Spec | str | None,
        config: Config,
        world: World,
        classes: list[str] | None = None,
    ) -> None:
        self._config, self._world = config, world
        self.weight: float | None = None  # in a mixture, if this is the validation set of one of its sources
        trainer = config.trainer
        limit = trainer.max_train_samples if name == "train" else None
        limit = trainer.max_val_samples if name.startswith("val") else limit
        self.batch_of_one_process = _batch_of_one_process(config)
        self._validations: dict[bool, Iterable[MicroBatch]] = {}  # kept, with their workers
        if targets.is_spec(dataset):
            with world.main_first(f"build data.{name}"):
                self.split = splits.build({name: dataset, "collate": collate}, name, config.seed, limit, classes)
        else:
            self.split = splits.describe(name, dataset, collate, limit, classes)
        self.dataset = self.split.dataset
        self.classes = splits.classes_of(self.dataset)
        self.notes = list(getattr(self.dataset, "notes", []))
        # With a limit, a mixture is the plain dataset of its first draws.
        self._is_mixed = isinstance(self.dataset, Mixture) and self.split.length == len(self.dataset)
        self._require_same_length()
        self._stream = (
            Stream(self.split, config.loader, config.seed, world, limit) if self.split.length is None else None
        )
        if self._stream:
            how = "each rank reads all of it and takes its share" if self._stream.shared else "each rank has its own"
            idle = "trainer.shuffle and loader.workers have" if name == "train" else "loader.workers has"
            self.notes.append(f"data.{name} is a stream, read in its own order, so {idle} no effect on it: {how}")

    def with_config(self, config: Config) -> "DataSource":
        """The same data, for a config whose micro-batch size has been settled."""
        twin = copy.copy(self)
        twin._config, twin.batch_of_one_process = config, _batch_of_one_process(config)
        return twin

    @cached_property
    def fingerprints(self) -> dict[str, dict[str, Any]]:
        """What a checkpoint records of the data. Not collective."""
        if self._stream and not isinstance(getattr(self.dataset, "fingerprint", None), str):
            return {self.split.name: {"samples": None, "digest": self._stream.digest[:16]}}
        return fingerprints.of_split(self.split)

    def example(self) -> Any:
        """The first sample."""
        with seeding.preserved():
            return self._stream.example if self._stream else self.dataset[0]

    def some_samples(self, most: int, place: float) -> list[Any]:
        """Up to so many, and no more than a rank validates at once, from this share of the way through the data.

        They are the same on all ranks. Of a stream, they are its first.
        """
        if self._stream:
            return self._stream.first_samples[: min(most, val_batch_size(self._config, self._world))]
        indices = range(min(most, val_batch_size(self._config, self._world), self.split.length or 0))
        start = int(place * ((self.split.length or 0) - len(indices)))
        with seeding.preserved():
            return [Fetcher(self.split, self._config.seed).sample(0, start + index) for index in indices]

    def for_training(self, warn: Callable[[str], None] = print) -> MapBatches | StreamBatches:
        """Global batches of `trainer.batch_size`, epoch after epoch."""
        trainer, length = self._config.trainer, self.split.length or 0
        if self._stream:
            return StreamBatches(self._stream, trainer, warn)
        if trainer.drop_last and length < trainer.batch_size:
            raise Refusal(
                f"data.train has {length} samples, fewer than one batch of {trainer.batch_size}.",
                "Lower trainer.batch_size, or set trainer.drop_last=false.",
            )
        return (MixtureBatches if self._is_mixed else MapBatches)(
            self.split, trainer, self._config.loader, self._config.seed, self._world
        )

    def training_fetcher(self) -> Fetcher:
        """What gives the samples behind the indices of a fresh run's batches."""
        seed, shuffle = self._config.seed, self._config.trainer.shuffle
        if self._is_mixed:
            return DrawFetcher(self.split, seed, Draws(self.dataset, seed, shuffle))
        return Fetcher(self.split, seed)

    def for_validation(self, together: bool = False) -> Iterable[MicroBatch]:
        """Each sample once, on one of the ranks. `together`, the ranks share each of one process's batches."""
        config, world = self._config, self._world
        size = self.batch_of_one_process if together else val_batch_size(config, world)
        if self._stream:
            return StreamValidation(self._stream, size if together else size * world.data_size)
        if together not in self._validations:
            self._validations[together] = MapValidation(self.split, size, together, config.loader, config.seed, world)
        return self._validations[together]

    def _require_same_length(self) -> None:
        lengths = self._world.gather(self.split.length)
        if len(set(lengths)) > 1:
            rank = next(rank for rank, length in enumerate(lengths) if length != lengths[0])
            raise Refusal(
                f"data.{self.split.name} has {lengths[0]} samples on rank 0 but {lengths[rank]} on rank {rank}.",
                "Give every rank the whole dataset; the harness divides it.",
            )


def val_batch_size(config: Config, world: World) -> int:
    """The samples that a rank validates at once."""
    trainer = config.trainer
    return trainer.val_batch_size or trainer.micro_batch_size or -(-trainer.batch_size // world.data_size)


def _batch_of_one_process(config: Config) -> int:
    trainer = config.trainer
    return trainer.val_batch_size or trainer.micro_batch_size or trainer.batch_size
