"""A dataset as the ranks use it: checked to be the same on all of them, and cut into each one's batches."""

from collections.abc import Iterable
from typing import Any

from harness import seeding
from harness.config import targets
from harness.config.schema import Config, Spec
from harness.data.loading import splits
from harness.data.loading.batches import Collate, MapBatches, MapValidation, MicroBatch
from harness.data.loading.streams import Stream, StreamBatches, StreamValidation
from harness.distributed.world import World
from harness.errors import Refusal


class DataSource:
    """Collective. `name` is "train" or "val". `dataset` is the dataset itself, or a spec that builds it.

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
        limit = config.trainer.max_train_samples if name == "train" else config.trainer.max_val_samples
        if targets.is_spec(dataset):
            with world.main_first(f"build data.{name}"):
                self.split = splits.build({name: dataset, "collate": collate}, name, config.seed, limit, classes)
        else:
            self.split = splits.describe(name, dataset, collate, limit, classes)
        self.dataset = self.split.dataset
        self.classes = splits.classes_of(self.dataset)
        self.notes = list(getattr(self.dataset, "notes", []))
        self._require_same_length()
        self._stream = (
            Stream(self.split, config.loader, config.seed, world, limit) if self.split.length is None else None
        )
        if self._stream:
            how = "each rank reads all of it and takes its share" if self._stream.shared else "each rank has its own"
            idle = "trainer.shuffle and loader.workers have" if name == "train" else "loader.workers has"
            self.notes.append(f"data.{name} is a stream, read in its own order, so {idle} no effect on it: {how}")

    def example(self) -> Any:
        """The first sample."""
        with seeding.preserved():
            return self._stream.example if self._stream else self.dataset[0]

    def for_training(self) -> MapBatches | StreamBatches:
        """Global batches of `trainer.batch_size`, epoch after epoch."""
        trainer, length = self._config.trainer, self.split.length or 0
        if self._stream:
            return StreamBatches(self._stream, trainer)
        if trainer.drop_last and length < trainer.batch_size:
            raise Refusal(
                f"data.train has {length} samples, fewer than one batch of {trainer.batch_size}.",
                "Lower trainer.batch_size, or set trainer.drop_last=false.",
            )
        return MapBatches(self.split, trainer, self._config.loader, self._config.seed, self._world)

    def for_validation(self) -> Iterable[MicroBatch]:
        """Each sample once, on one of the ranks. It can be iterated again."""
        size = val_batch_size(self._config, self._world)
        if self._stream:
            return StreamValidation(self._stream, size * self._world.data_size)
        return MapValidation(self.split, size, self._config.loader, self._config.seed, self._world)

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
