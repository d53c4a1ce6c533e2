"""The callback behind `log.profile_steps`."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from harness import StepStats, Trainer


class Profiler:
    """Skips three steps, then writes a torch.profiler trace of the next `steps` steps to `folder`/rank-N.json."""

    makes_requests = False

    def __init__(self, steps: int, folder: Path) -> None:
        self._steps, self._folder = steps, folder
        self._profiler: torch.profiler.profile | None = None

    def on_train_start(self, trainer: "Trainer") -> None:
        """Start the profiler's schedule."""
        self._folder.mkdir(parents=True, exist_ok=True)
        self._profiler = torch.profiler.profile(
            schedule=torch.profiler.schedule(wait=2, warmup=1, active=self._steps, repeat=1),
            on_trace_ready=lambda done: done.export_chrome_trace(str(self._folder / f"rank-{trainer.rank}.json")),
        )
        self._profiler.start()

    def on_step_end(self, trainer: "Trainer", stats: "StepStats") -> None:
        """Advance the profiler's schedule by one step."""
        if self._profiler:
            self._profiler.step()

    def on_train_end(self, trainer: "Trainer") -> None:
        """Stop the profiler, which writes what it has recorded if the run ended before the trace was complete."""
        if self._profiler:
            self._profiler.stop()
