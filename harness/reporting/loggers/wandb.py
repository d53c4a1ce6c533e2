"""`+loggers=wandb`: Weights & Biases."""

import html
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.errors import Refusal
from harness.reporting.loggers.base import RunInfo

_STEP = "step"  # our own x-axis. W&B's drops values at or below a step that it has seen, as a resumed run may log.


class WandB:
    """One W&B run a job, continued after a resume. `options` that are not None go to `wandb.init`."""

    in_background = True
    _run: Any

    def __init__(self, **options: Any) -> None:
        try:
            import wandb
        except ImportError:
            raise Refusal("loggers=wandb needs wandb.", "Install the wandb extra: pip install wandb.") from None
        self._wandb = wandb
        self._options = {key: value for key, value in options.items() if value is not None}

    def start_run(self, run: RunInfo) -> None:
        """Open the W&B run that has this run's id."""
        defaults: dict[str, Any] = {
            "id": run.id,
            "resume": "allow",
            "reinit": "create_new",
            "project": os.environ.get("WANDB_PROJECT", "fsdp-harness"),
            "name": os.environ.get("WANDB_NAME", run.name),
            "group": os.environ.get("WANDB_RUN_GROUP", run.sweep),
            "dir": os.environ.get("WANDB_DIR", run.folder),
            "config": run.config,
            "allow_val_change": True,  # a resume may change settings
            "settings": {"console": "off"},  # the rank's output has a log file of its own
        }
        self._run = self._wandb.init(**defaults | self._options)
        self._run.define_metric(_STEP, hidden=True)
        self._run.define_metric("*", step_metric=_STEP)
        for metrics, step in run.earlier_metrics() if run.is_new else ():
            self.log_metrics(metrics, step)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Add a row to the run's history."""
        self._run.log({**metrics, _STEP: step})

    def log_text(self, tag: str, text: str, step: int) -> None:
        """Add the text, escaped."""
        self._run.log({tag: self._wandb.Html(f"<pre>{html.escape(text)}</pre>"), _STEP: step})

    def log_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Add a picture."""
        self._run.log({tag: self._wandb.Image(image), _STEP: step})

    def end_run(self, status: str) -> None:
        """Upload what is left, and mark the run as finished, preempted or failed."""
        if status == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(status != "finished"))
