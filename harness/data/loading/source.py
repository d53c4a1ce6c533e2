"""`DataSource`, through which the trainer and the commands get batches from any kind of dataset."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any

import numpy as np

from harness import seeding
from harness.config import targets
from harness.config.schema import Spec, TrainerConfig
from harness.config.sections import DataSettings
from harness.data.loading import fingerprints, sizes, splits
from harness.data.loading.batches import Collate, Fetcher, MapBatches, MapValidation, MicroBatch
from harness.data.loading.mixing import Mixture, MixtureBatches
from harness.data.loading.order import shuffled
from harness.data.loading.samplers import Samplers
from harness.data.loading.streams import Stream, StreamBatches
from harness.distributed.world import World
from harness.errors import Refusal

_STOCHASTIC_BATCH_SIZE = 8  # small enough to fit on one rank, however many ranks share the global batch


class DataSource:
    """Collective. One dataset, checked to have the same length on all ranks, and the batches that this rank gets.

    Args:
        name: The dataset's key under `data`, such as "train" or "val".
        dataset: A map-style dataset, a `Mixture`, an iterable dataset, or a spec that builds one of these.
        collate: The collate function, its dotted name, or a spec that builds it. None uses the dataset's own `collate`
            method, or else the default.
        settings: The batch sizes, the limits on samples, the loader's settings and the seed.
        world: The ranks that share the data.
        classes: The training data's class names. If given, the dataset's labels are renumbered to follow them.

    Attributes:
        split: The dataset with its collate function and its limit.
        classes: The dataset's class names, if it has any.
        notes: Messages about the data for the user.
        weight: If this is the validation set of one source of a mixture, that source's weight. The caller sets it.
        may_change: Whether the user's code can change the dataset while the run goes on. The caller sets it.

    Raises:
        Refusal: `dataset` is no dataset, is empty, or differs in length between the ranks.
    """

    def __init__(
        self,
        name: str,
        dataset: Any,
        collate: Collate | Spec | str | None,
        settings: DataSettings,
        world: World,
        classes: list[str] | None = None,
    ) -> None:
        self._settings, self._world, self.seed = settings, world, settings.seed
        self.weight: float | None = None
        self.may_change = False
        self._samplers = Samplers(settings.loader)
        self.set_val_batch_sizes(settings.trainer)
        self._validations: dict[tuple[int, bool], MapValidation] = {}  # Only the last one used is kept.
        limit = None
        if name == "train":
            limit = settings.trainer.max_train_samples
        elif name.startswith("val"):
            limit = settings.trainer.max_val_samples
        if targets.is_spec(dataset):
            with world.main_first(f"build data.{name}"):
                split = splits.build({name: dataset, "collate": collate}, name, self.seed, limit, classes)
        else:
            split = splits.as_split(name, dataset, collate, limit, classes)
        self.split = dataclasses.replace(split, spread_limit=settings.trainer.limits_take == "spread")
        self.dataset = split.dataset
        self.classes = splits.classes_of(self.dataset)
        self.notes = list(getattr(self.dataset, "notes", []))
        # A mixture that a limit cuts short does not count as one here, and is loaded like any other map-style dataset.
        self._is_mixture = isinstance(self.dataset, Mixture) and split.length == len(self.dataset)
        lengths = world.gather(split.length)
        for rank, length in enumerate(lengths):
            if length != lengths[0]:
                cause = f"data.{name} has {lengths[0]} samples on rank 0 but {length} on rank {rank}."
                raise Refusal(cause, "Give every rank the whole dataset; the harness divides it.")
        self._stream = Stream(self.split, settings, world, limit) if split.length is None else None
        if self._stream:
            how = "each rank reads all of it and takes its share"
            if not self._stream.is_shared:
                how = "each rank has its own. If the streams differ only by an unseeded shuffle, samples repeat"
            unused = "trainer.shuffle and loader.workers have" if name == "train" else "loader.workers has"
            self.notes.append(f"data.{name} is a stream, read in its own order, so {unused} no effect on it: {how}")

    def with_settings(self, settings: DataSettings) -> "DataSource":
        """Return the same data with the batch sizes of `settings`, once `auto` has chosen the micro-batch size."""
        source = copy.copy(self)
        source._settings = settings
        source.set_val_batch_sizes(settings.trainer)
        return source

    def set_val_batch_sizes(self, trainer: TrainerConfig) -> None:
        """Set, from `trainer`, the two validation batch sizes that do not depend on the number of ranks.

        Some validation results depend on how the samples are batched, and must still be equal on any number of ranks.
        If one sample's values depend on the other samples of its batch, validation uses `single_process_batch_size`,
        which is the size that a single process would use. If the task draws random numbers during validation, it uses
        `stochastic_batch_size`.
        """
        self.single_process_batch_size = trainer.val_batch_size or trainer.micro_batch_size or trainer.batch_size
        self.stochastic_batch_size = trainer.val_batch_size or min(_STOCHASTIC_BATCH_SIZE, trainer.batch_size)

    @cached_property
    def fingerprints(self) -> dict[str, dict[str, Any]]:
        """What a checkpoint records of the data; see `fingerprints.of_split`. Not collective."""
        if self._stream and not fingerprints.states_fingerprint(self.dataset):
            return {self.split.name: {"samples": None, "digest": self._stream.digest[:16]}}
        return fingerprints.of_split(self.split)

    @property
    def preparation(self) -> dict[str, Any]:
        """How the dataset prepares its samples, such as its tokenizer or its image size, if it says so."""
        preparation = getattr(self.dataset, "preparation", None)
        return preparation if isinstance(preparation, dict) else {}

    @property
    def val_batch_size(self) -> int:
        """The number of samples that a rank validates at once."""
        return val_batch_size(self._settings.trainer, self._world)

    def example(self) -> Any:
        """Return the first sample, and leave the random generators as they were."""
        with seeding.preserved():
            return self._stream.first_samples[0] if self._stream else self.dataset[0]

    def samples_by_size(self, thoroughly: bool) -> list[Any]:
        """Return up to three samples of different sizes, the largest last. `thoroughly` is as in `sizes.by_size`."""
        return sizes.by_size(self.split, self._stream.first_samples if self._stream else None, thoroughly)

    def sample_sets(self, size: int, attempt: int = 0) -> list[list[Any]]:
        """Return up to four lists of samples, on which the start-up checks can try out the user's code.

        Each list has at least two samples, and at most `size`.

        All ranks get the same samples. They come from all over the data, and differ for each `attempt`, except that a
        stream always gives its first samples.
        """
        if self._stream:
            samples = self._stream.first_samples
        else:
            length = self.split.length or 0
            positions = shuffled(np.arange(min(4 * size, length)), length, seeding.derive("trial", attempt))
            fetcher = Fetcher(self.split, self._settings.seed)
            with seeding.preserved():
                samples = [fetcher.sample(0, self.split.dataset_index(position)) for position in positions.tolist()]
        if len(samples) == 1:
            samples = samples * 2
        return [samples[start : start + size] for start in range(0, len(samples) - 1, size)][:4]

    def for_training(self, warn: Callable[[str], None] = print) -> MapBatches | StreamBatches:
        """Return this rank's parts of the global batches, epoch after epoch.

        `warn` is called with a message if the state that a stream saves of itself is not enough for an exact resume.
        Raises `Refusal` if a map-style dataset is too short for one batch.
        """
        loader = self._settings.loader
        if loader.sampler is not None:
            if self._stream or isinstance(self.dataset, Mixture):
                raise Refusal("loader.sampler cannot draw from a stream or a mixture.", "Leave it out.")
            if not self._settings.trainer.shuffle:
                raise Refusal("loader.sampler draws at random, but trainer.shuffle is false.", "Leave one of them out.")
        if loader.sampler_seed is not None and (loader.sampler is not None or self._stream or self._is_mixture):
            raise Refusal("loader.sampler_seed cannot order a stream, a mixture or a sampler's draws.", "Leave it out.")
        if self._stream:
            return StreamBatches(self._stream, self._settings.trainer, warn)
        batches_class = MixtureBatches if self._is_mixture else MapBatches
        return batches_class(self.split, self._settings, self._world, self.may_change, self._samplers)

    def for_validation(self, size: int, together: bool = False) -> Iterable[MicroBatch]:
        """Return this rank's micro-batches for one pass, in which all ranks together see each sample once.

        The data is cut into batches of `size`, which the ranks take in turn. With `together`, each batch is divided
        among all ranks instead. For a stream, the result has no length, and iterating over it is collective.
        """
        if self._stream:
            return self._stream.validation_batches(size, together)
        if self.may_change or (size, together) not in self._validations:
            batches = MapValidation(self.split.with_current_length(), size, together, self._settings, self._world)
            self._validations = {(size, together): batches}
        return self._validations[size, together]

    @cached_property
    def collate_is_random(self) -> bool:
        """Whether the collate function draws random numbers, as one that masks tokens does."""
        if not self.split.collate_may_be_random:
            return False
        samples = [self.example(), self.example()]
        with seeding.preserved(), seeding.tracking_use() as has_drawn, contextlib.suppress(Exception):
            self.split.collate(samples)
            return has_drawn()
        return False  # The function has raised. The loader will meet that error too, and report it.


def val_batch_size(trainer: TrainerConfig, world: World) -> int:
    """Return the number of samples that each rank of `world` validates at once, under the settings of `trainer`."""
    return trainer.val_batch_size or trainer.micro_batch_size or -(-trainer.batch_size // world.data_size)
