"""The order of things in a run: steps, callbacks, logging, validation and checkpoints.

`fit` is the whole loop. A user's own loop calls `step`, `validate` and `save`, the very methods that `fit` is made of.
"""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoint.manifest import Manifest
from harness.config.schema import Config
from harness.data.loading.batches import Batch, MicroBatch
from harness.data.loading.order import Position
from harness.data.loading.source import DataSource
from harness.distributed.world import World
from harness.errors import HarnessError
from harness.reporting import samples
from harness.tasks.task import TaskAdapter
from harness.training.checkpoints import Checkpoints
from harness.training.data_sets import with_mixture_means
from harness.training.first_step import FirstStepCheck
from harness.training.hooks import Hooks
from harness.training.progress import Cadence, Progress
from harness.training.reporter import Reporter
from harness.training.rescue import saving_on_failure
from harness.training.stats import StepStats
from harness.training.step import Updater
from harness.training.validation import Evaluator


@dataclass
class Loop:
    """The parts that a Trainer has built. All methods are collective."""

    config: Config
    world: World
    task: TaskAdapter
    progress: Progress
    cadence: Cadence
    updater: Updater
    evaluator: Evaluator
    checkpoints: Checkpoints
    reporter: Reporter
    hooks: Hooks
    check: FirstStepCheck
    home: Path | None  # the folder for the checkpoints that are not asked for by name
    describe_run: Callable[[], Manifest]  # for each manifest
    _save_requested: bool = False

    def fit(self, batches: Iterator[Batch], val: dict[str, DataSource]) -> None:
        """Train until the cadence ends the run. `val` is by the metrics' prefix. A stop signal raises Stopped."""
        while True:
            if val and self.cadence.validates:  # before any step, if a stop cut the last one's validation short
                self._scheduled_validation(val)
            self.save_if(self.cadence.saves or self.updater.save_due_at > self.checkpoints.last_step)
            if not self.cadence.ends:
                batch = next(batches)
                self.step(batch.parts, batch.after, self.task, is_fitting=True)
            elif not (val and self.cadence.validates):  # a stop asked for during the save still gets its validation
                break
        self.finish_saving()
        if not all(math.isfinite(self.progress.metrics.get(f"{prefix}/loss", 0.0)) for prefix in val):
            raise HarnessError("the run ended with a validation loss that is not finite.", "Lower optimizer.lr.")

    def step(self, parts: list[MicroBatch], after: Position | None, task: TaskAdapter, is_fitting: bool) -> StepStats:
        """One update, with its callbacks and its line in the logs."""
        if self.progress.step == 0 and self.config.log.pictures:
            with self.reporter.pause():
                self.reporter.show(samples.of_inputs(parts[0].data), 1)
        inspect = None
        with self.updater.holding_back():
            if self.progress.step == 0:
                with self.reporter.pause():
                    inspect = self.check.prepare(parts, task, self.updater.loss_scale)
            stats = self.updater.step(parts, task, after, self.checkpoints.is_due_by_clock, inspect)
        self.call("on_step_end", stats)
        self.checkpoints.check()
        if (self.cadence.logs or (is_fitting and self.cadence.ends)) and (is_fitting or self.reporter.has_readers):
            self.updater.finish_pending_step()
            self.reporter.train_step(stats, self.updater.schedule.total, on_console=is_fitting)
        self.world.stop_points.check()
        return stats

    def validate(self, sets: dict[str, DataSource], is_the_runs: bool) -> dict[str, float]:
        """A validation that the user's own loop asks for. It is logged, but does not compete for the best."""
        self.updater.finish_pending_step()
        with self.reporter.pause():
            metrics = self.metrics_of(sets)
            self.reporter.validation(metrics, is_scheduled=False)
            if is_the_runs:
                self.updater.schedule.observe(metrics)
                self.call("on_validation_end", dict(metrics))
        return metrics

    def metrics_of(self, sets: dict[str, DataSource], may_stop: bool = True) -> dict[str, float]:
        """Each set's, under its prefix."""
        results = [self.evaluator.validate(self.task, it, prefix, may_stop=may_stop) for prefix, it in sets.items()]
        self.reporter.notes(self.evaluator.notes)
        return with_mixture_means({name: it for result in results for name, it in result.metrics.items()}, sets)

    def save(self, folder: Path, wait: bool) -> Path:
        """Write a checkpoint. Unless it should `wait`, the write goes on in the background."""
        self.world.checked_barrier("save")
        self.updater.finish_pending_step()
        with self.reporter.pause():
            started = time.perf_counter()
            self.finish_saving()
            self.reporter.flush()  # a checkpoint must never be ahead of the metrics
            self._save_requested = False
            with self.updater.optimizer.evaluating():
                path = self.checkpoints.save(folder, self.describe_run(), wait)
            self.reporter.saved(time.perf_counter() - started)
            if wait:
                self.finish_saving()
        return path

    def save_if(self, is_due: bool, wait: bool = False) -> None:
        """Save to the run's own folder if that is due or requested, unless its last checkpoint is current."""
        if self.home and (is_due or self._save_requested) and not self.checkpoints.is_current_in(self.home):
            self.checkpoints.claim(self.home)
            self.save(self.home, wait or not self.config.checkpoint.asynchronous)
        self._save_requested = False

    def finish_saving(self) -> None:
        """Wait until the last checkpoint is published, and tell the callbacks if they have not been told."""
        self.checkpoints.wait()
        if path := self.checkpoints.take_published():
            self.call("on_checkpoint_saved", path)

    def call(self, hook: str, *args: Any) -> None:
        """Call the callbacks, and take up what they ask for."""
        self.hooks.call(hook, self.progress.step, *args)
        self._take_requests()

    def _take_requests(self) -> None:
        requests = self.hooks.agree(self.checkpoints.has_published)
        self._save_requested |= requests.save
        if requests.stop:
            self.cadence.cut_short()
        if requests.published:
            self.finish_saving()

    def _scheduled_validation(self, sets: dict[str, DataSource]) -> None:
        self.updater.finish_pending_step()
        if self.home and self.world.size > 1 and self.progress.validated_step is None:
            self._save_in_case(self.home)
        with saving_on_failure(self.world, lambda: self.save_if(True, wait=True)):
            self._validate_and_report(sets)
        self._take_requests()

    def _save_in_case(self, folder: Path) -> None:
        """Before a run's first validation. If that failed on only some ranks, the others could not help to save."""
        self.world.checked_barrier("save")
        with self.reporter.pause():
            self.finish_saving()
            self.reporter.flush()
            self.checkpoints.claim(folder)
            with self.updater.optimizer.evaluating():
                self.checkpoints.save_provisionally(folder, self.describe_run())

    def _validate_and_report(self, sets: dict[str, DataSource]) -> None:
        (prefix, first), *others = sets.items()
        classes = first.classes if self.config.log.pictures else None
        with self.reporter.pause():
            result = self.evaluator.validate(self.task, first, prefix, keeps_records=bool(classes))
            rest = [self.evaluator.validate(self.task, it, name).metrics for name, it in others]
            self.reporter.notes(self.evaluator.notes)
            metrics = with_mixture_means(
                {name: it for own in [result.metrics, *rest] for name, it in own.items()}, sets
            )
            self.progress.record_validation(metrics, self.config.trainer)
            if self.cadence.is_validation_due:  # not one that is made only because the run ends here
                self.updater.schedule.observe(metrics)
            self.reporter.validation(metrics, is_scheduled=True)
            if classes and result.records:
                self.reporter.show(samples.of_classifier(result.records, classes, first.dataset), self.progress.step)
            self.hooks.call("on_validation_end", self.progress.step, dict(metrics))
