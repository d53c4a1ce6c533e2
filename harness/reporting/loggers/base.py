"""What a logger is, and what it is told about the run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from harness.reporting import history

BEST_TAG = "val/best"  # the monitored metric's best value so far


@dataclass(frozen=True)
class RunInfo:
    """The run that a logger is about to record."""

    id: str  # stays the same when the run is resumed
    name: str
    folder: Path | None
    config: dict[str, Any]
    swept: dict[str, Any]  # the settings that vary in this job's sweep
    sweep: str | None  # the sweep's name
    monitor: str  # the metric that picks the best checkpoint
    step: int  # 0, or the step of the checkpoint that it goes on from
    is_new: bool  # whether the id is; a run that branches off an earlier one has a new id and a step above 0

    def earlier_metrics(self) -> Iterator[tuple[dict[str, float], int]]:
        """What was logged up to `step`, as arguments for `log_metrics`."""
        for row in history.read_metrics(self.folder) if self.folder and self.step else ():
            step = row.pop("step")
            if step <= self.step:
                yield {name: value for name, value in row.items() if value is not None}, step


class Logger(Protocol):
    """A place for metrics. It lives on rank 0 alone, may have the methods of `FullLogger`, and needs no base class."""

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Record some values. One step may bring several calls."""


class FullLogger(Logger, Protocol):
    """Everything that a logger can have."""

    in_background: bool  # if true, it is called on a thread of its own, so that a slow server cannot hold up training

    def start_run(self, run: RunInfo) -> None:
        """Called before any other method. If it fails, the logger is left out."""

    def log_text(self, tag: str, text: str, step: int) -> None:
        """Record plain text, such as a generated sample."""

    def log_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Record a picture: uint8, height x width x 3."""

    def flush(self) -> None:
        """Write out what is buffered. Called before each checkpoint."""

    def end_run(self, status: str) -> None:
        """Called once, with "finished", "stopped" or "failed"."""

    def close(self) -> None:
        """Called last."""
