"""Everything that a training run tells its user. Every rank has a Reporter, but only rank 0 writes."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TextIO

import torch

from harness import seeding
from harness.checkpoint import history_files
from harness.checkpoint.state_registry import SavedState, State
from harness.engines.base import Engine
from harness.files import strict_json
from harness.reporting import history, summary
from harness.reporting.console import Console
from harness.reporting.loggers.base import BEST_TAG, TOKENS_TAG, RunInfo
from harness.reporting.loggers.group import Loggers
from harness.reporting.meter import Meter
from harness.reporting.samples import MediaItem
from harness.reporting.tables import format_metrics, format_number, names_of
from harness.training.state.progress import Progress
from harness.training.stats import StepStats


class Reporter:
    """Writes to the console, metrics.jsonl, the loggers and summary.json.

    Values, pictures and texts that are logged before `open` are held back, and written by `open`.

    Args:
        engine: The engine, which the summary describes.
        progress: The run's progress. Values are logged under its `step`.
        console: The terminal.
        loggers: This rank's loggers. Only rank 0 has any.
        meter: Measures time and throughput.
        check: The outcome of the first step's check. StepChecks fills in this dict once the outcome is known.

    Attributes:
        latest: The last value logged under each name.
        since_validation: The last value of each name that was logged since `fit` last validated.
        status: The status that summary.json was last written with.
        earlier_test: The test results that the run's previous job left in summary.json, if this job resumes at the
            step of that summary. Otherwise it is None. Only rank 0 has them.
    """

    def __init__(
        self,
        engine: Engine,
        progress: Progress,
        console: Console,
        loggers: Loggers,
        meter: Meter,
        check: dict[str, Any],
    ) -> None:
        self._engine, self._progress, self._console, self._check = engine, progress, console, check
        self.loggers, self.meter = loggers, meter
        self.latest: dict[str, float] = {}
        self.since_validation: dict[str, float] = {}
        self.status = "running"
        self.earlier_test: dict[str, Any] | None = None
        self._run: RunInfo | None = None  # This stays None until `open`.
        self._waiting_for_open: list[Callable[[], None]] = []
        self._metrics_file: TextIO | None = None
        self._classes: list[str] | None = None
        self._loss_parts: dict[str, list[float]] = {}  # Each named part's values since the last logged step.
        self._steps_since_line = 0
        self._logged_at: dict[str, int] = {}  # The step at which each name was last logged.
        # The step at which `fit` last began a validation, and the names that had been logged at that step until then.
        self._before_validation: tuple[int, set[str]] = -1, set()
        # Each step, name and value that the run's previous job has logged, and that this job may come to log again.
        self._kept_in_history: set[tuple[int, str, float]] = set()
        self._validated: dict[str, float] = {}  # The metrics of validations that the user's own loop asked for.
        self._test: dict[str, Any] = {}
        self._stall_s = 0.0
        self._earlier_perf: dict[str, float] | None = None

    @property
    def has_readers(self) -> bool:
        """Whether this rank's logged values reach a file or a logger."""
        return self._metrics_file is not None or bool(self.loggers)

    @property
    def names_of_this_step(self) -> set[str]:
        """The names under which something has been logged at the present step."""
        return {name for name, step in self._logged_at.items() if step == self._progress.step}

    def open(self, run: RunInfo, classes: list[str] | None) -> None:
        """Open metrics.jsonl and start the loggers for the `run`. `classes` are the class names for the summary."""
        self._run, self._classes = run, classes
        if run.folder and self._engine.world.is_main:
            earlier = summary.read(run.folder)
            self._earlier_perf = earlier.get("perf")
            self.earlier_test = earlier.get("test") if earlier.get("step") == self._progress.step else None
            if self._logged_at:
                rows = (row for row in history.read_metrics(run.folder) if row["step"] == self._progress.step)
                self._kept_in_history = {
                    (row["step"], name, row[name]) for row in rows for name in row.keys() & self._logged_at.keys()
                }
            self._metrics_file = (run.folder / history_files.METRICS).open("a", buffering=1)
        with seeding.preserved():
            self.loggers.start(run)
        self.write_summary("running")
        while self._waiting_for_open:
            self._waiting_for_open.pop(0)()

    def pause(self) -> AbstractContextManager[None]:
        """Return a context for work that is not training, which keeps its time out of the throughput."""
        return self.meter.paused()

    def log(self, values: Mapping[str, float]) -> None:
        """Record the `values` under the present step."""
        self.latest |= values
        self.since_validation |= values
        self._logged_at |= dict.fromkeys(values, self._progress.step)
        self._write(values, self._progress.step)

    def show(self, exhibits: Iterable[MediaItem], step: int) -> None:
        """Pass pictures and texts to the loggers under `step`.

        `exhibits` may be lazy, and is not iterated if no logger takes pictures or text.
        """
        if self._run is None:
            self._waiting_for_open.append(partial(self.show, exhibits, step))
            return
        if self.loggers.take("log_image") or self.loggers.take("log_text"):
            for tag, content in exhibits:
                self._logged_at[tag] = step
                self._tell_loggers("log_text" if isinstance(content, str) else "log_image", tag, content, step)

    def histogram(self, tag: str, counts: list[float], edges: list[float], step: int) -> None:
        """Pass a histogram to the loggers, under `tag` and `step`. `counts` and `edges` describe its bins."""
        if self._run is None:
            self._waiting_for_open.append(partial(self.histogram, tag, counts, edges, step))
        else:
            self._tell_loggers("log_histogram", tag, counts, edges, step)

    def by_class(self, prefix: str, metrics: dict[str, list[float]], classes: list[str], most: int) -> None:
        """Log the `metrics` that have a number for each class, as `val_by_class/METRIC/CLASS`.

        `prefix` is the prefix of the validation set's metrics, and `classes` are the class names. A metric with more
        than `most` classes is not logged, and nor is a value that is NaN.
        """
        start = prefix.replace("val", "val_by_class", 1)
        values = {
            f"{start}/{metric}/{name.replace('/', '_')}": score
            for metric, scores in metrics.items()
            for name, score in zip(names_of(classes, len(scores)), scores, strict=True)
            if len(scores) <= most and not math.isnan(score)
        }
        if values:
            self._logged_at |= dict.fromkeys(values, self._progress.step)
            self._write(values, self._progress.step)

    def count_step(self, stats: StepStats) -> None:
        """Count a step's `stats` in the throughput, and keep the named parts of its loss, such as `kl`, for logging.

        Call this method once the host has read the step's results.
        """
        totals = stats.from_hosts
        self.meter.count_step(stats.samples, totals.tokens, totals.elements, totals.squared_elements)
        self._steps_since_line += 1
        for name, mean in stats.parts.items():
            self._loss_parts.setdefault(name, []).append(mean)
        if stats.skipped and self._progress.bad_steps == 1:
            self._console.warn(f"step {stats.step} was skipped: its loss or gradients are not finite")

    def train_step(self, stats: StepStats, extra: dict[str, float], total: int | None, on_console: bool) -> None:
        """Log a step, and the throughput since the last step that was logged.

        Args:
            stats: The step's results.
            extra: More values to log with the step.
            total: The run's number of steps, if that is known.
            on_console: Whether to show the progress on the terminal too.
        """
        self._test = {}  # Training has gone on, so the results of an earlier test are out of date.
        progress, rates = self._progress, self.meter.close_window()
        values = {"train/loss": stats.loss, "train/grad_norm": stats.grad_norm, "train/lr": stats.lr} | extra
        # If every step since the last logged one had a part of the loss, log the part's latest value. If only some of
        # those steps had the part, log its mean over them.
        for name, means in self._loss_parts.items():
            values[f"train/{name}"] = means[-1] if len(means) == self._steps_since_line else sum(means) / len(means)
        self._loss_parts, self._steps_since_line = {}, 0
        if len(stats.lrs) > 1:
            values |= {f"train/lr/{label}": rate for label, rate in stats.lrs.items()}
        values["train/skipped_steps"] = progress.step - progress.updates
        if progress.tokens is not None:
            values[TOKENS_TAG] = progress.tokens
        if stats.loss_scale is not None:
            values["train/loss_scale"] = stats.loss_scale
        if self._engine.compiler:
            values["perf/recompilations"] = self._engine.compiler.recompilations
        self.log(values | rates | (progress.loader_state.logged if progress.loader_state else {}))
        if on_console:
            unit = "tokens" if "perf/tokens_per_s" in rates else "samples"
            rate = rates[f"perf/{unit}_per_s"]
            details = f"loss {format_number(stats.loss)}  {rate:,.{0 if rate >= 10 else 2}f} {unit}/s"
            details += "  (skipped)" if stats.skipped else ""
            details += f"  MFU {rates['perf/mfu']:.0%}" if "perf/mfu" in rates else ""
            self._console.progress(progress.step, total, details, rates["perf/step_time_s"])

    def expert_load(self) -> None:
        """Collective. Under expert parallelism, log how evenly tokens have been routed to experts since the last call.

        A load of 1 means that an expert got an equal share of its layer's tokens. The logged values are the highest and
        the lowest load of any expert, and the highest mean load of one rank's experts, over all layers.
        """
        world, parallel = self._engine.world, self._engine.parallel
        if not (parallel and (experts := parallel[0].experts)):
            return
        layers = experts.take_load(world.device)
        world.all_reduce_(counts := torch.cat(layers))
        loads = [layer / layer.mean() for layer in counts.cpu().split([len(layer) for layer in layers]) if layer.any()]
        if loads:
            by_expert = torch.cat(loads)
            by_rank = torch.cat([load.view(self._engine.config.ep_size, -1).mean(1) for load in loads])
            extremes = {"max": by_expert.max(), "min": by_expert.min(), "rank_max": by_rank.max()}
            self.log({f"train/expert_load_{name}": float(value) for name, value in extremes.items()})

    def begin_validation(self) -> None:
        """Note that `fit` begins a validation. If that validation does not finish, a resumed run repeats it."""
        self._before_validation = self._progress.step, self.names_of_this_step

    def validation(self, metrics: dict[str, float], is_scheduled: bool) -> None:
        """Log a validation's `metrics`.

        `is_scheduled` says whether `fit` made the validation. If it is true, the metrics are also printed, and
        summary.json is updated.
        """
        step, best_value = self._progress.step, self._progress.best_value
        # Leave out what a callback has logged at this step already, such as the monitored metric.
        unlogged = {
            name: value for name, value in metrics.items() if not is_scheduled or self._logged_at.get(name) != step
        }
        if is_scheduled and self._progress.tokens is not None and self._logged_at.get(TOKENS_TAG) != step:
            unlogged[TOKENS_TAG] = self._progress.tokens  # Loggers plot the validation's losses against the tokens.
        self.log(unlogged | ({BEST_TAG: best_value} if is_scheduled and best_value is not None else {}))
        self._validated = {} if is_scheduled else self._validated | metrics
        if is_scheduled:
            self.since_validation = {}
            best = "  (best)" if self._progress.best_step == step else ""
            self._console.say(f"step {step}  {format_metrics(metrics)}{best}")
            self.write_summary("running")

    def keep_test(self, test: dict[str, Any]) -> None:
        """Print the test set's results, and keep them for the summary.

        `test` holds the `metrics`, and the `step` whose weights were tested.
        """
        self._test = test
        self._console.say(f"test, with the weights of step {test['step']}  {format_metrics(test['metrics'])}")

    def saved(self, stall_s: float) -> None:
        """Log that a checkpoint has held up training for `stall_s` seconds."""
        self._stall_s += stall_s
        self.log({"perf/checkpoint_stall_s": stall_s})

    def flush(self) -> None:
        """Have the loggers write out the values that they have buffered."""
        self._tell_loggers("flush")

    def performance(self, on_console: bool) -> dict[str, float]:
        """Collective. Return the whole run's speed and peak memory, and print them if `on_console` is true."""
        self._console.close()
        peak = max(self._engine.world.gather(self.meter.peak_memory_mib()))
        perf = self.meter.overall() | {"perf/peak_memory_mib": peak, "perf/checkpoint_stall_s": self._stall_s}
        if self._engine.compiler:
            perf["perf/recompilations"] = max(self._engine.world.gather(self._engine.compiler.recompilations))
        if "perf/step_time_s" not in perf:  # This job had no step left to make.
            return self._earlier_perf or perf
        if on_console:
            waiting = perf["perf/data_wait_s"] / perf["perf/step_time_s"]
            self._console.say(
                f"{format_number(perf['perf/step_time_s'] * 1000)} ms a step, {waiting:.0%} of it waiting for data; "
                f"{self._stall_s:.2f} s stalled by checkpoints; peak memory {peak:,.0f} MiB a rank"
            )
        self._earlier_perf = perf
        return perf

    def write_summary(self, status: str, **extra: Any) -> dict[str, Any]:
        """Write summary.json with this `status` and the `extra` entries that are not empty. Returns its content."""
        progress, self.status = self._progress, status
        metrics = progress.metrics | self._validated | self._test.get("metrics", {})
        content = summary.describe(status, progress.step, self._engine, metrics, self._classes)
        best = {"metric": progress.monitor, "mode": progress.mode, "value": progress.best_value}
        content["best"] = best | {"step": progress.best_step}
        optional = extra | {"test": self._test, "first_step_check": dict(self._check)}
        content |= {key: value for key, value in optional.items() if value}
        if self._run and self._run.folder and self._engine.world.is_main:
            summary.write(self._run.folder, content)
        return content

    def state_dict(self) -> State:
        """Return what a resumed run must know of the values that the user's code has logged between validations.

        "tags" are the validation tags that were logged at the present step, but not by a validation of `fit`. A resumed
        run does not log them again, so `history.rewind` keeps them. "monitored" has the monitored metric, if that has
        been logged since the last validation.
        """
        step, names = self._before_validation
        names = names if step == self._progress.step else self.names_of_this_step
        tags = sorted(name for name in names if name.startswith(history.VALIDATION_PREFIXES))
        monitor = str(self._progress.monitor)
        monitored = {
            name: repr(value) for name, value in self.since_validation.items() if monitor in (name, f"val/{name}")
        }
        return State(info={"tags": tags, "monitored": monitored} if tags or monitored else None)

    def load_state_dict(self, saved: SavedState) -> None:
        """Restore what `state_dict` has put into `saved`. The progress must be loaded first."""
        info = saved.info or {"tags": [], "monitored": {}}
        self._logged_at, self._before_validation = dict.fromkeys(info["tags"], self._progress.step), (-1, set())
        self.since_validation = {name: float(text) for name, text in info["monitored"].items()}

    def close(self) -> None:
        """Tell the loggers the run's last status, and close them and metrics.jsonl."""
        self._console.close()
        if self._run is not None:
            self.loggers.close(self.status)
        if self._metrics_file:
            lines, self._metrics_file = self._metrics_file, None
            lines.close()

    def _write(self, values: Mapping[str, float], step: int) -> None:
        if self._run is None:
            self._waiting_for_open.append(partial(self._write, values, step))
            return
        if self._kept_in_history:
            values = {name: value for name, value in values.items() if (step, name, value) not in self._kept_in_history}
            if not values:
                return
        if self._metrics_file:
            self._metrics_file.write(strict_json({"step": step, **values}) + "\n")
        self._tell_loggers("log_metrics", dict(values), step)

    def _tell_loggers(self, method: str, *args: Any) -> None:
        if self.loggers:
            with seeding.preserved():  # A logger's random draws on rank 0 must not change that rank's dropout masks.
                self.loggers.call(method, *args)
