"""Where a run stands. Every rank has the same, and a checkpoint's manifest holds all of it."""

import math
import re
from dataclasses import dataclass, field

from harness.config.schema import TrainerConfig
from harness.data.loading.order import Position
from harness.errors import Refusal, suggest


class UnknownMetric(Refusal):
    """`trainer.monitor` names nothing that validation reports."""


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    offset: int = 0
    updates: int = 0  # steps that moved the weights; the schedule follows these
    bad_steps: int = 0  # in a row
    validated_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    monitor: str | None = None
    mode: str = "min"
    best_step: int | None = None
    best_value: float | None = None
    since_best: int = 0

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.offset)

    def watch(self, monitor: str, mode: str, known: list[str] | None) -> None:
        """Choose the metric that decides what is best. A best by another metric is forgotten."""
        monitor = monitor if monitor.startswith("val/") else f"val/{monitor}"
        _require_metric(monitor, known or [monitor])
        if mode == "auto":
            mode = "min" if re.search("loss|perplexity|error|mae|mse", monitor) else "max"
        if (monitor, mode) != (self.monitor, self.mode):
            self.monitor, self.mode, self.best_step, self.best_value, self.since_best = monitor, mode, None, None, 0

    def record_validation(self, metrics: dict[str, float], config: TrainerConfig) -> None:
        _require_metric(str(self.monitor), list(metrics))
        self.validated_step, self.metrics = self.step, metrics
        value, sign = metrics[str(self.monitor)], 1 if self.mode == "max" else -1
        if math.isfinite(value) and (self.best_value is None or sign * (value - self.best_value) > config.min_delta):
            self.best_step, self.best_value, self.since_best = self.step, value, 0
        else:
            self.since_best += 1


def _require_metric(monitor: str, names: list[str]) -> None:
    if monitor not in names:
        raise UnknownMetric(f"trainer.monitor is {monitor}, which is no metric.", suggest(monitor, names))


@dataclass(frozen=True)
class Cadence:
    """When to log, validate, save and end."""

    config: TrainerConfig
    save_every: int | None

    @property
    def max_epochs(self) -> int | None:
        return self.config.max_epochs or (None if self.config.max_steps else 1)

    def out_of_patience(self, progress: Progress) -> bool:
        return progress.since_best >= (self.config.patience or math.inf)

    def ends(self, progress: Progress) -> bool:
        limits = progress.step >= (self.config.max_steps or math.inf), progress.epoch >= (self.max_epochs or math.inf)
        return any(limits) or self.out_of_patience(progress)

    def logs(self, progress: Progress) -> bool:
        return progress.step % self.config.log_every == 0 or self.ends(progress)

    def validates(self, progress: Progress) -> bool:
        due = progress.step % self.config.val_every == 0 if self.config.val_every else progress.offset == 0
        return (due or self.ends(progress)) and progress.step not in (0, progress.validated_step)

    def saves(self, progress: Progress) -> bool:
        due = self.save_every is not None and progress.step % self.save_every == 0
        return due or progress.best_step == progress.step or self.ends(progress)
