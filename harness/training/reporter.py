"""Everything that a training run tells its user. All ranks have a Reporter; only rank 0's writes."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from harness.data.loading.batches import Batch
from harness.data.loading.order import micro_batch_count
from harness.files import strict_json
from harness.reporting import history, summary
from harness.reporting.console import Console
from harness.reporting.loggers.tensorboard import BEST_TAG, TensorBoard
from harness.reporting.meter import Meter
from harness.reporting.tables import metrics_line, number
from harness.training.job import JobSpec
from harness.training.learner import Learner
from harness.training.stats import StepStats
from harness.training.validation import Validation


class Reporter:
    def __init__(
        self,
        job: JobSpec,
        learner: Learner,
        console: Console,
        total_steps: int | None,
        classes: list[str] | None,
        val_dataset: Any,
        ideal_s: float | None,
    ) -> None:
        self._job, self._learner, self._console, self._total = job, learner, console, total_steps
        self._classes, self._val_dataset, self._progress = classes, val_dataset, learner.progress
        world, monitor = learner.world, str(learner.progress.monitor)
        self._meter = Meter(world.device, world.size, learner.task.counts_tokens, ideal_s)
        self._board = TensorBoard(job.folder, learner.config, job.swept, monitor) if world.is_main else None
        self._lines = (job.folder / history.METRICS).open("a", buffering=1) if world.is_main else None
        self._profiler = _profiler(learner.config.log.profile_steps, job.folder, world.rank)
        self._stall_s = 0.0
        self._earlier_perf = summary.read(job.folder).get("perf")
        learner.updater.on_settled = self._settled

    def start(self, notes: list[str], resumed: tuple[Path, list[str]] | None) -> None:
        trainer, ranks = self._learner.config.trainer, self._learner.world.size
        share = -(-trainer.batch_size // ranks)
        parts = micro_batch_count(share, trainer.micro_batch_size)
        facts = summary.setup_lines(self._learner.engine) | {
            "weights": f"resumed at step {self._progress.step} from {resumed[0]}" if resumed else self._learner.origin,
            "batch": f"{trainer.batch_size} global: up to {-(-share // parts)} samples x {parts} pass(es) a rank",
            "folder": str(self._job.folder),
        }
        self._console.facts(facts | ({"changed": "; ".join(resumed[1])} if resumed and resumed[1] else {}))
        self._console.notes([*self._learner.engine.notes, *notes])
        self._write_summary("running")

    def timed(self, batches: Iterator[Batch]) -> Batch:
        """The next batch."""
        if self._profiler:
            self._profiler.step()
        started = time.perf_counter()
        batch = next(batches)
        self._meter.window.data_wait_s += time.perf_counter() - started
        if self._board and self._progress.step == 0 and self._learner.config.log.pictures:
            with self.pause():
                self._board.inputs(batch.parts[0].data, 1)
        return batch

    def pause(self) -> AbstractContextManager[None]:
        """Around work that is not training, to keep it out of the throughput."""
        return self._meter.paused()

    def train_step(self) -> None:
        stats, progress, rates = self._stats, self._progress, self._meter.close_window()
        values = {"train/loss": stats.loss, "train/grad_norm": stats.grad_norm, "train/lr": stats.lr}
        values["train/skipped_steps"] = progress.step - progress.updates
        if stats.loss_scale is not None:
            values["train/loss_scale"] = stats.loss_scale
        self._log(values | rates)
        unit = "tokens" if "perf/tokens_per_s" in rates else "samples"
        details = f"loss {number(stats.loss)}  {rates[f'perf/{unit}_per_s']:,.0f} {unit}/s"
        details += f"  MFU {rates['perf/mfu']:.0%}" if "perf/mfu" in rates else ""
        self._console.progress(progress.step, self._total, details, rates["perf/step_time_s"])

    def validation(self, result: Validation, generated: str | None) -> None:
        step = self._progress.step
        best_value = self._progress.best_value
        self._log(result.metrics | ({} if best_value is None else {BEST_TAG: best_value}))
        best = "  (best)" if self._progress.best_step == step else ""
        self._console.say(f"step {step}  {metrics_line(result.metrics)}{best}")
        if self._board and self._classes and result.records:
            self._board.classifier(result.records, self._classes, self._val_dataset, step)
        if self._board and generated:
            self._board.text("val/generated", generated, step)
        self._write_summary("running")

    def saved(self, stall_s: float) -> None:
        self._stall_s += stall_s
        self._log({"perf/checkpoint_stall_s": stall_s})

    def flush(self) -> None:
        if self._board:
            self._board.flush()

    def close(self) -> None:
        self._console.close()
        for sink in (self._board, self._lines):
            if sink:
                sink.close()
        if self._profiler:
            self._profiler.stop()

    def finish(self, stop_signal: int) -> dict[str, Any]:
        """Collective."""
        peak = max(self._learner.world.gather(self._meter.peak_memory_mib()))
        perf = self._meter.overall() | {"perf/peak_memory_mib": peak, "perf/checkpoint_stall_s": self._stall_s}
        if "perf/step_time_s" in perf:
            waiting = perf["perf/data_wait_s"] / perf["perf/step_time_s"]
            self._console.say(
                f"{number(perf['perf/step_time_s'] * 1000)} ms a step, {waiting:.0%} of it waiting for data; "
                f"{self._stall_s:.2f} s stalled by checkpoints; peak memory {peak:,.0f} MiB a rank"
            )
        else:  # no step was left to make
            perf = self._earlier_perf or perf
        patience = self._learner.config.trainer.patience
        if patience and self._progress.since_best >= patience:
            self._console.say(f"stopped early: no new best {self._progress.monitor} in {patience} validation(s)")
        return self._write_summary("stopped" if stop_signal else "finished", perf=perf, signal=stop_signal or None)

    def _settled(self, stats: StepStats) -> None:
        self._stats, window = stats, self._meter.window
        window.steps, window.samples, window.tokens = (
            window.steps + 1,
            window.samples + stats.samples,
            window.tokens + stats.count,
        )
        if stats.skipped and self._progress.bad_steps == 1:
            self._console.warn(f"step {self._progress.step} was skipped: its loss or gradients are not finite")

    def _log(self, values: dict[str, float]) -> None:
        if self._lines and self._board:
            self._lines.write(strict_json({"step": self._progress.step, **values}) + "\n")
            self._board.scalars(values, self._progress.step)

    def _write_summary(self, status: str, **extra: Any) -> dict[str, Any]:
        progress = self._progress
        content = summary.describe(status, progress.step, self._learner.engine, progress.metrics, self._classes)
        best = {"metric": progress.monitor, "mode": progress.mode, "value": progress.best_value}
        content |= {"best": best | {"step": progress.best_step}, **{key: it for key, it in extra.items() if it}}
        if self._learner.world.is_main:
            summary.write(self._job.folder, content)
        return content


def _profiler(steps: int, run: Path, rank: int) -> torch.profiler.profile | None:
    if not steps:
        return None
    (run / "profile").mkdir(exist_ok=True)
    profiler = torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=3, warmup=1, active=steps, repeat=1),  # the first wait ends before step 1
        on_trace_ready=lambda done: done.export_chrome_trace(str(run / "profile" / f"rank-{rank}.json")),
    )
    profiler.start()
    return profiler
