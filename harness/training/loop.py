"""The training loop: the order of steps, callbacks, logging, validation and checkpoints.

`Loop.fit` is the whole loop. A user's own loop calls `step`, `validate` and `save` instead. Only a validation that
`fit` has scheduled can make a checkpoint the best one.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from harness.checkpoint.format.manifest import Manifest
from harness.config.schema import Config
from harness.data.loading.batches import Batch, MicroBatch
from harness.data.loading.order import Position
from harness.data.loading.source import DataSource
from harness.diagnostics.step_checks import Inspector, StepChecks
from harness.distributed.world import World
from harness.engines.gradient_hooks import refusing_grad
from harness.errors import HarnessError
from harness.init.lora_base import FrozenBase
from harness.reporting import samples
from harness.reporting.console import Console
from harness.tasks.segmentation import Segmentation
from harness.tasks.task import TaskAdapter
from harness.training.evaluation_sets import of_plain_weights, with_mixture_means
from harness.training.hooks import CallbackRunner
from harness.training.reporter import Reporter
from harness.training.rescue import saving_on_failure
from harness.training.state.checkpoints import CheckpointManager
from harness.training.state.progress import Progress, StepTriggers
from harness.training.stats import StepStats
from harness.training.step import BeforeUpdate, Updater
from harness.training.validation import Evaluator


@dataclass
class Loop:
    """Drives a Trainer's components. All methods are collective.

    Attributes:
        triggers: Says whether the present step is to be logged, validated or saved, or is the last.
        updater: Makes one step.
        evaluator: Makes one validation.
        lora_base: The frozen base of the model, if the run trains LoRA adapters.
        check: Checks the user's code in the first step.
        checkpoint_dir: The folder for the checkpoints that the loop schedules. If this is None, only an explicit `save`
            writes checkpoints.
        describe_run: Returns what each checkpoint's manifest says about the run, such as its config.
    """

    config: Config
    world: World
    task: TaskAdapter
    progress: Progress
    triggers: StepTriggers
    updater: Updater
    evaluator: Evaluator
    checkpoints: CheckpointManager
    reporter: Reporter
    console: Console
    hooks: CallbackRunner
    lora_base: FrozenBase | None
    check: StepChecks
    checkpoint_dir: Path | None
    describe_run: Callable[[], Manifest]
    _save_requested: bool = False
    _has_validated: bool = False  # Whether `fit` has validated in this job. Earlier jobs of the run do not count.

    def fit(self, batches: Iterator[Batch], val: dict[str, DataSource] | None) -> None:
        """Train on `batches` until the run ends, validating on the sets in `val` and saving when that is due.

        If `val` is None, there are no validations. If `val` is empty, a validation only calls the callbacks'
        `on_validation_end`, in which a callback logs the monitored metric.

        Raises:
            Stopped: A stop signal has arrived.
            HarnessError: The last validation loss is not finite.
        """
        while True:
            # Validation comes before the step, so that a resumed run first repeats a validation that was cut short.
            if val is not None and self.triggers.validates:
                self._scheduled_validation(val)
            self.save_if(self.triggers.saves or self.updater.save_due_at > self.checkpoints.last_step)
            if not self.triggers.ends:
                batch = next(batches)
                self.step(batch.parts, batch.after, self.task, is_fitting=True)
            elif val is None or not self.triggers.validates:
                break
            # Otherwise the run is ending, but its last step is not validated yet. That happens if a callback asks to
            # stop in `on_checkpoint_saved`. The loop then goes round once more to validate.
        self.finish_saving()
        if not all(math.isfinite(self.progress.metrics.get(f"{prefix}/loss", 0.0)) for prefix in val or ()):
            raise HarnessError("the run ended with a validation loss that is not finite.", "Lower optimizer.lr.")

    def step(
        self, micro_batches: list[MicroBatch], after: Position | None, task: TaskAdapter, is_fitting: bool
    ) -> StepStats:
        """Make one step, call the callbacks, and log the step if that is due.

        Args:
            micro_batches: This rank's share of the global batch.
            after: The position in the data after this batch, or None if the user made the batch.
            task: The task whose loss is trained.
            is_fitting: Whether `fit` is calling. Only then does the console show the progress.
        """
        if self.progress.is_at_start and self.config.log.pictures:
            classes = self.check.data and self.check.data.classes
            ignore_index = task.inner.ignore_index if isinstance(task.inner, Segmentation) else 255
            media = samples.input_media(micro_batches[0].data, classes or [], ignore_index)
            with self.reporter.pause():
                self.reporter.show(media, self.progress.step + 1)

        def prepare(in_phase: TaskAdapter) -> BeforeUpdate:
            inspect = None
            if self.check.are_due(micro_batches, in_phase):
                with self.reporter.pause():
                    scale, syncs_batchnorm = self.updater.loss_scale, self.updater.passes.syncs_batchnorm
                    inspect = self.check.prepare(micro_batches, in_phase, after is None, scale, syncs_batchnorm)
            return partial(self.before_update, inspect)

        if self.progress.is_at_start and self.updater.ema:
            self.updater.ema.restart(is_final=True)
        with self.updater.freezing_until_start_step():
            self.check.check_split(micro_batches, task, is_own_batch=after is None)
            stats = self.updater.step(micro_batches, task, after, self.checkpoints.is_due_by_clock, prepare)
        if self.progress.step == self.progress.first_step + 1:  # The end of the first step may add notes about buffers.
            self.console.notes(self.updater.notes)
        self.call("on_step_end", stats)
        self.checkpoints.saver.check()
        is_logged = self.triggers.logs or (is_fitting and self.triggers.ends)
        if is_logged:
            self.reporter.expert_load()
        if is_logged and (is_fitting or self.reporter.has_readers):
            self.updater.finish_pending_step()
            extra = self.updater.scheduled | ({"train/epoch": self._epochs()} if after else {})
            if self.config.trainer.batch_ramp:
                extra["train/batch_size"] = stats.samples
            total = self.triggers.expected_steps(self.updater.schedule.total)
            self.reporter.train_step(stats, extra, total, on_console=is_fitting)
        self.world.stop_points.check()
        return stats

    def before_update(self, inspect: Inspector | None, stats: StepStats) -> None:
        """Check the step, show new notes, and call `on_before_update`.

        The Updater calls this method once the step's gradients are complete.

        Args:
            inspect: Checks the step's loss and gradients. It is None except in the first step that uses a given loss
                function.
            stats: The step's loss and gradient norm.
        """
        if inspect:
            inspect(stats.loss, self.updater.optimizer.gradients)
        self.console.notes(self.updater.notes)
        is_early = self.progress.step <= self.progress.first_step + 1
        self.console.report_blocking_notes(stops=self.checkpoint_dir is not None and is_early)
        if self.lora_base and self.progress.is_at_start:
            self.console.notes(self.lora_base.notes_on_idle_adapters())
        if self.hooks.has("on_before_update"):
            with refusing_grad(self.updater.engine.parameter_class):
                self.hooks.call("on_before_update", self.progress.step)

    def validate(self, sets: dict[str, DataSource], is_the_runs_own: bool) -> dict[str, float]:
        """Validate for the user's own loop, and log and return the metrics.

        These metrics never make a checkpoint the best one.

        Args:
            sets: The datasets, by the prefix of their metrics.
            is_the_runs_own: Whether the metrics have the usual prefix `val`. Only then are they passed to the learning
                rate schedule and to the callbacks.
        """
        self.updater.finish_pending_step()
        with self.reporter.pause():
            metrics = self.metrics_of(sets)
            self.reporter.validation(metrics, is_scheduled=False)
            if is_the_runs_own:
                self.updater.schedule.observe(metrics)
                self.call("on_validation_end", dict(metrics))
        return metrics

    def metrics_of(self, sets: dict[str, DataSource], may_stop: bool = True, shows: bool = False) -> dict[str, float]:
        """Validate on each of the `sets`, and return all metrics without logging them.

        If the run has an EMA, both the averaged weights and the plain (not averaged) weights are validated. If the
        caller has already selected one of the two, by entering `Evaluator.active(ema=...)`, only that one is validated.

        Args:
            sets: The datasets, by the prefix of their metrics.
            may_stop: Whether a stop signal may interrupt the validation.
            shows: Whether to log the metrics of each class, and pictures of a classifier's mistakes on the first set.
        """
        if self.updater.ema is None or self.evaluator.is_active:
            return self._validate_on(sets, may_stop, shows)
        self.world.checked_barrier("validate")
        # Validate the plain weights first, so that the task's metric objects are left with the EMA's results.
        with self.evaluator.active(ema=False):
            plain = of_plain_weights(self._validate_on(sets, may_stop, shows=False))
        return self._validate_on(sets, may_stop, shows) | plain

    def save(self, folder: Path, wait: bool) -> Path:
        """Write a checkpoint into `folder`, and return its path.

        Unless `wait` is true, the checkpoint is written in the background.
        """
        with self._ready_to_save() as started:
            self._save_requested = False
            path = self.checkpoints.save(folder, self.describe_run(), wait)
            self.reporter.saved(time.perf_counter() - started)
        if wait:
            with self.reporter.pause():
                self.finish_saving()
        return path

    def save_if(self, is_due: bool, wait: bool = False) -> None:
        """Save into `checkpoint_dir` if `is_due` is true or a callback has asked for a save.

        Nothing is written if the present state is saved there already. With `wait`, the checkpoint is complete on
        return even if `checkpoint.asynchronous` is set.
        """
        is_wanted = is_due or self._save_requested
        if is_wanted and self.checkpoint_dir and not self.checkpoints.is_current_in(self.checkpoint_dir):
            self.checkpoints.claim(self.checkpoint_dir)
            self.save(self.checkpoint_dir, wait or not self.config.checkpoint.asynchronous)
        self._save_requested = False

    def save_provisionally(self, folder: Path) -> None:
        """Write a checkpoint into `folder`, without pruning, requesting an upload or calling `on_checkpoint_saved`."""
        with self._ready_to_save():
            self.checkpoints.claim(folder)
            self.checkpoints.save_provisionally(folder, self.describe_run())

    def forget_scores(self, reason: str) -> None:
        """Start the search for the best validation anew, and tell the user the `reason`, such as a changed setting."""
        if self.progress.best_step is not None:
            note = (
                f"scores no longer compare with the earlier ones, because of {reason}. The best so far, of step "
                f"{self.progress.best_step}, is kept, and the next validation gives a new best"
            )
            self.console.notes([note])
            self.progress.forget_best()
            self.updater.schedule.reset_metric_history()

    def finish_saving(self) -> None:
        """Wait until the last checkpoint is complete, and call `on_checkpoint_saved`, once for each checkpoint."""
        if path := self.checkpoints.finish_writing():
            self.call("on_checkpoint_saved", path)

    def call(self, hook: str, *args: Any) -> None:
        """Call the callbacks' method `hook` with `args`, and then act on their requests to save or to stop."""
        self.hooks.call(hook, self.progress.step, *args)
        self._take_requests()

    def _validate_on(self, sets: dict[str, DataSource], may_stop: bool, shows: bool) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for number, (prefix, data) in enumerate(sets.items()):
            classes = data.classes if shows and number == 0 and self.config.log.pictures else None
            result = self.evaluator.validate(self.task, data, prefix, keeps_records=bool(classes), may_stop=may_stop)
            metrics |= result.metrics
            if shows:
                self.reporter.by_class(prefix, result.by_class, data.classes or [], self.config.log.max_classes)
            if shows and result.texts and self.config.log.pictures:
                self.reporter.show(samples.generated_media(prefix, result.texts, data.dataset), self.progress.step)
            if classes and result.records:
                self.reporter.show(samples.classifier_media(result.records, classes, data.dataset), self.progress.step)
        self.console.notes(self.evaluator.notes)
        return with_mixture_means(metrics, sets)

    def _epochs(self) -> float:
        """Return the number of epochs so far, with the fraction of the present one if its length is known."""
        length = self.check.data and self.check.data.split.length
        return self.progress.epoch + (self.progress.offset / length if length else 0)

    def _take_requests(self) -> None:
        save, stop, published = self.hooks.agree(self.checkpoints.has_published)
        self._save_requested |= save
        self.triggers.is_cut_short |= stop
        if published:
            self.finish_saving()

    def _scheduled_validation(self, sets: dict[str, DataSource]) -> None:
        """Make one of `fit`'s validations, which may give a new best.

        If the validation raises an error, the training so far is saved before the error propagates.
        """
        self.updater.finish_pending_step()
        self.reporter.begin_validation()
        if self.checkpoint_dir and self.world.size > 1 and not self._has_validated:
            # Save before the job's first validation. If that validation fails on only some ranks, the others may be
            # stuck in a collective call, and then no save is possible afterwards.
            self.save_provisionally(self.checkpoint_dir)
        rescue = partial(saving_on_failure, self.world, partial(self.save_if, True, wait=True))
        with rescue(), self.reporter.pause():
            # A rank that fails can finish the validation before it raises, so that all ranks can still save. That is
            # safe only if the user's code makes no collective calls. The job's first validation finds out whether the
            # code makes any, so an error in the first validation is raised at once.
            self.evaluator.finishes_on_error = self.world.size > 1 and self._has_validated
            try:
                metrics = self.metrics_of(sets, shows=True)
            finally:
                self.evaluator.finishes_on_error, self._has_validated = False, True
            self._notice_new_batch_size(sets)
            # If the task does not give the monitored metric, a callback may log it. The callbacks must then run before
            # the metric is compared with its best value.
            callbacks_first = self.progress.monitor not in metrics and self.hooks.users_callbacks
            if not callbacks_first:
                self._record_validation(metrics)
            self.hooks.call("on_validation_end", self.progress.step, dict(metrics))
        # `_logged_by_callbacks` makes a broadcast, and so must come after the `rescue` block above. If a callback
        # failed on one rank, the other ranks would wait in the broadcast and could not save.
        if callbacks_first:
            with rescue(), self.reporter.pause():
                self._record_validation(metrics | self._logged_by_callbacks())
        elif self.hooks.users_callbacks:
            self.progress.metrics = self._logged_by_callbacks() | self.progress.metrics
        self._take_requests()

    def _notice_new_batch_size(self, sets: dict[str, DataSource]) -> None:
        """Forget the earlier scores if the batch size has changed and they depend on it, as contrastive losses do."""
        if sets and self.evaluator.spans_ranks:
            size = next(iter(sets.values())).single_process_batch_size
            if self.progress.val_batch_size not in (None, size):
                self.forget_scores("the size of the validation's batches")
            self.progress.val_batch_size = size

    def _record_validation(self, metrics: dict[str, float]) -> None:
        """Compare a scheduled validation's `metrics` with the best, give them to the schedule, and log them."""
        is_extra = not self.triggers.is_validation_due  # This validation is made only because the run ends.
        self.progress.record_validation(metrics, self.config.trainer, is_extra)
        if not is_extra and self.progress.monitor in metrics:
            self.updater.schedule.observe(metrics)
        self.reporter.validation(metrics, is_scheduled=True)

    def _logged_by_callbacks(self) -> dict[str, float]:
        """Return the `val/...` values that rank 0 has logged at this step, and the monitored metric.

        The monitored metric may have been logged at any step since the last validation, with or without the prefix
        `val/`.
        """
        own = self.reporter.since_validation, self.reporter.names_of_this_step
        monitor, (logged, fresh) = str(self.progress.monitor), self.world.broadcast(own, 0)
        name = monitor if monitor in logged else monitor.removeprefix("val/")
        values = {key: value for key, value in logged.items() if key.startswith("val/") and key in fresh}
        return values | ({monitor: logged[name]} if name in logged else {})

    @contextmanager
    def _ready_to_save(self) -> Iterator[float]:
        """Finish the last step and the last save, and yield the time at which this save began to hold up training."""
        self.world.checked_barrier("save")
        self.updater.finish_pending_step()
        with self.reporter.pause():
            started = time.perf_counter()
            self.finish_saving()
            self.reporter.flush()  # A checkpoint must never be ahead of the metrics.
            with self.updater.optimizer.evaluating():
                yield started
