"""The beginning and the end of a run, under `fit` or under the user's own loop, and what a failure leaves behind."""

import atexit
import contextlib
from collections.abc import Iterator
from typing import Any

from harness import pulse
from harness.callbacks.generated_text import GeneratedText
from harness.data.loading.source import DataSource
from harness.distributed.environment import will_be_requeued
from harness.errors import HarnessError, Refusal, Stopped, listing
from harness.init import lora
from harness.optim.schedules import Monitor
from harness.reporting import costs
from harness.reporting.optimizers import optimizer_lines
from harness.tasks.causal_lm import CausalLM
from harness.training import auto, final_test, monitoring, packing_check, setup
from harness.training.assembly import Assembly
from harness.training.data_sets import EvaluationSets
from harness.training.progress import require_metric
from harness.training.recipe import Recipe

VALIDATION_KEYS = [f"trainer.{key}" for key in ("val_every", "monitor", "monitor_mode", "patience", "min_delta")]
_FIT_ONLY = [*VALIDATION_KEYS, "checkpoint.every", "checkpoint.every_minutes"]
_BATCHES_ONLY = ["trainer.shuffle", "trainer.drop_last", "trainer.max_train_samples", "trainer.max_epochs"]
# The settings that decide what a step computes.
_OF_THE_UPDATE = ["optimizer", "param_groups", "scheduler", "trainer.clip_norm", "trainer.ema_decay", "trainer.freeze"]
_OF_THE_UPDATE += ["trainer.layer_decay", "trainer.sync_batchnorm", "trainer.freeze_statistics"]
_OF_THE_BATCHES = ["seed", "trainer.batch_size", "trainer.shuffle", "trainer.drop_last", "trainer.max_train_samples"]


class Lifecycle:
    """Opens a run at its first step or logged value, and closes it when the launched function returns.

    All methods are collective.
    """

    def __init__(self, parts: Assembly, recipe: Recipe) -> None:
        self._parts, self._loop, self._recipe = parts, parts.loop, recipe
        self._train: DataSource | None = None
        self._is_training = self._is_closed = False
        self._first_step = self._loop.progress.step
        # Any other run needs no closing, and nothing here should keep its model in memory.
        self._keeps_records = any(
            self._loop.world.gather(bool(recipe.callbacks or recipe.loggers or parts.record.has_folder))
        )
        self.note(
            *self._loop.world.notes,
            *parts.engine.notes,
            *self._loop.hooks.notes,
            *self._loop.updater.optimizer.notes,
            *self._loop.updater.notes,
        )
        if self._keeps_records:
            self._loop.world.finishers.append(self.close)
        if not auto.is_wanted(recipe.config):
            self._note_idle("unless the engine or the micro-batch size is auto", ["trainer.memory_gib"])
        if parts.train:
            self.admit_training_data(parts.train)

    def note(self, *notes: str) -> None:
        """Show each note, unless it has been shown."""
        self._parts.console.notes(notes)

    def admit(self, data: DataSource) -> None:
        """Check a dataset against the model, and show its notes."""
        setup.require_fit(data.dataset, self._parts.engine, self._loop.task)
        self.note(*data.notes, *self._parts.record.admit(data))

    def admit_training_data(self, data: DataSource) -> None:
        """The same for the data that the run trains on."""
        self._parts.record.trains_on(data.classes)
        self.admit(data)
        if self._train is not data:
            self._parts.record.uses(data)
            self.note(*self._loop.task.expect_training_data(data.split))
            packing_check.run(self._loop.evaluator, self._loop.task, data, self._parts.engine)
        self._train = data

    def open(self) -> None:
        """Ready the folder and start the loggers, unless that is done."""
        loop, record = self._loop, self._parts.record
        if record.info is None:
            loop.reporter.open(record.open(loop.progress, self._parts.console), record.classes)
            if loop.checkpoints.mirror and loop.progress.step:
                loop.checkpoints.mirror.catch_up()
            if self._keeps_records:
                atexit.register(self._abandon)

    def require_schedule(self, has_validation: bool) -> None:
        """Refuse a schedule that could not work in this run, and show its notes."""
        schedule = self._loop.updater.schedule
        schedule.require_length()
        if schedule.watches_a_metric and not has_validation:
            raise Refusal("the scheduler goes by a validation metric, and there is none.", "Give fit validation data.")
        self.note(*schedule.notes)

    def admit_evaluated_data(self, sets: EvaluationSets) -> str:
        """Check the sets, and choose the metric to watch. Returns a start-up line about that."""
        loop = self._loop
        for data in sets.all:
            self.admit(data)
            self._parts.record.uses(data)
        if sets.all:
            loop.evaluator.check_task(loop.task, sets.all[0])
            self.note(*loop.evaluator.notes)
        if not sets.validation:
            return "none, as there is no validation data"
        choice = monitoring.watch(loop.progress, loop.config.trainer, loop.task, sets.prefixes)
        loop.updater.schedule.watch(Monitor(choice.name, choice.mode))
        self._try_validation(sets, choice.name)
        reasons = self._parts.record.why_scores_differ(sets.behind(choice.name))
        if reasons and loop.progress.best_step is not None:
            self.note(
                f"scores no longer compare with the earlier ones, because of {listing(reasons, 3)}. The best so far, "
                f"of step {loop.progress.best_step}, is kept, and the next validation gives a new best"
            )
            loop.progress.begin_new_contest()
            loop.updater.schedule.forget_scores()
        return choice.describe()

    def test(self, data: DataSource) -> None:
        """Evaluate the test set, unless the job that this one continues has done so for the same step and settings."""
        loop, earlier = self._loop, self._loop.world.broadcast(self._loop.reporter.earlier_test, 0)
        if earlier and loop.progress.step == self._first_step and not self._parts.record.has_new_settings:
            loop.reporter.keep_test(earlier)
        else:
            final_test.run(self._parts, data)

    def start_fit(self, val: DataSource | None, monitor: str) -> None:
        """Everything between the checks of `fit` and its first step."""
        loop, config = self._loop, self._loop.config
        self._parts.record.require_own_settings(self._recipe.given, [*_OF_THE_UPDATE, *_OF_THE_BATCHES])
        if not val:
            self._note_idle("without validation data", VALIDATION_KEYS)
        if not loop.home:
            self._note_idle("without a `folder`", ["checkpoint.keep", "checkpoint.asynchronous"])
        optimizing = optimizer_lines(loop.updater.optimizer, loop.updater.schedule)
        self._parts.console.facts(self._parts.record.facts(loop.progress.step) | optimizing | {"monitor": monitor})
        self.open()
        if val and config.log.pictures and isinstance(loop.task.inner, CausalLM) and hasattr(val.dataset, "decode"):
            wanted = loop.reporter.loggers.take("log_text")
            example = loop.world.broadcast_from_main(lambda: val.example() if wanted else None)
            if isinstance(example, tuple):
                loop.hooks.add("log.pictures", GeneratedText(example[0], val.dataset.decode))
        loop.cadence.cut_short(False)
        self._start_training("training")

    def start_own_loop(self, with_own_batches: bool) -> None:
        """Before each step of the user's own loop; it acts before the first."""
        if self._is_training:
            return
        self._parts.record.require_own_settings(
            self._recipe.given, _OF_THE_UPDATE + _OF_THE_BATCHES * (not with_own_batches)
        )
        self.require_schedule(has_validation=True)
        if with_own_batches and self._loop.config.scheduler.interval == "epoch":
            raise Refusal("scheduler.interval is epoch, but batches of your own have none.", "Use `batches`.")
        self._note_idle("in a loop of your own, only in `fit`", _FIT_ONLY)
        if with_own_batches:
            self._note_idle("on batches of your own, only on those of `batches`", _BATCHES_ONLY)
        if self._train is None:
            self._note_idle("without a dataset to count the operations on", ["log.peak_tflops"])
        self.open()
        self._start_training("your loop")

    @contextlib.contextmanager
    def ending_on_stop(self, is_fit: bool) -> Iterator[None]:
        """If a stop signal ends the block, save and end the run before Stopped goes on its way."""
        try:
            yield
        except Stopped as stop:
            if self._loop.world.stop_points.is_agreed(stop):
                self._loop.save_if(True, wait=True)
                self.end_training(stop, is_fit)
            raise
        except Exception:
            if is_fit:  # also if the user's code catches it
                with contextlib.suppress(OSError):
                    self._loop.reporter.write_summary("failed")
            raise

    def end_training(self, stop: Stopped | None, is_fit: bool) -> dict[str, Any]:
        """Tell the callbacks, and write the summary. Returns it."""
        loop = self._loop
        loop.updater.finish_pending_step()
        loop.finish_saving()
        if was_training := self._is_training:
            self._is_training = False
            loop.updater.check_last_rate()
            loop.call("on_train_end")
        perf = loop.reporter.performance(on_console=is_fit)
        if was_training:
            loop.check.warn()
        if is_fit and loop.cadence.out_of_patience:
            patience = loop.config.trainer.patience
            self._parts.console.say(f"stopped early: no new best {loop.progress.monitor} in {patience} validation(s)")
        elif is_fit and loop.cadence.is_cut_short:
            self._parts.console.say(f"stopped early: a callback asked for it at step {loop.progress.step}")
        loop.reporter.flush()
        # The next job uploads what is missing, and a wait could outlast the time that is left to requeue this one.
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
        """End the run's records. The model can still be run and saved."""
        if self._is_closed:
            return
        loop = self._loop
        if self._parts.record.info is not None and loop.reporter.status in ("running", "finished"):
            self.end_training(None, is_fit=False)
        self._is_closed = True
        loop.reporter.close()
        self._parts.folder_lock.close()
        atexit.unregister(self._abandon)
        with contextlib.suppress(ValueError):  # it is the finishers that are calling
            loop.world.finishers.remove(self.close)

    def _try_validation(self, sets: EvaluationSets, monitor: str) -> None:
        """Before a fresh run's first update, for a task whose metrics are known only once it has been run."""
        loop, data = self._loop, sets.behind(monitor)[0]
        is_plain = monitor.endswith("/loss") and not loop.task.has_own_evaluate
        if loop.progress.step or loop.task.metric_names or is_plain or loop.config.trainer.check_first_step is False:
            return
        own = next(prefix for prefix, it in sets.validation.items() if it is data)
        prefix = own if monitor.startswith(f"{own}/") else "val"  # a mixture's mean has its sources' names
        if (names := loop.evaluator.try_validation(loop.task, data, prefix, monitor)) is not None:
            require_metric(monitor, names)

    def _start_training(self, phase: str) -> None:
        loop, parts = self._loop, self._parts
        ideal_s = None
        if self._train and loop.reporter.has_readers:
            ideal_s = costs.ideal_seconds(
                lora.applied(parts.build_model, loop.config), loop.task, self._train, loop.config, parts.engine
            )
        pulse.set_phase(phase)
        loop.reporter.write_summary("running")
        self._is_training = True
        loop.call("on_train_start")
        loop.reporter.meter.start(ideal_s)

    def _note_idle(self, when: str, keys: list[str]) -> None:
        if idle := self._recipe.changed_among(*keys):
            self.note(f"{listing(idle)} {'has' if len(idle) == 1 else 'have'} no effect {when}")

    def _abandon(self) -> None:
        """The exit handler of a rank whose job has failed. It may run on any thread, and is not collective."""
        reporter = self._loop.reporter
        if reporter.status == "running":
            with contextlib.suppress(OSError):  # the disk may be full
                reporter.write_summary("failed")
        reporter.close()
        self._loop.checkpoints.linger()
