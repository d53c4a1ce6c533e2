"""The beginning and the end of a run, whether `fit` drives it or the user's own loop does.

Before the first step, the datasets and the settings are checked, and then the run's folder and loggers are opened. So a
job that these checks refuse leaves the run's history alone. At the end, or on a stop signal or a failure, summary.json
is written.

A *run* is the whole training, and a *job* is one launch of it: a resumed run has several jobs. A *note* is a message
for the user that is printed once. The *mirror* is the remote copy of the checkpoints.
"""

import atexit
import contextlib
from collections.abc import Iterator
from typing import Any

from harness import liveness
from harness.callbacks import drawn_predictions
from harness.callbacks.generated_text import GeneratedText
from harness.config.sections import ModelSettings
from harness.data.loading.batches import MicroBatch
from harness.data.loading.order import micro_batch_size
from harness.data.loading.source import DataSource
from harness.distributed import sync_batchnorm
from harness.distributed.environment import will_be_requeued
from harness.errors import HarnessError, Refusal, Stopped, listing
from harness.init import lora
from harness.optim.schedules import MonitoredMetric
from harness.planning import auto, costs
from harness.reporting import pictures
from harness.reporting.optimizers import optimizer_lines
from harness.tasks.causal_lm import CausalLM
from harness.training import final_test, monitoring, setup
from harness.training.build import TrainerComponents
from harness.training.evaluation_sets import EvaluationSets
from harness.training.trainer_args import TrainerArgs

VALIDATION_KEYS = [f"trainer.{key}" for key in ("val_every", "monitor", "monitor_mode", "patience", "min_delta")]
VALIDATION_KEYS += ["trainer.val_every_tokens"]
_SAVING_INTERVALS = ["checkpoint.every", "checkpoint.every_minutes", "checkpoint.every_tokens"]
SAVING_KEYS = [*_SAVING_INTERVALS, "checkpoint.keep_every"]
_FIT_ONLY = [*VALIDATION_KEYS, *_SAVING_INTERVALS]
_BATCHES_ONLY = ["trainer.shuffle", "trainer.drop_last", "trainer.max_train_samples", "trainer.max_epochs"]
_BATCHES_ONLY += ["loader.sampler", "trainer.batch_ramp", "loader.sampler_seed"]
# The settings that decide what a step computes.
_OF_THE_UPDATE = ["optimizer", "param_groups", "scheduler", "trainer.clip_norm", "trainer.ema_decay", "trainer.freeze"]
_OF_THE_UPDATE += ["trainer.layer_decay", "trainer.ema_warmup", "trainer.clip_norms"]
_OF_THE_BATCHES = ["seed", "trainer.batch_size", "trainer.shuffle", "trainer.drop_last", "trainer.max_train_samples"]
_OF_THE_BATCHES += ["loader.sampler", "loader.repeats", "trainer.batch_ramp", "loader.sampler_seed"]
_OF_THE_BEST = ["trainer.monitor", "trainer.monitor_mode"]


class Lifecycle:
    """Opens a run at its first step, validation or save, and closes it when the user's function has returned.

    All methods are collective.

    Args:
        components: The Trainer's components.
        args: The Trainer's arguments.

    Attributes:
        train: The training data, once the Trainer has been given any.
        validates: Whether `fit` validates. `admit_evaluated_data` sets this attribute.
    """

    def __init__(self, components: TrainerComponents, args: TrainerArgs) -> None:
        self._components, self._args = components, args
        self._loop = loop = components.loop
        self.train: DataSource | None = None
        self.validates = self._is_training = self._is_closed = False
        # A run with no callbacks, loggers or folder needs no closing. So `close` is not registered to run at exit for
        # such a run, as that reference would keep the model in memory.
        has_records = bool(args.callbacks or args.loggers or components.record.has_folder)
        self._keeps_records = any(loop.world.gather(has_records))
        self.note(*loop.world.notes, *loop.updater.notes, *loop.hooks.notes, *loop.updater.optimizer.notes)
        if self._keeps_records:
            loop.world.exit_callbacks.append(self.close)
        if not auto.is_requested(args.config):
            self._note_idle("unless the engine or the micro-batch size is auto", ["trainer.memory_gib"])
        if args.config.loader.sampler != "repeated":
            self._note_idle("without loader.sampler=repeated", ["loader.repeats"])
        if components.train:
            self.admit_training_data(components.train)

    def note(self, *notes: str) -> None:
        """Show each of the `notes` that has not been shown yet."""
        self._loop.console.notes(notes)

    def admit(self, data: DataSource) -> None:
        """Check that the model can take the dataset `data`, and show the dataset's notes."""
        data.may_change = self._components.has_users_code
        setup.require_fit(data.dataset, self._components.engine, self._loop.task)
        self.note(*data.notes, *self._components.record.admit(data))

    def admit_training_data(self, data: DataSource) -> None:
        """Make `data` the run's training data, after checking it against the model and the resumed checkpoint."""
        self._components.record.record_classes(data.classes)
        self.admit(data)
        if self.train is not data:
            self._components.record.record_fingerprints(data)
            self.note(*self._loop.task.expect_training_data(data.split))
            self._loop.evaluator.checks.check_packing(self._loop.task, data)
            if self._components.takeover:
                self._components.takeover.place_in(data)
        self.train = self._loop.check.data = data

    def open(self, to_train: bool = False) -> None:
        """Prepare the run's folder and start the loggers. Later calls do nothing.

        `to_train` says that a step follows, and not just a validation or a save.
        """
        loop, record = self._loop, self._components.record
        if record.info is None:
            loop.reporter.open(record.open(loop.progress.step, loop.progress.monitor), record.classes)
            if to_train and record.is_fork and loop.checkpoint_dir:
                # The folder has only the other run's checkpoint so far. After a crash, `resume=auto` would take that
                # run's settings from it, and even its mirror. This save comes before the first upload for that reason.
                loop.save_provisionally(loop.checkpoint_dir)
            if loop.checkpoints.uploader and not loop.progress.is_at_start:
                loop.checkpoints.uploader.request_upload()
            if self._keeps_records:
                atexit.register(self._abandon)

    def require_schedule(self, has_validation: bool) -> None:
        """Check that the learning rate schedule can run, and show its notes.

        A schedule is refused if it needs the run's length and the length is unknown. It is also refused if it depends
        on a metric, as ReduceLROnPlateau does, and `has_validation` is false.
        """
        schedule = self._loop.updater.schedule
        schedule.require_length()
        if schedule.watches_a_metric and not has_validation:
            raise Refusal("the scheduler goes by a validation metric, and there is none.", "Give fit validation data.")
        self.note(*schedule.notes)

    def admit_evaluated_data(self, sets: EvaluationSets) -> str:
        """Check the validation and test `sets`, and choose the monitored metric.

        The monitored metric picks the best checkpoint. Returns the text to print after "monitor" in the start-up lines.
        Refuses a run that needs a monitored metric and has none.
        """
        loop = self._loop
        for data in sets.all:
            self.admit(data)
            self._components.record.record_fingerprints(data)
        if sets.all:
            loop.evaluator.checks.check_task(loop.task, sets.all[0])
            self.note(*loop.evaluator.notes)
        self.validates = bool(sets.validation) or self._is_monitor_from_a_callback()
        has_monitor = self.validates and (loop.config.trainer.monitor or loop.task.monitor)
        if not (has_monitor or loop.triggers.limits_reached):
            # Training goes on with nothing to compare, so an earlier job's best and its patience no longer apply.
            loop.progress.forget_best()
            loop.progress.metrics = {}
        if not self.validates:
            return "none, as there is no validation data"
        if not has_monitor:
            if loop.config.trainer.patience or loop.updater.schedule.watches_a_metric:
                raise Refusal("the run goes by a monitored metric, but validation has no loss.", "Set trainer.monitor.")
            loop.progress.monitor = None
            return "none, as validation has no single loss; for a best checkpoint, set trainer.monitor"
        line = monitoring.watch(loop.progress, loop.config.trainer, loop.task, sets.prefixes)
        loop.updater.schedule.watch(MonitoredMetric(str(loop.progress.monitor), loop.progress.mode))
        monitor = str(loop.progress.monitor).replace("val_raw/", "val/")
        if sets.validation:
            self._check_monitor(sets, monitor)
        reasons = self._components.record.why_scores_differ(sets.behind(monitor))
        if reasons:
            loop.forget_scores(listing(reasons, 3))
        return line

    def test(self, data: DataSource) -> None:
        """Evaluate the test set `data`, unless the run's previous job has made the very same test."""
        loop = self._loop
        own = loop.reporter.earlier_test, self._components.record.digest(loop.progress.step, loop.progress.best_step)
        earlier, digest = loop.world.broadcast(own, 0)
        if earlier and earlier.get("digest") == digest:
            loop.reporter.keep_test(earlier)
        else:
            loop.reporter.keep_test(final_test.run(self._components, data) | {"digest": digest})

    def start_fit(self, val: DataSource | None, monitor: str) -> None:
        """Print the start-up lines, open the run, and tell the callbacks that `fit` is about to train.

        Args:
            val: The first validation set, if there is one.
            monitor: The start-up line about the monitored metric.

        Raises:
            Refusal: The run should not start, or it has no step left in which a changed setting could take effect.
        """
        loop, config = self._loop, self._loop.config
        self._require_sound_start(with_own_batches=False)
        if not self.validates:
            self._note_idle("without validation data", VALIDATION_KEYS)
        if not loop.checkpoint_dir:
            self._note_idle("without a `folder`", ["checkpoint.keep", "checkpoint.asynchronous"])
        if reached := loop.triggers.limits_reached:
            # Otherwise the folder would report the earlier job's results under the new settings.
            keys = [*_OF_THE_UPDATE, *_OF_THE_BATCHES, *_OF_THE_BEST]
            if changed := self._components.record.untried_changes(keys, loop.progress.step, loop.progress.epoch):
                raise Refusal(
                    f"the run has reached {listing(reached)} already, so a change of {listing(changed, 3)} can have "
                    "no effect.",
                    "Raise that limit, or resume from an earlier checkpoint.",
                )
            self.note(f"the run has reached {listing(reached)} already, and so trains no further")
        decay, total = config.trainer.ema_decay, loop.updater.schedule.total
        if decay and total and not config.trainer.ema_warmup and (share := decay**total) > 0.5:
            self.note(
                f"after {total:,} steps, the first weights still make up {share:.0%} of the moving average, which is "
                "validated and exported; trainer.ema_warmup=true suits short runs"
            )
        optimizing = optimizer_lines(loop.updater.optimizer, loop.updater.schedule)
        facts = self._components.record.facts(loop.progress.step) | self._batchnorm_line()
        if self._components.takeover:
            rate = max(loop.updater.schedule.next_update().rates.values())
            facts["progress"] = f"{self._components.takeover.summary}; this run's next rate is {rate:.6g}"
        loop.console.facts(facts | optimizing | {"monitor": monitor})
        self.open(to_train=True)
        if val and config.log.pictures:
            self._add_pictures(val)
        loop.triggers.is_cut_short = False
        self._start_training("training")

    def start_own_loop(self, own_batch: list[MicroBatch] | None) -> None:
        """Check the settings and open the run before the first step of the user's own loop. Later calls do nothing.

        Args:
            own_batch: The step's micro-batches if the user made the batch, or None if it came from `Trainer.batches`.

        Raises:
            Refusal: A setting cannot be honoured in such a loop.
        """
        if self._is_training:
            return
        with_own_batches = own_batch is not None
        if own_batch is not None:
            self._loop.updater.expect_micro_batches(max(self._loop.world.gather(len(own_batch[0].indices))))
        if with_own_batches and self._loop.updater.schedule.counts_epochs:
            raise Refusal("the scheduler's interval is an epoch, but batches of your own have none.", "Use `batches`.")
        self.require_schedule(has_validation=True)
        self._require_sound_start(with_own_batches)
        self._note_idle("in a loop of your own, only in `fit`", _FIT_ONLY)
        if with_own_batches:
            self._note_idle("on batches of your own, only on those of `batches`", _BATCHES_ONLY)
        if self.train is None:
            self._note_idle("without a training dataset, which is needed to count a step's FLOPs", ["log.peak_tflops"])
        self.open(to_train=True)
        self._start_training("your loop")

    @contextlib.contextmanager
    def ending_on_stop(self, is_fit: bool) -> Iterator[None]:
        """If a stop signal ends the block, save and end the run, and then raise Stopped again.

        `is_fit` says whether `fit` runs the block. If it is true, any other exception marks the run as failed in
        summary.json.
        """
        try:
            yield
        except Stopped as stop:
            if self._loop.world.stop_points.is_agreed(stop):
                self._loop.save_if(True, wait=True)
                self.end_training(stop, is_fit)
            raise
        except Exception:
            if is_fit:  # Write the status now, since the user's code may catch the error.
                with contextlib.suppress(OSError):
                    self._loop.reporter.write_summary("failed")
            raise

    def end_training(self, stop: Stopped | None, is_fit: bool) -> dict[str, Any]:
        """Wait for the last checkpoint and the mirror, call `on_train_end`, and write summary.json.

        Args:
            stop: The stop signal's exception, if a signal has ended the run.
            is_fit: Whether `fit` has run. Only then are the closing lines printed.

        Returns:
            The content of summary.json.

        Raises:
            HarnessError: The run has finished, but its last upload to the mirror has failed.
        """
        loop = self._loop
        loop.updater.finish_pending_step()
        loop.finish_saving()
        if self._is_training:
            self._is_training = False
            loop.updater.check_last_rate()
            loop.call("on_train_end")
        perf = loop.reporter.performance(on_console=is_fit)
        if is_fit and loop.triggers.out_of_patience:
            patience = loop.config.trainer.patience
            loop.console.say(f"stopped early: no new best {loop.progress.monitor} in {patience} validation(s)")
        elif is_fit and loop.triggers.is_cut_short:
            loop.console.say(f"stopped early: a callback asked for it at step {loop.progress.step}")
        if loop.updater.scalers and loop.progress.step and not loop.progress.updates:
            loop.console.warn(
                "no step has updated the model: each one overflowed in fp16 while the loss scale was coming down. "
                "Train for longer, or lower precision.init_scale"
            )
        elif is_fit and (skipped := loop.progress.step - loop.progress.updates):
            loop.console.say(f"{skipped:,} of the run's {loop.progress.step:,} steps were skipped, and made no update")
        loop.reporter.flush()
        # Do not wait for the upload if Slurm is to requeue the job. The wait could outlast the time that is left for
        # requeueing, and the next job uploads what is missing.
        is_requeued = stop and loop.world.broadcast_from_main(lambda: will_be_requeued(stop.signum))
        mirror = None if is_requeued else loop.checkpoints.finish_uploading()
        extra = {"perf": perf, "signal": stop and stop.signum, "mirror": mirror}
        if mirror and "error" in mirror and not stop:
            loop.reporter.write_summary("failed", **extra)
            raise HarnessError(
                f"the run is saved at step {loop.progress.step}, but its mirror is not up to date: {mirror['error']}.",
                "The same command with resume=auto uploads the rest.",
            )
        return loop.reporter.write_summary("stopped" if stop else "finished", **extra)

    def close(self) -> None:
        """End the run, close its files and loggers, and unlock its folder. The model can still be run and saved."""
        if self._is_closed:
            return
        loop = self._loop
        if self._components.record.info is not None and loop.reporter.status in ("running", "finished"):
            self.end_training(None, is_fit=False)
        self._is_closed = True
        loop.reporter.close()
        self._components.folder_lock.close()
        atexit.unregister(self._abandon)
        with contextlib.suppress(ValueError):  # `World.run` removes an exit callback from the list before calling it.
            loop.world.exit_callbacks.remove(self.close)

    def _require_sound_start(self, with_own_batches: bool) -> None:
        """Refuse a run that should not start.

        A new run is refused if there is a `BlockingNote`, which warns of a wrong result. After `Trainer.load`, a run is
        refused if a setting that affects training would change only because it was left out. For example, the loaded
        run had `trainer.ema_decay=0.99`, and this Trainer was given no `ema_decay` and so would use the default.
        """
        self._loop.console.report_blocking_notes(stops=self._loop.progress.is_at_start)
        if (in_tokens := self._loop.config.settings_in_tokens) and self._loop.progress.tokens is None:
            raise Refusal(
                f"{in_tokens[0]} goes by the run's count of tokens, but its earlier steps have not counted them.",
                "Use the setting that counts steps.",
            )
        updater, record, keys = self._loop.updater, self._components.record, list(_OF_THE_UPDATE)
        if not with_own_batches:
            keys += _OF_THE_BATCHES
        if self._loop.config.trainer.max_train_samples:
            keys.append("trainer.limits_take")
        if sync_batchnorm.batch_norms_of(self._components.engine.tree):
            was_synced = record.stored_setting("trainer.sync_batchnorm") is True and self._loop.world.size > 1
            if was_synced != updater.passes.syncs_batchnorm:
                keys.append("trainer.sync_batchnorm")
            if record.stored_setting("trainer.freeze_statistics") or updater.frozen_norms.has_layers:
                keys.append("trainer.freeze_statistics")
        record.require_own_settings(self._args.given, keys)

    def _is_monitor_from_a_callback(self) -> bool:
        """Return whether `trainer.monitor` names a metric that is not the task's, and that a callback could log."""
        loop, name = self._loop, (self._loop.config.trainer.monitor or "loss").rpartition("/")[2]
        is_the_tasks = name in ("loss", *getattr(loop.task.inner, "metric_names", ()))
        callback_may_log = bool(loop.hooks.users_callbacks) and loop.hooks.has("on_validation_end")
        return callback_may_log and not (is_the_tasks or loop.task.has_custom_evaluate)

    def _add_pictures(self, val: DataSource) -> None:
        """Add a callback that logs the model's output for some samples of `val`, if the task has such a callback."""
        loop, task, loggers = self._loop, self._loop.task.inner, self._loop.reporter.loggers
        if isinstance(task, CausalLM) and hasattr(val.dataset, "decode") and not task.generation:
            wanted = loggers.take("log_text")
            example = loop.world.broadcast_from_main(lambda: val.example() if wanted else None)
            if isinstance(example, tuple):
                loop.hooks.add("log.pictures", GeneratedText(example[0], val.dataset.decode))
        elif drawn_predictions.can_draw(task) and loop.world.broadcast(loggers.take("log_image"), 0):
            # `sample_sets` repeats a lone sample, which must be drawn only once.
            samples = val.sample_sets(drawn_predictions.SAMPLES)[0][: val.val_batch_size][: val.split.length]
            batch = loop.world.broadcast_from_main(lambda: val.split.collate(samples))
            if isinstance(batch, tuple | list) and len(batch) == 2 and pictures.is_image(batch[0][0]):
                loop.hooks.add("log.pictures", drawn_predictions.DrawnPredictions(batch, val.classes or []))

    def _batchnorm_line(self) -> dict[str, str]:
        """Return the start-up line that says how many samples BatchNorm sees, if the model has such layers."""
        trainer, ranks = self._loop.config.trainer, self._loop.world.data_size
        if not sync_batchnorm.batch_norms_of(self._components.engine.model):
            return {}
        batch_size = min(trainer.batch_sizes.all)
        samples = micro_batch_size(batch_size, ranks, trainer.micro_batch_size)
        if self._loop.updater.passes.syncs_batchnorm:
            return {"batchnorm": f"sees {min(samples * ranks, batch_size)} samples, synced over {ranks} ranks"}
        return {"batchnorm": f"sees {samples} samples" + (", those of one rank" if ranks > 1 else "")}

    def _check_monitor(self, sets: EvaluationSets, monitor: str) -> None:
        """Refuse a misspelt `monitor` before training starts.

        If the task does not declare its metrics, a trial validation shows their names.
        """
        loop, data = self._loop, sets.behind(monitor)[0]
        is_plain = monitor.endswith("/loss") and loop.task.has_validation_loss and not loop.task.has_custom_evaluate
        if declared := loop.task.metric_names:
            names = [f"{prefix}/{name}" for prefix in sets.prefixes for name in declared]
        elif not loop.progress.is_at_start or is_plain or loop.config.trainer.check_first_step is False:
            return
        else:
            own = next(prefix for prefix, source in sets.validation.items() if source is data)
            prefix = own if monitor.startswith(f"{own}/") else "val"  # A mixture's means have the prefix `val`.
            names = loop.evaluator.try_validation(loop.task, data, prefix, monitor)
        monitoring.require_known(monitor, names, bool(loop.hooks.users_callbacks))

    def _start_training(self, phase: str) -> None:
        """Call `on_train_start` and start the clock. `phase` is the watchdog's name for the time between steps."""
        loop, components = self._loop, self._components
        ideal_s = None
        peak = costs.device_peak_tflops(loop.config.log.peak_tflops, loop.config.precision.name, loop.world.device)
        loop.updater.measures_sizes = peak is not None
        if peak is not None and self.train and loop.reporter.has_readers:
            factory = lora.with_adapters(components.build_model, ModelSettings.of(loop.config))
            ideal_s = costs.ideal_seconds(factory, loop.task, self.train, components.engine, peak)
        liveness.set_phase(phase)
        loop.reporter.write_summary("running")
        self._is_training = True
        loop.call("on_train_start")
        loop.reporter.meter.start(ideal_s)

    def _note_idle(self, when: str, keys: list[str]) -> None:
        """Add the note "KEYS have no effect WHEN", for the `keys` whose values are not the defaults."""
        if idle := self._args.changed_among(*keys):
            self.note(f"{listing(idle)} {'has' if len(idle) == 1 else 'have'} no effect {when}")

    def _abandon(self) -> None:
        """Close the run's files, and mark the run as failed if it is still running.

        This is an `atexit` handler. It may run on any thread, and is not collective.
        """
        reporter = self._loop.reporter
        if reporter.status == "running":
            with contextlib.suppress(OSError):  # The disk may be full.
                reporter.write_summary("failed")
        reporter.close()
        self._loop.checkpoints.wait_briefly()
