"""`harness.Trainer`: what the commands run, what callbacks are given, and what the Python API builds."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, SupportsFloat

import numpy as np
import torch
from torch import Tensor, nn

from harness import pulse
from harness.checkpoint import downloads, remote, shared
from harness.checkpoint import folder as checkpoints
from harness.compat.torch_names import tree_leaves, tree_map_only
from harness.config.schema import Config, Spec
from harness.data.loading import splits
from harness.data.loading.batches import Batch, Collate, MicroBatch, cut_own_batch
from harness.data.loading.order import Position
from harness.data.loading.source import DataSource
from harness.distributed.environment import was_restarted
from harness.distributed.world import current_world
from harness.engines.shards import gather_whole
from harness.errors import Refusal
from harness.init import state_dicts
from harness.optim.groups import OptimizerFactory
from harness.optim.norms import norms_by_name
from harness.tasks.task import Task, TaskAdapter
from harness.training import arguments, data_sets, inheritance
from harness.training import recipe as recipes
from harness.training.assembly import Assembly, assemble
from harness.training.lifecycle import Lifecycle
from harness.training.run_folder import Resume, RunSpec
from harness.training.stats import StepStats


class Trainer:
    """A model on an engine, with its optimizer, callbacks, loggers and checkpoints.

    Call `fit`, or keep a loop of your own with `batches`, `step`, `validate` and `save`. Every rank must make the
    Trainer, and must make each call whose description starts with "Collective", in the same order.
    """

    def __init__(
        self,
        model: Callable[[], nn.Module] | Spec,
        task: Task | Spec | str | None = None,
        optimizer: OptimizerFactory | Spec | str | None = None,
        *,
        folder: str | Path | RunSpec | None = None,
        save_on_stop: str | Path | None = None,
        **settings: Any,
    ) -> None:
        """Collective. `model` builds the model, and `optimizer` takes parameter groups; by default it is AdamW.

        No `task` means classification. With `resume`, whatever is left out is as the resumed run had it.

        `settings` are sections of the config. `folder` becomes a run's folder, like that of `train.py`. Without one,
        `save_on_stop` names a folder of checkpoints, for a stop signal and for `fit`.
        """
        world = current_world()
        run = RunSpec(Path(folder).resolve(), restarted=was_restarted()) if isinstance(folder, str | Path) else folder
        if not isinstance(self, CommandTrainer):  # a command has done this already
            passed = {key: it for key, it in {"task": task, "optimizer": optimizer}.items() if it is not None}
            settings = inheritance.completed(passed | settings, run, world)
            task, optimizer = settings.pop("task", None), settings.pop("optimizer", None)
        self._recipe = recipe = recipes.read_arguments(model, task, optimizer, settings, has_folder=run is not None)
        home = run.checkpoints if run else Path(save_on_stop).resolve() if save_on_stop else None
        recipes.refuse_unusable_settings(recipe, world, run is not None, save_on_stop is not None)
        self._parts = parts = assemble(self, recipe, run, home, world, in_script=not isinstance(self, CommandTrainer))
        self._loop, self._world = parts.loop, world
        self._lifecycle, self._loads = Lifecycle(parts, recipe), 0
        self.rank: int = world.rank
        self.world_size: int = world.size
        self.device: torch.device = world.device
        self.folder: Path | None = run.folder if run else None
        pulse.set_phase("your loop")
        world.stop_points.enable(can_save=home is not None)

    @property
    def config(self) -> Config:
        """The settings, as frozen dataclasses."""
        return self._loop.config

    @property
    def model(self) -> nn.Module:
        """The model itself. Call it through `predict` or `run`. Using a sharded parameter's values is collective."""
        return self._parts.engine.model

    @property
    def task(self) -> Any:
        """The task object."""
        return self._loop.task.inner

    @property
    def steps(self) -> int:
        """How many steps have been made, counting those before a resume."""
        return self._loop.progress.step

    @property
    def epochs(self) -> int:
        """How many whole passes over the training data have been made."""
        return self._loop.progress.epoch

    @property
    def metrics(self) -> dict[str, float]:
        """The last validation's metrics, and the last value logged under every other name."""
        return self._loop.progress.metrics | self._loop.reporter.latest

    @property
    def should_stop(self) -> bool:
        """Whether `max_steps` or `max_epochs` is reached, or a callback has asked for a stop. Alike on all ranks."""
        return self._loop.cadence.ends

    @property
    def lr(self) -> float:
        """The learning rate of the next update. Set it on all ranks; the schedule then goes on in proportion."""
        self._loop.updater.finish_pending_step()
        return self._loop.updater.schedule.next_update().lr

    @lr.setter
    def lr(self, value: SupportsFloat) -> None:
        self._loop.updater.finish_pending_step()
        self._loop.updater.schedule.set_lr(arguments.number(value, "the learning rate"))

    def fit(
        self,
        train: Any = None,
        val: Any = None,
        collate: Collate | None = None,
        *,
        val_sets: Mapping[str, Any] | None = None,
        test: Any = None,
    ) -> dict[str, Any]:
        """Collective. Train, validate, log and save as `train.py` does, and return what summary.json holds.

        Without datasets it takes those of the `data` setting. On a stop signal it saves and raises `Stopped`.
        """
        self._refuse_while_busy("fit")
        loop, lifecycle = self._loop, self._lifecycle
        if loop.home is None and (keys := self._recipe.changed_among("checkpoint.every", "checkpoint.every_minutes")):
            raise Refusal(f"{keys[0]} is set, but there is nowhere to save.", "Pass folder=... to the Trainer.")
        train_data = self._training_data(train, collate)
        given = {"val": val, "val_sets": val_sets, "test": test, "collate": collate or self._recipe.data.get("collate")}
        sets = self._parts.sets.replaced_by(
            data_sets.build(given, self.config, self._world, self._parts.record.classes)
        )
        monitor = lifecycle.admit_evaluated_data(sets)
        batches = self._batches(train_data, measures_length=True)
        lifecycle.require_schedule(has_validation=bool(sets.validation))
        if loop.home:
            loop.checkpoints.claim(loop.home)
        lifecycle.start_fit(next(iter(sets.validation.values()), None), monitor)
        with lifecycle.ending_on_stop(is_fit=True), contextlib.closing(batches):  # type: ignore[type-var]
            loop.fit(batches, sets.validation)
            if sets.test:
                lifecycle.test(sets.test)
        return lifecycle.end_training(None, is_fit=True)

    def batches(self, dataset: Any = None, collate: Collate | None = None) -> Iterator[Batch]:
        """Collective. This rank's share of each global batch, from the present position and without end."""
        data = self._training_data(dataset, collate)
        start = partial(self._batches, data, measures_length=not self.config.trainer.max_steps)

        def following_loads(batches: Iterator[Batch], loads: int) -> Iterator[Batch]:
            while True:
                with contextlib.closing(batches):  # type: ignore[type-var]
                    while loads == self._loads:
                        yield next(batches)
                batches, loads = start(), self._loads  # `load` has moved the position

        return following_loads(start(), self._loads)

    def step(
        self,
        batch: Any,
        samples: int | None = None,
        *,
        loss: Callable[[nn.Module, Any], Tensor] | None = None,
        count: Callable[[Any], int] | None = None,
    ) -> StepStats:
        """Collective. One update, from one of `batches`, or from this rank's own batch of `samples` samples.

        `loss(model, micro_batch)` stands in for the task's. It is a mean over `count(micro_batch)` things: by default
        what the task counts if one was given, and otherwise the samples.
        """
        self._refuse_while_busy("step")
        arguments.check_step(samples, loss, count)
        loop, is_ours = self._loop, isinstance(batch, Batch)
        self._lifecycle.start_own_loop(with_own_batches=not is_ours)
        parts, after = (batch.parts, batch.after) if is_ours else (self._micro_batches(batch, samples), None)
        with self._lifecycle.ending_on_stop(is_fit=False):
            stats = loop.step(parts, after, self._task_with(loss, count), is_fitting=False)
            loop.save_if(False, wait=True)
        return stats

    def validate(self, dataset: Any = None, collate: Collate | None = None, name: str = "val") -> dict[str, float]:
        """Collective. Exact metrics under `name`/, the same on all ranks. They are logged, unless a callback asks."""
        self._world.checked_barrier("validate")
        loop, known = self._loop, self._parts.record.classes
        own_classes = set(splits.classes_of(dataset) or ())
        sets = {name + prefix.removeprefix("val"): it for prefix, it in self._parts.sets.validation.items()}
        if dataset is not None:
            sets = {name: self._source("val", dataset, collate, known if own_classes <= set(known or ()) else None)}
        elif name == "test" and self._parts.sets.test:
            sets = {name: self._parts.sets.test}
        if not sets:
            raise Refusal("there is no data to validate on.", "Pass a dataset, or set data.val.")
        for data in sets.values():
            self._lifecycle.admit(data)
        if loop.hooks.running or loop.evaluator.is_active:
            return loop.metrics_of(sets, may_stop=False)
        self._lifecycle.open()
        with self._lifecycle.ending_on_stop(is_fit=False):
            metrics = loop.validate(sets, is_the_runs=name == "val")
            loop.save_if(False, wait=True)
        return metrics

    def predict(self, *inputs: Any, **keywords: Any) -> Any:
        """Collective. The model's output for this rank's inputs, as in `run`. Tensors are moved to the device."""
        inputs, keywords = self._loop.evaluator.to_device((inputs, keywords))
        return self.run(lambda model: model(*inputs, **keywords))

    def run(self, function: Callable[[nn.Module], Any]) -> Any:
        """Collective. `function(model)` with no gradients, in the run's precision, and with the model as validated."""
        with self._evaluating(None):
            return self._parts.engine.run(function)

    def evaluating(self, ema: bool = True) -> contextlib.AbstractContextManager[None]:
        """Collective. Switch once for all `predict` and `run` calls in the block. `ema=False`: the plain weights."""
        return self._evaluating(ema)

    def gradient_norms(self) -> dict[str, float]:
        """Collective. Each trainable parameter's gradient norm, before clipping. For `on_before_update`."""
        if self._loop.hooks.running != "on_before_update":
            raise Refusal(
                "there are no gradients at this point.", "Call gradient_norms in a callback's on_before_update."
            )
        self._world.checked_barrier("measure the gradients")
        trainable = [shard for shard in self._parts.engine.shards if shard.param.trainable]
        return norms_by_name(self._loop.updater.optimizer.gradients, trainable, self._world)

    def weight_norms(self) -> dict[str, float]:
        """Collective. Each parameter's norm."""
        self._world.checked_barrier("measure the weights")
        self._parts.engine.settle()
        shards = [shard for shard in self._parts.engine.shards if not shard.param.teacher]
        return norms_by_name([(shard, shard.values) for shard in shards], shards, self._world)

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Record numbers under the present step, in metrics.jsonl and the loggers. Only rank 0's are written."""
        self._loop.reporter.log(arguments.logged_values(values))

    def log_text(self, tag: str, text: str) -> None:
        """Give rank 0's text to the loggers that take text."""
        self._loop.reporter.show([(tag, str(text))], self.steps)

    def log_image(self, tag: str, image: np.ndarray) -> None:
        """Give rank 0's picture to the loggers that take pictures: height x width x 3, uint8 or from 0 to 1."""
        self._loop.reporter.show([(tag, arguments.image(tag, image))], self.steps)

    def request_save(self) -> None:
        """From a callback, on any one rank or all: have all ranks save at this step."""
        if self._loop.home is None:
            raise Refusal("a save was requested, but there is nowhere to save.", "Pass folder=... to the Trainer.")
        self._loop.hooks.request(save=True)

    def request_stop(self) -> None:
        """From a callback, on any one rank or all: make this step the last. `fit` validates, saves and finishes."""
        self._loop.hooks.request(stop=True)

    def save(self, folder: str | Path | None = None) -> Path:
        """Collective. Write `folder`/step-N, and keep the latest `checkpoint.keep` there. By default, the run's own."""
        self._refuse_while_busy("save", "In a callback, call trainer.request_save().")
        self._world.checked_barrier("save")
        target = self._loop.home if folder is None else arguments.path(folder, "save").resolve()
        if target is None:
            raise Refusal("there is nowhere to save.", "Pass a folder to save, or to the Trainer.")
        self._lifecycle.open()
        self._loop.checkpoints.claim(target)
        return self._loop.save(target, wait=True)

    def load(self, path: str | Path, missing_ok: bool = False, which: Literal["latest", "best"] = "latest") -> bool:
        """Collective. Go on from a checkpoint, or a folder's newest sound or best one. Returns whether it did."""
        self._refuse_while_busy("load")
        loop, world, is_url = self._loop, self._world, remote.is_url(path)
        path = path if is_url else arguments.path(path, "load")
        world.checked_barrier("load")
        loop.updater.finish_pending_step()
        loop.finish_saving()
        if missing_ok and not world.broadcast_from_main(lambda: downloads.holds_any(str(path))):
            return False
        found, manifest = shared.choose(path, which, world, self._parts.console.warn, to_resume=True)
        self._parts.record.resumed_from(Resume(found, manifest))
        loop.checkpoints.load(found, manifest)
        self._loads += 1
        if found != path and which == "latest" and not is_url:  # a folder that this run now continues
            world.broadcast_from_main(lambda: checkpoints.set_aside_after(found.parent, self.steps))
            loop.checkpoints.own(found.parent)
        return True

    def state_dict(self) -> dict[str, Any]:
        """Collective. The whole model's `state_dict()`, on the CPU of every rank."""
        engine = self._parts.engine
        self._world.checked_barrier("gather the state dict")
        engine.settle(thoroughly=True)
        with self._loop.updater.optimizer.evaluating():
            state = {
                shard.name: gather_whole(shard, shard.values, self._world).float().cpu()
                for shard in engine.shards
                if not engine.layout.is_tasks(shard.name)
            }
        state |= {alias: state[name] for alias, name in engine.layout.aliases.items()}
        state |= {
            name: it.cpu() for name, it in self._parts.buffers.agreed().items() if not engine.layout.is_tasks(name)
        }
        naming, added = state_dicts.describe(engine)
        added = copy.deepcopy(tree_map_only(Tensor, Tensor.cpu, added))
        added = self._world.broadcast_from_main(lambda: added) if state_dicts.is_customised(engine.model) else added
        return {key: state[name] for key, name in naming.keys(state).items()} | added

    def close(self) -> None:
        """Collective. End the run for the callbacks and loggers. Done anyway when the launched function returns."""
        self._lifecycle.close()

    @contextlib.contextmanager
    def _evaluating(self, ema: bool | None) -> Iterator[None]:
        if not self._loop.evaluator.is_active:
            self._world.checked_barrier("run the model")
        with self._loop.evaluator.active(ema):
            yield

    def _source(self, name: str, dataset: Any, collate: Collate | None, classes: list[str] | None) -> DataSource:
        return DataSource(name, dataset, collate or self._recipe.data.get("collate"), self.config, self._world, classes)

    def _training_data(self, dataset: Any, collate: Collate | None) -> DataSource:
        data = self._parts.train if dataset is None else self._source("train", dataset, collate, None)
        if data is None:
            raise Refusal("there is no data to train on.", "Pass a dataset, or set data.train.")
        self._lifecycle.admit_training_data(data)
        return data

    def _batches(self, data: DataSource, measures_length: bool) -> Iterator[Batch]:
        loop, batches = self._loop, data.for_training(self._parts.console.warn)
        if measures_length:
            epochs = loop.cadence.max_epochs
            left = batches.steps_until(loop.progress.position, epochs) if epochs else None
            limits = [self.config.trainer.max_steps, None if left is None else self.steps + left]
            total = min(filter(None, limits), default=None)
            per_epoch = batches.steps_until(Position(0, 0), 1)
            loop.updater.schedule.set_length(total, -(-total // per_epoch) if total and per_epoch else epochs)
        return loop.reporter.meter.timed(batches.starting_at(loop.progress.position))

    def _micro_batches(self, batch: Any, samples: int | None) -> list[MicroBatch]:
        if samples is None:
            first = next((it for it in tree_leaves(batch) if isinstance(it, Tensor) and it.dim()), None)
            if first is None:
                raise Refusal(
                    "the batch has no tensor that shows how many samples it holds.", "Pass samples=N to step."
                )
            samples = len(first)
        size = self.config.trainer.micro_batch_size
        parts = cut_own_batch(batch, samples, size, self._world) if size else None
        if size and parts is None:
            self._lifecycle.note(
                "trainer.micro_batch_size has no effect on a batch that is not all tensors with a row a sample"
            )
        return parts or [MicroBatch(batch, range(samples))]

    def _task_with(self, loss: Callable[..., Tensor] | None, count: Callable[[Any], int] | None) -> TaskAdapter:
        if loss is None and count is None:
            return self._loop.task
        count = count or (getattr(self.task, "count", None) if self._recipe.has_own_task else None)
        return TaskAdapter(SimpleNamespace(loss=loss or self.task.loss, **({"count": count} if count else {})))

    def _refuse_while_busy(self, action: str, cure: str = "Call it from outside.") -> None:
        if self._loop.hooks.running or self._loop.evaluator.is_active:
            raise Refusal(f"`{action}` cannot be called inside a callback, or inside `evaluating`.", cure)


class CommandTrainer(Trainer):
    """The Trainer of a command. No script of the user's holds it, so only their task and callbacks reach the model."""


def parts_of(trainer: Trainer) -> Assembly:
    """A trainer's insides, for `harness verify`, the tests and the benchmarks. They are not public."""
    return trainer._parts
