"""What the command layer hands to the ranks, and the first things that they build from it."""

import dataclasses
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness import seeding
from harness.config import targets
from harness.config.parse import differences
from harness.config.schema import Config
from harness.data.loading import splits
from harness.data.loading.batches import MapBatches, MapValidation, MicroBatch, Split
from harness.data.loading.streams import Stream, StreamBatches, StreamValidation
from harness.distributed.world import World
from harness.errors import Refusal, listing
from harness.tasks.task import Task
from harness.training.learner import Learner


@dataclass(frozen=True)
class JobSpec:
    config: Config
    folder: Path
    template: dict[str, Any]  # the config with its references to other keys kept, for eval.py to override
    swept: dict[str, Any]  # the settings that vary in this job's sweep
    restarted: bool = False
    quiet: bool = False  # other jobs share the terminal


def prepare(config: Config, world: World) -> None:
    """Collective. Refuse ranks that were started with different configs."""
    own = dataclasses.asdict(config)
    changed = differences(world.broadcast_from_main(lambda: own), own)
    if changed := {key: pair for key, pair in changed.items() if not key.startswith("launch.")}:
        listed = listing(f"{key} ({first!r} against {second!r})" for key, (first, second) in changed.items())
        raise Refusal(f"rank 0 and rank {world.rank} have different configs: {listed}.", "Start all with one command.")
    if config.trainer.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = not config.trainer.deterministic


class Data:
    """Collective. One of the config's datasets."""

    def __init__(self, name: str, config: Config, world: World, classes: list[str] | None) -> None:
        self._config, self._world = config, world
        limit = config.trainer.max_train_samples if name == "train" else config.trainer.max_val_samples
        with world.main_first(f"build data.{name}"):
            self.split = splits.build(config.data, name, config.seed, limit, classes)
        self.dataset = self.split.dataset
        self.notes = list(getattr(self.dataset, "notes", []))
        self.stream = open_stream(self.split, config, world, limit)
        if self.stream:
            how = "each rank reads all of it and takes its share" if self.stream.shared else "each rank has its own"
            self.notes.append(f"data.{name} is a stream, read in order with no loader workers: {how}")

    def example(self) -> Any:
        with seeding.preserved():
            return self.stream.example if self.stream else self.dataset[0]

    def for_training(self) -> MapBatches | StreamBatches:
        return training_batches(self.split, self.stream, self._config, self._world)

    def for_validation(self) -> Iterable[MicroBatch]:
        return validation_batches(self.split, self.stream, self._config, self._world)


def open_stream(split: Split, config: Config, world: World, limit: int | None = None) -> Stream | None:
    """Collective. None for a dataset with a length, which must be the same on all ranks."""
    lengths = world.gather(split.length)
    if len(set(lengths)) > 1:
        rank = next(rank for rank, length in enumerate(lengths) if length != lengths[0])
        raise Refusal(
            f"data.{split.name} has {lengths[0]} samples on rank 0 but {lengths[rank]} on rank {rank}.",
            "Give every rank the whole dataset; the harness divides it.",
        )
    return Stream(split, config.loader, config.seed, world, limit) if split.length is None else None


def training_batches(split: Split, stream: Stream | None, config: Config, world: World) -> MapBatches | StreamBatches:
    trainer = config.trainer
    if stream:
        return StreamBatches(stream, trainer)
    if trainer.drop_last and (split.length or 0) < trainer.batch_size:
        raise Refusal(
            f"data.train has {split.length} samples, fewer than one batch of {trainer.batch_size}.",
            "Lower trainer.batch_size, or set trainer.drop_last=false.",
        )
    return MapBatches(split, trainer, config.loader, config.seed, world)


def validation_batches(split: Split, stream: Stream | None, config: Config, world: World) -> Iterable[MicroBatch]:
    size = val_batch_size(config, world)
    if stream:
        return StreamValidation(stream, size * world.size)
    return MapValidation(split, size, config.loader, config.seed, world)


def val_batch_size(config: Config, world: World) -> int:
    trainer = config.trainer
    return trainer.val_batch_size or trainer.micro_batch_size or -(-trainer.batch_size // world.size)


def with_model_arguments(config: Config, dataset: Any, example: Any) -> Config:
    return dataclasses.replace(config, model=splits.fill_model_arguments(config.model, dataset, example))


def make_task(config: Config, datasets: list[Any]) -> Task:
    task = Task(targets.factory(config.task)())
    for labels in map(splits.label_range, datasets):
        if labels and hasattr(task.inner, "expect_labels"):  # so that the first forward refuses them, not a late one
            task.inner.expect_labels(*labels)
    return task


def make_learner(config: Config, world: World, datasets: list[Any], initialises: bool) -> Learner:
    """Collective."""
    learner = Learner(
        lambda: targets.build_model(config.model), make_task(config, datasets), config, world, initialises
    )
    model = learner.engine.model
    known = getattr(getattr(model, "config", model), "vocab_size", None)
    needed = max(getattr(dataset, "vocab_size", 0) for dataset in datasets)
    if isinstance(known, int) and needed > known:
        raise Refusal(f"the data has {needed} token ids, but the model only {known}.", "Use the model's own tokenizer.")
    return learner
