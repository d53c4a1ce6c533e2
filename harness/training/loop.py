"""The training job."""

import dataclasses
import math
import time
from contextlib import closing
from functools import partial
from typing import Any

from harness import pulse
from harness.checkpoint import shared
from harness.config import targets
from harness.data.loading import splits
from harness.distributed.world import World, current_world
from harness.errors import HarnessError, Refusal, Stopped
from harness.optim import schedules
from harness.reporting import costs
from harness.reporting.console import Console
from harness.training import generation, job, resume
from harness.training.job import Data, JobSpec
from harness.training.progress import Cadence, UnknownMetric
from harness.training.reporter import Reporter


def train(spec: JobSpec) -> dict[str, Any]:
    """Collective. Returns the summary."""
    run = Run(spec, current_world())
    try:
        run.train()
    except BaseException:
        run.learner.saver.linger()
        raise
    finally:
        run.reporter.close()
    return run.reporter.finish(run.stop_signal)


class Run:
    def __init__(self, spec: JobSpec, world: World) -> None:
        """Collective. Nothing in the folder changes until everything that could be refused has been accepted."""
        job.prepare(spec.config, world)
        console = Console(world.is_main, spec.quiet)
        self.folder, self.stop_signal = spec.folder, 0
        shared.require_shared(spec.folder / "checkpoints", world)
        resumed = resume.find(spec, world, console.warn)
        train = Data("train", spec.config, world, None)
        self.classes = splits.classes_of(train.dataset)
        self.val = Data("val", spec.config, world, self.classes)
        self.batches, self.val_batches = train.for_training(), self.val.for_validation()
        example = train.example()
        self.config = config = job.with_model_arguments(spec.config, train.dataset, example)
        self.learner = job.make_learner(config, world, [train.dataset, self.val.dataset], initialises=not resumed)
        self.learner.start_training(targets.factory(config.optimizer))
        self.progress, self.cadence = self.learner.progress, Cadence(config.trainer, config.checkpoint.every)
        if resumed:
            resume.require_same_classes(resumed, self.classes)
            self.learner.restore(resumed.path, resumed.manifest)
        task = self.learner.task
        self.progress.watch(config.trainer.monitor or task.monitor, config.trainer.monitor_mode, task.metric_names)
        self._saved = (self.progress.step, self.progress.validated_step)
        total = self._total_steps()
        self.learner.updater.schedule = partial(schedules.factor, config.scheduler, total=total)
        self._stored = self._for_manifest(spec, world)
        world.broadcast_from_main(lambda: resume.ready_folder(spec.folder, resumed, console.warn))
        ideal_s = (
            costs.ideal_seconds(config, task, train.split.collate, example, world.device) if world.is_main else None
        )
        self.reporter = Reporter(spec, self.learner, console, total, self.classes, self.val.dataset, ideal_s)
        self.reporter.start(
            [*train.notes, *self.val.notes], (resumed.path, resumed.changes(config, world)) if resumed else None
        )
        pulse.set_phase("training")
        world.stop_points.enable(True)

    def train(self) -> None:
        progress, cadence, updater = self.progress, self.cadence, self.learner.updater
        self._validate_and_save()  # what a stop may have cut short
        with closing(self.batches.starting_at(progress.position)) as batches:  # type: ignore[type-var]
            while not (cadence.ends(progress) or self.stop_signal):
                batch = self.reporter.timed(batches)
                updater.step(batch.parts)
                progress.epoch, progress.offset = batch.after
                if cadence.logs(progress):
                    updater.finish_pending_step()
                    self.reporter.train_step()
                self._validate_and_save()
        self.learner.saver.wait()
        if not self.stop_signal and not math.isfinite(progress.metrics["val/loss"]):
            raise HarnessError("the run ended with a validation loss that is not finite.", "Lower optimizer.lr.")

    def _validate_and_save(self) -> None:
        progress, updater = self.progress, self.learner.updater
        self.learner.saver.check()
        if self.cadence.validates(progress) and not updater.stop_signal:
            try:
                self._validate()
            except UnknownMetric:  # all ranks raise it together, and the training so far is sound
                self._save()
                self.learner.saver.wait()
                raise
        self.stop_signal = updater.stop_signal
        state = (progress.step, progress.validated_step)
        if (self.cadence.saves(progress) or self.stop_signal) and state != self._saved:
            self._save()
            self._saved = state

    def _validate(self) -> None:
        learner, pictures = self.learner, self.config.log.pictures
        learner.updater.finish_pending_step()
        with self.reporter.pause():
            try:
                result = learner.validate(self.val_batches, keeps_records=pictures and bool(self.classes))
            except Stopped as stop:
                learner.updater.stop_signal = stop.signum
                return
            self.progress.record_validation(result.metrics, self.config.trainer)
            text = generation.sample(learner, self.val) if pictures else None
            self.reporter.validation(result, text)

    def _save(self) -> None:
        with self.reporter.pause():
            self.reporter.flush()  # a checkpoint must never be ahead of the metrics
            started = time.perf_counter()
            self.learner.save(self.folder / "checkpoints", self._stored, wait=not self.config.checkpoint.asynchronous)
            self.reporter.saved(time.perf_counter() - started)

    def _total_steps(self) -> int | None:
        limits, epochs = [self.config.trainer.max_steps], self.cadence.max_epochs
        if epochs and (left := self.batches.steps_until(self.progress.position, epochs)) is not None:
            limits.append(self.progress.step + left)
        total = min(filter(None, limits), default=None)
        if total is None and schedules.needs_length(self.config.scheduler):
            raise Refusal(
                f"scheduler={self.config.scheduler.name} needs a length, and a stream has none.",
                "Set trainer.max_steps.",
            )
        return total

    def _for_manifest(self, spec: JobSpec, world: World) -> dict[str, Any]:
        """The template has what was settled while running, so that eval.py needs neither the training data nor luck."""
        template, model = spec.template, spec.template["model"]
        settled = {
            "model": model | {key: self.config.model[key] for key in model if spec.config.model[key] == "auto"},
            "precision": template["precision"] | {"name": self.learner.engine.precision.name},
            "trainer": template["trainer"] | {"val_batch_size": job.val_batch_size(self.config, world)},
        }
        return {"config": dataclasses.asdict(self.config), "template": template | settled, "classes": self.classes}
