"""`harness.Trainer`, the public class for training. The commands and users' scripts build it, and callbacks receive it.

The Trainer only checks the user's calls and passes them on. `build.py` makes its components, `loop.py` runs the steps,
validations and saves, and `lifecycle.py` starts and ends the run.
"""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import numpy as np
import torch
from torch import Tensor, nn

from harness import liveness
from harness.checkpoint import collective_checks
from harness.checkpoint import folder as checkpoints
from harness.checkpoint.remote import downloads, remote_storage
from harness.compat.torch_names import tree_map_only
from harness.config.schema import Config, Spec
from harness.config.sections import DataSettings
from harness.data.loading import splits
from harness.data.loading.batches import Batch, Collate, MapBatches
from harness.data.loading.order import Position
from harness.data.loading.source import DataSource
from harness.data.loading.streams import StreamBatches
from harness.diagnostics import parallel_checks
from harness.distributed.environment import was_restarted
from harness.distributed.world import current_world
from harness.engines.shards import gather_whole
from harness.errors import Refusal
from harness.init import state_dicts
from harness.optim.groups import OptimizerFactory
from harness.optim.norms import histograms_by_name, norms_by_name
from harness.runs.run_folder import ResumePoint, RunSpec
from harness.tasks.task import Task
from harness.training import argument_checks, evaluation_sets, own_steps, resumed_args, trainer_args
from harness.training.build import TrainerComponents, build_components
from harness.training.lifecycle import SAVING_KEYS, Lifecycle
from harness.training.stats import StepStats


class Trainer:
    """Trains a model with FSDP or DDP (the *engine*), and holds its optimizer, callbacks, loggers and checkpoints.

    Call `fit`, or write a loop of your own with `batches`, `step`, `validate` and `save`. Every rank must make the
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
        """Collective. Build and shard the model, build the optimizer, and load a checkpoint if `resume` is given.

        Args:
            model: A class or function that builds the model, or a dict with a `_target_`.
            task: The task, its name, or a dict with a `_target_`. The default is classification.
            optimizer: A function from parameter groups to an optimizer, an optimizer's name, or a dict with a
                `_target_`. The default is AdamW.
            folder: The run's folder, for metrics, checkpoints and TensorBoard's events, as `train.py` writes them.
            save_on_stop: For a Trainer without a `folder`: where to write the checkpoints of `fit`, and the checkpoint
                that is saved after a stop signal such as SIGTERM.
            **settings: Sections of the config, such as `engine="fsdp2"` or `trainer={"max_steps": 100}`. With `resume`,
                any setting that is left out keeps the value that the resumed run had.

        Raises:
            Refusal: An argument is malformed, or cannot be honoured.
        """
        world = current_world()
        run = RunSpec(Path(folder).resolve(), restarted=was_restarted()) if isinstance(folder, str | Path) else folder
        in_script = not isinstance(self, CommandTrainer)
        # On a resume, the settings that a script leaves out are taken from the checkpoint. A command, such as
        # `harness train`, has filled them in already.
        if in_script:
            passed = {key: value for key, value in {"task": task, "optimizer": optimizer}.items() if value is not None}
            settings = resumed_args.completed(passed | settings, run, world)
            task, optimizer = settings.pop("task", None), settings.pop("optimizer", None)
        self._args = args = trainer_args.read_arguments(model, task, optimizer, settings, has_folder=run is not None)
        world = world.for_engine(args.config.engine)
        checkpoint_dir = run.checkpoints if run else None
        if save_on_stop and not run:
            checkpoint_dir = Path(save_on_stop).resolve()
        trainer_args.refuse_unusable_settings(args, world, run is not None, save_on_stop is not None)
        self._components = components = build_components(self, args, run, checkpoint_dir, world, in_script)
        self._loop, self._world = components.loop, world
        self._lifecycle = Lifecycle(components, args)
        self._loads = 0  # The number of `load` calls so far. The iterators from `batches` restart when it changes.
        self.rank: int = world.rank
        self.world_size: int = world.size
        self.data_rank: int = world.data_rank
        self.data_size: int = world.data_size
        self.device: torch.device = world.device
        self.folder: Path | None = run.folder if run else None
        liveness.set_phase("your loop")
        world.stop_points.enable(can_save=checkpoint_dir is not None)

    def __deepcopy__(self, _memo: dict[int, Any]) -> "Trainer":
        """Return this same Trainer, so that a deep copy of a task or a loss function does not copy a Trainer."""
        return self

    @property
    def config(self) -> Config:
        """The settings, as frozen dataclasses."""
        return self._loop.config

    @property
    def model(self) -> nn.Module:
        """The user's model. Call it through `predict` or `run`. Reading a sharded parameter's values is collective."""
        return self._components.engine.model

    @property
    def task(self) -> Any:
        """The task object."""
        return self._loop.task.inner

    @property
    def train_data(self) -> Any:
        """The training dataset, or None if there is none yet. A change to it takes effect with the next epoch."""
        return self._lifecycle.train.dataset if self._lifecycle.train else None

    @property
    def steps(self) -> int:
        """The number of steps so far, including those before a resume."""
        return self._loop.progress.step

    @property
    def epochs(self) -> int:
        """The number of whole passes over the training data so far."""
        return self._loop.progress.epoch

    @property
    def tokens(self) -> int | None:
        """The number of input tokens so far. It is None if the task or any earlier step did not count tokens."""
        self._loop.updater.finish_pending_step()
        return self._loop.progress.tokens

    @property
    def phase(self) -> str | None:
        """Inside `on_before_update`, the task's phase whose update is about to be made. Otherwise None."""
        return self._components.engine.phase or None

    @property
    def metrics(self) -> dict[str, float]:
        """The last validation's metrics, and the last value logged under every other name."""
        return self._loop.progress.metrics | self._loop.reporter.latest

    @property
    def should_stop(self) -> bool:
        """Whether a limit of the run is reached, such as `max_steps`, or a callback has asked for a stop.

        All ranks get the same answer.
        """
        return self._loop.triggers.ends

    @property
    def lr(self) -> float:
        """The learning rate of the next update.

        If you set the rate, do so on all ranks. If you halve it, for example, all later rates of the schedule are
        halved too.
        """
        self._loop.updater.finish_pending_step()
        return self._loop.updater.schedule.next_update().lr

    @lr.setter
    def lr(self, value: SupportsFloat) -> None:
        self._loop.updater.finish_pending_step()
        self._loop.updater.schedule.set_lr(argument_checks.number(value, "the learning rate"))

    def fit(
        self,
        train: Any = None,
        val: Any = None,
        collate: Collate | None = None,
        *,
        val_sets: Mapping[str, Any] | None = None,
        test: Any = None,
    ) -> dict[str, Any]:
        """Collective. Train, validate, log and save as `train.py` does.

        A dataset that is not passed is taken from the Trainer's `data` setting.

        Args:
            train: The training dataset.
            val: The validation dataset.
            collate: A function that makes a batch from a list of samples.
            val_sets: Further validation datasets, by name.
            test: A dataset that is evaluated once, at the end, with the best weights.

        Returns:
            The content of summary.json.

        Raises:
            Stopped: A stop signal has arrived. The run has been saved if the Trainer has `folder` or `save_on_stop`.
            Refusal: The data or the settings cannot be used.
        """
        self._refuse_while_busy("fit")
        loop, lifecycle = self._loop, self._lifecycle
        if loop.checkpoint_dir is None and (keys := self._args.changed_among(*SAVING_KEYS)):
            raise Refusal(f"{keys[0]} is set, but there is nowhere to save.", "Pass folder=... to the Trainer.")
        train_data = self._training_data(train, collate)
        given = {"val": val, "val_sets": val_sets, "test": test, "collate": collate or self._args.data.get("collate")}
        sets = self._components.sets.replaced_by(
            evaluation_sets.build(given, DataSettings.of(self.config), self._world, self._components.record.classes)
        )
        batches = self._batches(train_data, measures_length=True)
        monitor = lifecycle.admit_evaluated_data(sets)
        lifecycle.require_schedule(has_validation=lifecycle.validates)
        if loop.checkpoint_dir:
            loop.checkpoints.claim(loop.checkpoint_dir)
        lifecycle.start_fit(next(iter(sets.validation.values()), None), monitor)
        with lifecycle.ending_on_stop(is_fit=True), contextlib.closing(batches):  # type: ignore[type-var]
            loop.fit(batches, sets.validation if lifecycle.validates else None)
            if sets.test:
                lifecycle.test(sets.test)
        return lifecycle.end_training(None, is_fit=True)

    def batches(self, dataset: Any = None, collate: Collate | None = None) -> Iterator[Batch]:
        """Collective. Return an endless iterator over this rank's share of each global batch of `dataset`.

        The iterator starts at the run's present position in the data. After a call of `load`, it continues from the
        loaded position. The default dataset is `data.train`. `collate` makes a batch from a list of samples.
        """
        data = self._training_data(dataset, collate)
        start = partial(self._batches, data, measures_length=not self.config.trainer.max_steps)

        def following_loads(batches: Iterator[Batch], loads: int) -> Iterator[Batch]:
            while True:
                with contextlib.closing(batches):  # type: ignore[type-var]
                    while loads == self._loads:
                        yield next(batches)
                batches, loads = start(), self._loads  # `load` has moved the position in the data.

        return following_loads(start(), self._loads)

    def step(
        self,
        batch: Any,
        samples: int | None = None,
        *,
        loss: Callable[[nn.Module, Any], Tensor] | None = None,
        count: Callable[[Any], int] | None = None,
    ) -> StepStats:
        """Collective. Make one update, and return its loss, gradient norm and other results.

        Args:
            batch: A batch from `batches`, or this rank's own batch.
            samples: The number of samples in a batch of your own. The default is the length of its first tensor.
            loss: A function `loss(model, micro_batch)` that returns a mean loss. It replaces the task's `loss`.
            count: A function `count(micro_batch)` that returns the denominator of the mean loss, such as the number of
                tokens. The default is the task's `count` if the Trainer was given a task, and otherwise the number of
                samples.
        """
        self._refuse_while_busy("step")
        argument_checks.check_step(samples, loss, count)
        loop, is_from_batches = self._loop, isinstance(batch, Batch)
        if is_from_batches:
            parts, after = batch.parts, batch.after
        else:
            size = self.config.trainer.micro_batch_size
            parts, after = own_steps.micro_batches(batch, samples, size, self._world, self._lifecycle.note), None
        self._lifecycle.start_own_loop(None if is_from_batches else parts)
        with self._lifecycle.ending_on_stop(is_fit=False):
            task = own_steps.task_with(loop.task, loss, count, self._args.has_own_task, self.config)
            stats = loop.step(parts, after, task, is_fitting=False)
            loop.save_if(False, wait=True)
        return stats

    def validate(self, dataset: Any = None, collate: Collate | None = None, name: str = "val") -> dict[str, float]:
        """Collective. Validate, and return exact metrics, which are the same on all ranks.

        The metrics are also logged, unless the call is inside a callback or inside `evaluating`.

        Args:
            dataset: The dataset. The default is all validation sets, or `data.test` if `name` is "test".
            collate: A function that makes a batch from a list of samples.
            name: The prefix of the metrics' names.

        Raises:
            Refusal: There is no dataset.
        """
        self._world.checked_barrier("validate")
        loop, configured, classes = self._loop, self._components.sets, self._components.record.classes
        if dataset is not None:
            has_known_classes = set(splits.classes_of(dataset) or ()) <= set(classes or ())
            sets = {name: self._source("val", dataset, collate, classes if has_known_classes else None)}
        elif name == "test":
            if not configured.test:
                raise Refusal("there is no test data.", "Pass a dataset, or set data.test.")
            sets = {name: configured.test}
        elif configured.validation:
            sets = {name + prefix.removeprefix("val"): data for prefix, data in configured.validation.items()}
        else:
            raise Refusal("there is no data to validate on.", "Pass a dataset, or set data.val.")
        for data in sets.values():
            self._lifecycle.admit(data)
        if loop.hooks.running or loop.evaluator.is_active:
            return loop.metrics_of(sets, may_stop=False)
        self._lifecycle.open()
        with self._lifecycle.ending_on_stop(is_fit=False):
            metrics = loop.validate(sets, is_the_runs_own=name == "val")
            loop.save_if(False, wait=True)
        return metrics

    def predict(self, *inputs: Any, **keywords: Any) -> Any:
        """Collective. Call the model with this rank's `inputs` and `keywords`, and return its output.

        The arguments are moved to the device first, and the model runs as it does in `run`.
        """
        parallel_checks.require_same_on_peers(self._world, (inputs, keywords))
        inputs, keywords = self._loop.evaluator.to_device((inputs, keywords))
        return self.run(lambda model: model(*inputs, **keywords))

    def run(self, function: Callable[[nn.Module], Any]) -> Any:
        """Collective. Return `function(model)`, computed with no gradients and in the run's precision.

        As in validation, the model is in eval mode. If the run keeps a moving average of the weights, the model uses
        that average.
        """
        with self.evaluating(None):
            result = self._components.engine.run(function)
            return self._loop.updater.ema.without_views(result) if self._loop.updater.ema else result

    @contextlib.contextmanager
    def evaluating(self, ema: bool | None = True) -> Iterator[None]:
        """Collective. Return a context that switches the model to evaluation once, for many `predict` and `run` calls.

        `ema` chooses the weights inside the context, in a run that keeps their moving average. True selects the
        average, and False selects the trained weights. None keeps the choice of an enclosing `evaluating` block, and
        otherwise means True.
        """
        if not self._loop.evaluator.is_active:
            self._world.checked_barrier("run the model")
        with self._loop.evaluator.active(ema, rewinds_generators=False):  # Each call must draw new random numbers.
            yield

    def gradient_norms(self) -> dict[str, float]:
        """Collective. Return each trainable parameter's gradient norm, before clipping, by name.

        Raises:
            Refusal: The call is not inside a callback's `on_before_update`, the only time at which gradients exist.
        """
        if self._loop.hooks.running != "on_before_update":
            raise Refusal(
                "there are no gradients at this point.", "Call gradient_norms in a callback's on_before_update."
            )
        self._world.checked_barrier("measure the gradients")
        engine = self._components.engine
        trainable = [shard for shard in engine.shards if shard.param.trainable and shard.param.index not in engine.idle]
        return norms_by_name(self._loop.updater.optimizer.gradients, trainable, self._world)

    def weight_norms(self) -> dict[str, float]:
        """Collective. Return each parameter's norm, by name."""
        self._world.checked_barrier("measure the weights")
        self._components.engine.writeback()
        shards = [shard for shard in self._components.engine.shards if not shard.param.teacher]
        return norms_by_name([(shard, shard.values) for shard in shards], shards, self._world)

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Log the `values` at the present step, to metrics.jsonl and the loggers. Only rank 0 writes anything."""
        self._loop.reporter.log(argument_checks.logged_values(values))

    def log_text(self, tag: str, text: str) -> None:
        """Give `text` to the loggers that take text, under the name `tag`. Only rank 0 writes anything."""
        self._loop.reporter.show([(tag, str(text))], self.steps)

    def log_image(self, tag: str, image: np.ndarray | Tensor) -> None:
        """Give `image` to the loggers that take pictures, under the name `tag`. Only rank 0 writes anything.

        The image has uint8 values, or floats from 0 to 1. Its channels may be the first dimension, as in the result of
        torchvision's `make_grid`, or the last.
        """
        self._loop.reporter.show([(tag, argument_checks.image(tag, image))], self.steps)

    def log_histograms(self) -> None:
        """Collective. Log a histogram of each trainable parameter as `weights/NAME`.

        Inside `on_before_update`, the unclipped gradients are logged too, as `gradients/NAME`. If the task has phases,
        the tags there are `weights/PHASE/NAME` and `gradients/PHASE/NAME`, since two phases may share a parameter.
        """
        self._world.checked_barrier("make histograms")
        engine, step = self._components.engine, self.steps
        engine.writeback()
        shards = [shard for shard in engine.shards if shard.param.trainable and shard.param.index not in engine.idle]
        tensors = {"weights": [(shard, shard.values) for shard in shards]}
        if self._loop.hooks.running == "on_before_update":
            tensors["gradients"], step = self._loop.updater.optimizer.gradients, step + 1
        for kind, own in tensors.items():
            for name, histogram in histograms_by_name(own, shards, self._world).items():
                self._loop.reporter.histogram("/".join(filter(None, [kind, self.phase, name])), *histogram, step)

    def request_save(self) -> None:
        """Have all ranks save at this step.

        A callback may call this on any one rank. The call is refused if the Trainer has no folder to save in.
        """
        if self._loop.checkpoint_dir is None:
            raise Refusal("a save was requested, but there is nowhere to save.", "Pass folder=... to the Trainer.")
        self._loop.hooks.request(save=True)

    def request_stop(self) -> None:
        """Make this step the last. `fit` then validates and saves. A callback may call this on any one rank."""
        self._loop.hooks.request(stop=True)

    def save(self, folder: str | Path | None = None) -> Path:
        """Collective. Write the checkpoint `step-N` into `folder`, and return its path once it is complete.

        The folder keeps its latest `checkpoint.keep` checkpoints. The default folder is the run's own.

        Raises:
            Refusal: There is no folder, or it holds another run's checkpoints.
        """
        self._refuse_while_busy("save", "In a callback, call trainer.request_save().")
        self._world.checked_barrier("save")
        target = self._loop.checkpoint_dir if folder is None else argument_checks.path(folder, "save").resolve()
        if target is None:
            raise Refusal("there is nowhere to save.", "Pass folder=... to `save`, or to the Trainer.")
        self._lifecycle.open()
        self._loop.checkpoints.claim(target)
        return self._loop.save(target, wait=True)

    def load(self, path: str | Path, missing_ok: bool = False, which: Literal["latest", "best"] = "latest") -> bool:
        """Collective. Replace all of the Trainer's state with that of a checkpoint. Returns whether one was loaded.

        Args:
            path: A checkpoint, a folder of checkpoints, a run's folder, or a URL.
            missing_ok: If `path` holds no checkpoint, whether to return False instead of raising a Refusal.
            which: If `path` is a folder, whether to take its newest intact checkpoint or its best one.
        """
        self._refuse_while_busy("load")
        loop, world, is_url = self._loop, self._world, remote_storage.is_url(path)
        path = path if is_url else argument_checks.path(path, "load")
        world.checked_barrier("load")
        loop.updater.finish_pending_step()
        loop.finish_saving()
        if missing_ok and not world.broadcast_from_main(lambda: downloads.has_checkpoint(str(path))):
            return False
        found, manifest = collective_checks.choose(path, which, world, loop.console.warn, to_resume=True)
        self._components.record.resumed_from(ResumePoint(found, manifest))
        loop.checkpoints.load(found, manifest)
        self._loads += 1
        # If `path` is a local folder of checkpoints, the run now continues in that folder. Any checkpoints there that
        # are later than the loaded one are renamed, since the run will write those steps again.
        if found != path and which == "latest" and not is_url:
            world.broadcast_from_main(lambda: checkpoints.set_aside_after(found.parent, self.steps))
            loop.checkpoints.own(found.parent)
        return True

    def state_dict(self) -> dict[str, Any]:
        """Collective. Return the whole model's `state_dict()`, on the CPU of every rank."""
        engine = self._components.engine
        self._world.checked_barrier("gather the state dict")
        engine.writeback(thoroughly=True)
        with self._loop.updater.optimizer.evaluating():
            state = {
                shard.name: gather_whole(shard, shard.values, self._world).float().cpu()
                for shard in engine.shards
                if not engine.layout.belongs_to_task(shard.name)
            }
        state |= {alias: state[name] for alias, name in engine.layout.aliases.items()}
        buffers = self._components.buffers.agreed()
        state |= {name: buffer.cpu() for name, buffer in buffers.items() if not engine.layout.belongs_to_task(name)}
        naming, added = state_dicts.describe(engine)
        added = copy.deepcopy(tree_map_only(Tensor, Tensor.cpu, added))
        added = self._world.broadcast_from_main(lambda: added) if state_dicts.is_customised(engine.model) else added
        return {key: state[name] for key, name in naming.keys(state).items()} | added

    def close(self) -> None:
        """Collective. End the run: call `on_train_end`, write summary.json, close the loggers and unlock the folder.

        The harness also calls this method when the function that was passed to `harness.launch` returns.
        """
        self._lifecycle.close()

    def _source(self, name: str, dataset: Any, collate: Collate | None, classes: list[str] | None) -> DataSource:
        collate = collate or self._args.data.get("collate")
        return DataSource(name, dataset, collate, DataSettings.of(self.config), self._world, classes)

    def _training_data(self, dataset: Any, collate: Collate | None) -> DataSource:
        data = self._components.train if dataset is None else self._source("train", dataset, collate, None)
        if data is None:
            raise Refusal("there is no data to train on.", "Pass a dataset, or set data.train.")
        self._lifecycle.admit_training_data(data)
        return data

    def _batches(self, data: DataSource, measures_length: bool) -> Iterator[Batch]:
        """Return the batches of `data` from the present position.

        If `measures_length` is true, also compute the run's length from the data, and give it to the learning rate
        schedule.
        """
        loop, batches = self._loop, data.for_training(self._loop.console.warn)
        position = loop.progress.position
        if position.offset and isinstance(batches, MapBatches):
            batches.set_epoch(position.epoch)  # The dataset's length may depend on the epoch.
        # After a resume with larger batches, the rest of the epoch may be too short for one batch.
        if position.offset and batches.steps_until(position, position.epoch + 1, self.steps + 1) == 0:
            loop.progress.skip_rest_of_epoch()
        iterator = batches.starting_at(loop.progress.position, self.steps + 1)
        if measures_length:
            loop.updater.schedule.set_length(*loop.triggers.run_length(batches))
            iterator = self._following_length(iterator, batches)
        timed = loop.reporter.meter.timed(iterator)
        return self._announcing_epochs(timed) if loop.hooks.has("on_epoch_start") else timed

    def _following_length(self, iterator: Iterator[Batch], batches: MapBatches | StreamBatches) -> Iterator[Batch]:
        """Yield from `iterator`, and give the schedule a new length whenever an epoch of `batches` has another size."""
        loop, steps, epoch = self._loop, batches.steps_until(Position(), 1), None
        with contextlib.closing(iterator):  # type: ignore[type-var]
            for batch in iterator:
                if epoch != self.epochs:
                    epoch, before, steps = self.epochs, steps, batches.steps_until(Position(), 1)
                    if steps != before:
                        loop.updater.schedule.set_length(*loop.triggers.run_length(batches))
                yield batch

    def _announcing_epochs(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Yield the `batches`, and call `on_epoch_start` before the first batch of each epoch is loaded."""
        announced, epoch = None, self.epochs
        with contextlib.closing(batches):  # type: ignore[type-var]
            while True:
                if epoch != announced:
                    self._lifecycle.start_own_loop(None)
                    self._loop.call("on_epoch_start")
                batch = next(batches)
                announced, epoch = epoch, batch.after.epoch
                yield batch

    def _refuse_while_busy(self, action: str, cure: str = "Move the call out of there.") -> None:
        if self._loop.hooks.running or self._loop.evaluator.is_active:
            raise Refusal(f"`{action}` cannot be called inside a callback, or inside `evaluating`.", cure)


class CommandTrainer(Trainer):
    """The Trainer that a command, such as `harness train`, builds.

    This subclass only marks that no script of the user's holds the Trainer. So only the user's task and callbacks can
    reach the model, which matters when the engine chooses between FSDP's own hooks and the harness's.
    """


def components_of(trainer: Trainer) -> TrainerComponents:
    """Return the private components of a `trainer`, for `harness verify`, the tests and the benchmarks."""
    return trainer._components
