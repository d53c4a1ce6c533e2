"""The `Logger` protocol, and `RunInfo`, which describes the run to a logger."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from harness.reporting import history

BEST_TAG = "val/best"  # the tag under which the monitored metric's best value so far is logged
TOKENS_TAG = "train/tokens"  # the number of input tokens so far


@dataclass(frozen=True)
class RunInfo:
    """The run that a logger is about to record.

    Attributes:
        id: Identifies the run in a tracker, and stays the same when the run is resumed.
        name: The run's name, for display.
        folder: The run's folder, or None for a Trainer that has none.
        config: The resolved config.
        swept: This job's values of the settings that its sweep varies.
        sweep: The name of the job's sweep, if it is part of one.
        monitor: The metric that picks the best checkpoint.
        step: The step of the checkpoint that the run resumes from, or 0.
        is_new: Whether `id` is new. A job that branches off a run, for example by resuming from an older checkpoint,
            gets a new id although its `step` is above 0.
    """

    id: str
    name: str
    folder: Path | None
    config: dict[str, Any]
    swept: dict[str, Any]
    sweep: str | None
    monitor: str
    step: int
    is_new: bool

    def earlier_metrics(self) -> Iterator[tuple[dict[str, float], int]]:
        """Yield what the run logged up to `step`, as pairs of arguments for `log_metrics`."""
        if self.folder and self.step:
            for row in history.read_metrics(self.folder):
                step = row.pop("step")
                if step <= self.step:
                    yield {name: value for name, value in row.items() if value is not None}, step


class Logger(Protocol):
    """Any object that records metrics, on rank 0 alone. It needs no base class. Only `log_metrics` is required.

    These members are optional:

    - `start_run(run)` is called first, with a `RunInfo`. If it raises, the logger gets no further calls.
    - `log_text(tag, text, step)` records plain text, such as a generated sample.
    - `log_image(tag, image, step)` records a uint8 array of shape (height, width, 3).
    - `log_histogram(tag, counts, edges, step)` records a histogram, which has one more edge than it has counts.
    - `flush()` writes out whatever is buffered. It is called before each checkpoint.
    - `end_run(status)` is called once, with the run's final status: "finished", "stopped" or "failed".
    - `close()` releases the logger's resources. It is called last.
    - `in_background = True` moves the calls to a thread of their own, so that a slow server cannot hold up training.
    """

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Record the values of `metrics` at `step`. This may be called several times for one step."""
