"""A model on an engine, with everything that a checkpoint holds. The commands and the Python API both drive one."""

import dataclasses
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness import pulse, seeding
from harness.checkpoint import folder, matching
from harness.checkpoint.dcp import DcpFolder, SaveItem
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.saver import Saver
from harness.compat import allocator
from harness.compat.torch_names import default_group_timeout
from harness.config.schema import Config
from harness.data.loading.batches import MicroBatch
from harness.distributed.store import FOREVER
from harness.distributed.world import World
from harness.engines import precision, registry
from harness.init import weights
from harness.init.construction import LARGE, Factory, construct
from harness.optim.sharded import OptimizerFactory, ShardOptimizer
from harness.pulse import phase
from harness.reporting.summary import versions
from harness.tasks.task import Task
from harness.training import buffers
from harness.training.progress import Progress
from harness.training.step import Updater
from harness.training.validation import Validation, validate


class Learner:
    updater: Updater  # once start_training has been called

    def __init__(self, factory: Factory, task: Task, config: Config, world: World, initialises: bool = True) -> None:
        """Collective. Unless it `initialises` them, the weights have no values until a checkpoint is loaded."""
        self.task, self.config, self.world = task, config, world
        self.progress = Progress()
        self.saver = Saver(world)
        number_format = precision.choose(config.precision, world.device)
        built = construct(factory, config.seed, config.init.mode, world)
        weights.freeze(built.model, config.trainer.freeze)
        weights.require_same_model(built.model, world)
        unset = {name for name, it in built.model.named_parameters() if it.is_meta} - built.pending
        with default_group_timeout(FOREVER):
            self.engine = engine = registry.engine_class(config.engine)(
                built.model, config.engine, number_format, world
            )
        self.origin = built.how
        if initialises:
            pretrained = weights.open_pretrained(built.model, engine.layout, config.init, world)
            fresh = [shard for shard in engine.shards if not pretrained or shard.name not in pretrained.keys]
            built.fill(fresh, world)
            for shard in (shard for shard in fresh if shard.name in unset):  # the constructor left it on meta
                shard.values.fill_(torch.nan)
            if pretrained:
                with phase("load"):
                    pretrained.load(engine.shards, engine.layout.buffers)
                self.origin += f"; {pretrained.summary}"
            weights.require_sound(engine)
        engine.root.train()
        self._seed_dropout()

    def start_training(self, factory: OptimizerFactory) -> None:
        """The optimizer is made only here, over the shards, so it never holds parameters that wrapping replaced."""
        optimizer = ShardOptimizer(factory, self.engine.shards, whole=self.engine.group_size == 1)
        self.updater = Updater(self.engine, self.task, optimizer, self.config.trainer, self.progress)
        if self.world.device.type == "cpu" and sum(shard.shape.numel() for shard in self.engine.shards) < LARGE:
            allocator.keep_freed_memory()  # it costs a few percent more memory, which a large model may not have

    @contextmanager
    def as_validated(self) -> Iterator[None]:
        """Collective. The model as validation sees it: with agreed buffers, and the moving average if there is one."""
        with ExitStack() as stack:
            if hasattr(self, "updater"):
                stack.enter_context(buffers.in_agreement(self.engine, self.updater.has_seen_data))
                if self.updater.ema:
                    stack.enter_context(self.updater.ema.in_use())
            yield

    def validate(self, batches: Iterable[MicroBatch], keeps_records: bool = False) -> Validation:
        """Collective."""
        self.world.checked_barrier("validate")
        with self.as_validated():
            return validate(self.engine, self.task, batches, self.config.trainer.channels_last, keeps_records)

    def state_dict(self) -> dict[str, Tensor]:
        """Collective. The whole model on the CPU of every rank, under its own names."""
        self.world.checked_barrier("gather the state dict")
        state = {shard.name: weights.gather(shard, shard.values, self.world) for shard in self.engine.shards}
        state |= {alias: state[name] for alias, name in self.engine.layout.aliases.items()}
        return state | {name: it.cpu() for name, it in buffers.agreed(self.engine, self.updater.has_seen_data).items()}

    def save(self, checkpoints: Path, extra: Manifest, wait: bool) -> Path:
        """Collective. `extra` goes into the manifest."""
        self.world.checked_barrier("save")
        self.updater.finish_pending_step()
        self.saver.wait()
        target, best_step = folder.path_of(checkpoints, self.progress.step), self.progress.best_step
        with phase("save"):
            parts = self._parts(buffers.agreed(self.engine, self.updater.has_seen_data))
            keep = self.config.checkpoint.keep
            self.saver.save(
                target, parts, self._manifest() | extra, lambda: folder.prune(checkpoints, keep, best_step), wait
            )
        return target

    def load_weights(self, path: Path, ema: bool = False) -> DcpFolder:
        """From a verified checkpoint."""
        stored, layout = DcpFolder(path), self.engine.layout
        keys = {key.removeprefix("model."): key for key in stored.shapes if key.startswith("model.")}
        match = matching.pair(weights.shapes_of(layout), layout.aliases, stored.shapes, keys)
        match.require(
            f"the checkpoint {path}", [], [], "Use the run's own model settings, or load it with init.weights."
        )
        averaged = {name: f"ema.{name}" for name in match.keys if ema and f"ema.{name}" in stored.shapes}
        chosen = {name: [averaged.get(name, found[0])] for name, found in match.keys.items()}
        self.engine.release()
        with phase("load"):
            weights.Pretrained(stored, chosen, "").load(self.engine.shards, layout.buffers)
        return stored

    def restore(self, path: Path, manifest: Manifest) -> None:
        """Collective. Everything, from a verified checkpoint."""
        self.world.checked_barrier("load")
        stored, updater = self.load_weights(path), self.updater
        with phase("load"):
            updater.optimizer.restore(stored, manifest["optimizer"])
            if updater.ema:
                updater.ema.restore(stored)
        if updater.scaler and manifest["scaler"]:
            updater.scaler.load_state_dict(updater.scaler.state_dict() | manifest["scaler"])
        vars(self.progress).update(manifest["progress"])
        pulse.set_step(self.progress.step)
        if manifest["world_size"] != self.world.size:
            self._seed_dropout()
            return
        prefix = f"rank.{self.world.rank}."
        own = {key.removeprefix(prefix): stored.tensor(key) for key in stored.shapes if key.startswith(prefix)}
        buffers.assign(self.engine, {key.removeprefix("buffers."): it for key, it in own.items() if "buffers." in key})
        seeding.restore({key.removeprefix("rng."): it for key, it in own.items()}, self.world.device)
        updater.has_seen_data = bool(own["fed"])

    def _seed_dropout(self) -> None:
        seeding.seed_all(
            seeding.derive(self.config.seed, "rank", self.world.rank, self.progress.step), self.world.device
        )

    def _parts(self, agreed: dict[str, Tensor]) -> Iterator[SaveItem]:
        for shard in self.engine.shards:
            if shard.shape.numel() or self.world.is_main:
                yield SaveItem(
                    f"model.{shard.name}",
                    shard.shape,
                    shard.start + shard.owned_slice.start,
                    shard.values[shard.owned_slice],
                )
        yield from self.updater.optimizer.parts()
        yield from self.updater.ema.parts() if self.updater.ema else ()
        own = {f"rng.{name}": state for name, state in seeding.capture(self.world.device).items()}
        own["fed"] = torch.tensor(self.updater.has_seen_data)
        for name, buffer in self.engine.layout.buffers.items():
            if self.world.is_main:
                yield SaveItem.whole(f"model.{name}", agreed[name])
            if not torch.equal(buffer, agreed[name]):
                own[f"buffers.{name}"] = buffer
        yield from (SaveItem.whole(f"rank.{self.world.rank}.{name}", tensor) for name, tensor in own.items())

    def _manifest(self) -> Manifest:
        scaler = self.updater.scaler.state_dict() if self.updater.scaler else None
        model_config: Any = getattr(self.engine.model, "config", None)
        return {
            "progress": dataclasses.asdict(self.progress),
            "engine": self.config.engine.name,
            "precision": self.engine.precision.name,
            "world_size": self.world.size,
            "device": self.world.device.type,
            "optimizer": self.updater.optimizer.describe(),
            "scaler": scaler and {key: scaler[key] for key in ("scale", "_growth_tracker")},
            "ema": self.updater.ema is not None,
            "aliases": self.engine.layout.aliases,
            "parameters": sum(shard.shape.numel() for shard in self.engine.shards),
            "transformers_config": model_config.to_diff_dict() if hasattr(model_config, "to_diff_dict") else None,
            "versions": versions(),
        }
