"""Everything that a training run tells its user. All ranks have a Reporter; only rank 0's writes."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TextIO

from harness import seeding
from harness.checkpoint import history_files
from harness.engines.base import Engine
from harness.files import strict_json
from harness.reporting import summary
from harness.reporting.console import Console
from harness.reporting.loggers.base import BEST_TAG, RunInfo
from harness.reporting.loggers.group import Loggers
from harness.reporting.meter import Meter
from harness.reporting.samples import Exhibit
from harness.reporting.tables import metrics_line, number
from harness.training.progress import Progress
from harness.training.stats import StepStats


class Reporter:
    """Writes to the console, metrics.jsonl, the loggers and summary.json. What comes before `open` waits for it."""

    def __init__(
        self,
        engine: Engine,
        progress: Progress,
        console: Console,
        loggers: Loggers,
        meter: Meter,
        check: dict[str, Any],
    ) -> None:
        """`check` is the outcome of the first step's check, which is filled in when it is known."""
        self._engine, self._progress, self._console, self.loggers, self.meter = (
            engine,
            progress,
            console,
            loggers,
            meter,
        )
        self.latest: dict[str, float] = {}  # the last value logged under each name
        self.status = "running"
        self._check = check
        self._run: RunInfo | None = None
        self._lines: TextIO | None = None
        self._validated: dict[str, float] = {}
        self._classes: list[str] | None = None
        self._early: list[Callable[[], None]] = []
        self._stall_s = 0.0
        self._test: dict[str, Any] = {}
        self.earlier_test: dict[str, Any] | None = None  # on rank 0, that of the job which this one continues
        self._earlier_perf: dict[str, float] | None = None

    @property
    def has_readers(self) -> bool:
        """Whether this rank's logged values go anywhere."""
        return self._lines is not None or bool(self.loggers)

    def open(self, run: RunInfo, classes: list[str] | None) -> None:
        """Start the run's files and loggers."""
        self._run, self._classes = run, classes
        if run.folder and self._engine.world.is_main:
            earlier = summary.read(run.folder)
            self._earlier_perf = earlier.get("perf")
            self.earlier_test = earlier.get("test") if earlier.get("step") == self._progress.step else None
            self._lines = (run.folder / history_files.METRICS).open("a", buffering=1)
        with seeding.preserved():
            self.loggers.start(run)
        self.write_summary("running")
        while self._early:
            self._early.pop(0)()

    def pause(self) -> AbstractContextManager[None]:
        """Around work that is not training, to keep it out of the throughput."""
        return self.meter.paused()

    def log(self, values: Mapping[str, float]) -> None:
        """Record values under the present step."""
        self.latest |= values
        self._write(values, self._progress.step)

    def show(self, exhibits: Iterable[Exhibit], step: int) -> None:
        """Pass pictures and texts to the loggers. They are not even made if none would take them."""
        if self._run is None:
            self._early.append(partial(self.show, exhibits, step))
            return
        for tag, content in exhibits if self.loggers.take("log_image") or self.loggers.take("log_text") else ():
            self._tell_loggers("log_text" if isinstance(content, str) else "log_image", tag, content, step)

    def count_step(self, stats: StepStats) -> None:
        """Take a step whose outcome is known."""
        self.meter.count_step(stats.samples, stats.count)
        if stats.skipped and self._progress.bad_steps == 1:
            self._console.warn(f"step {stats.step} was skipped: its loss or gradients are not finite")

    def train_step(self, stats: StepStats, total: int | None, on_console: bool) -> None:
        """Log a step, and the throughput since the last one that was logged."""
        self._test = {}  # it is that of older weights now
        progress, rates = self._progress, self.meter.close_window()
        values = {"train/loss": stats.loss, "train/grad_norm": stats.grad_norm, "train/lr": stats.lr}
        values |= {f"train/{name}": mean for name, mean in stats.parts.items()}
        if len(stats.lrs) > 1:
            values |= {f"train/lr/{label}": rate for label, rate in stats.lrs.items()}
        values["train/skipped_steps"] = progress.step - progress.updates
        if stats.loss_scale is not None:
            values["train/loss_scale"] = stats.loss_scale
        if self._engine.compiler:
            values["perf/recompilations"] = self._engine.compiler.recompilations
        self.log(values | rates | (progress.bookmark.logged if progress.bookmark else {}))
        if on_console:
            unit = "tokens" if "perf/tokens_per_s" in rates else "samples"
            details = f"loss {number(stats.loss)}  {rates[f'perf/{unit}_per_s']:,.0f} {unit}/s"
            details += f"  MFU {rates['perf/mfu']:.0%}" if "perf/mfu" in rates else ""
            self._console.progress(progress.step, total, details, rates["perf/step_time_s"])

    def validation(self, metrics: dict[str, float], is_scheduled: bool) -> None:
        """Log a validation. One that `is_scheduled` by `fit` has been compared with the best, and is printed."""
        step, best_value = self._progress.step, self._progress.best_value
        self.log(metrics | ({BEST_TAG: best_value} if is_scheduled and best_value is not None else {}))
        self._validated = {} if is_scheduled else self._validated | metrics
        if is_scheduled:
            best = "  (best)" if self._progress.best_step == step else ""
            self._console.say(f"step {step}  {metrics_line(metrics)}{best}")
            self.write_summary("running")

    def test(self, metrics: dict[str, float], weights_step: int) -> None:
        """Log the test set's metrics, which are those of the weights of that step."""
        self.log(metrics)
        self.keep_test({"step": weights_step, "metrics": metrics})

    def keep_test(self, test: dict[str, Any]) -> None:
        """Show a test's outcome, and have it in the summary."""
        self._test = test
        self._console.say(f"test, with the weights of step {test['step']}  {metrics_line(test['metrics'])}")

    def notes(self, notes: list[str]) -> None:
        """Show each note, unless it has been shown."""
        self._console.notes(notes)

    def saved(self, stall_s: float) -> None:
        """Log how long a checkpoint held up training."""
        self._stall_s += stall_s
        self.log({"perf/checkpoint_stall_s": stall_s})

    def flush(self) -> None:
        """Have the loggers write out what they hold."""
        self._tell_loggers("flush")

    def performance(self, on_console: bool) -> dict[str, float]:
        """Collective. The whole run's speed and memory."""
        self._console.close()
        peak = max(self._engine.world.gather(self.meter.peak_memory_mib()))
        perf = self.meter.overall() | {"perf/peak_memory_mib": peak, "perf/checkpoint_stall_s": self._stall_s}
        if self._engine.compiler:
            perf["perf/recompilations"] = max(self._engine.world.gather(self._engine.compiler.recompilations))
        if "perf/step_time_s" not in perf:  # no step was left to make
            return self._earlier_perf or perf
        if on_console:
            waiting = perf["perf/data_wait_s"] / perf["perf/step_time_s"]
            self._console.say(
                f"{number(perf['perf/step_time_s'] * 1000)} ms a step, {waiting:.0%} of it waiting for data; "
                f"{self._stall_s:.2f} s stalled by checkpoints; peak memory {peak:,.0f} MiB a rank"
            )
        self._earlier_perf = perf
        return perf

    def write_summary(self, status: str, **extra: Any) -> dict[str, Any]:
        """Write summary.json, and return its content. Empty values of `extra` are left out."""
        progress, self.status = self._progress, status
        content = summary.describe(
            status,
            progress.step,
            self._engine,
            progress.metrics | self._validated | self._test.get("metrics", {}),
            self._classes,
        )
        best = {"metric": progress.monitor, "mode": progress.mode, "value": progress.best_value}
        content |= {"best": best | {"step": progress.best_step}, **{key: it for key, it in extra.items() if it}}
        content |= {"test": self._test} if self._test else {}
        content |= {"first_step_check": dict(self._check)} if self._check else {}
        if self._run and self._run.folder and self._engine.world.is_main:
            summary.write(self._run.folder, content)
        return content

    def close(self) -> None:
        """End the loggers' run with the present status, and close the files."""
        self._console.close()
        if self._run is not None:
            self.loggers.close(self.status)
        if self._lines:
            lines, self._lines = self._lines, None
            lines.close()

    def _write(self, values: Mapping[str, float], step: int) -> None:
        if self._run is None:
            self._early.append(partial(self._write, values, step))
            return
        if self._lines:
            self._lines.write(strict_json({"step": step, **values}) + "\n")
        self._tell_loggers("log_metrics", dict(values), step)

    def _tell_loggers(self, method: str, *args: Any) -> None:
        if self.loggers:
            with seeding.preserved():  # what a logger draws on rank 0 must not move that rank's dropout masks
                self.loggers.call(method, *args)
