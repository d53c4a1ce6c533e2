"""`+loggers=wandb`: sends a run's config, metrics, texts and pictures to Weights & Biases."""

import html
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.errors import Refusal
from harness.reporting.loggers.base import RunInfo

# The step is logged as a metric of this name, which serves as the x-axis. W&B's own step counter cannot be used.
# W&B drops the values for a step that its counter has already passed, and a resumed run may log such steps again.
_STEP = "step"


class WandB:
    """Records each job as one W&B run, which a resume continues. Refuses to start if wandb is not installed.

    The `options` that are not None are passed to `wandb.init`, and override the harness's defaults.
    """

    in_background = True

    def __init__(self, **options: Any) -> None:
        try:
            import wandb
        except ImportError:
            raise Refusal("loggers=wandb needs wandb.", "Install the wandb extra: pip install wandb.") from None
        self._wandb = wandb
        self._options = {key: value for key, value in options.items() if value is not None}

    def start_run(self, run: RunInfo) -> None:
        """Open the W&B run that has the id of `run`. A new W&B run is first given the metrics logged so far."""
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
        self._run: Any = self._wandb.init(**defaults | self._options)
        self._run.define_metric(_STEP, hidden=True)
        self._run.define_metric("*", step_metric=_STEP)
        if run.is_new:
            for metrics, step in run.earlier_metrics():
                self.log_metrics(metrics, step)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Add the metrics as one row of the W&B run's history."""
        self._run.log({**metrics, _STEP: step})

    def log_text(self, tag: str, text: str, step: int) -> None:
        """Log `text` under `tag` at `step`, as preformatted, escaped HTML."""
        self._run.log({tag: self._wandb.Html(f"<pre>{html.escape(text)}</pre>"), _STEP: step})

    def log_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Log `image` under `tag` at `step`."""
        self._run.log({tag: self._wandb.Image(image), _STEP: step})

    def log_histogram(self, tag: str, counts: list[float], edges: list[float], step: int) -> None:
        """Log the histogram with these `counts` and `edges` under `tag` at `step`."""
        self._run.log({tag: self._wandb.Histogram(np_histogram=(counts, edges)), _STEP: step})

    def end_run(self, status: str) -> None:
        """Upload the remaining values, and mark the W&B run as finished, preempted or failed, as `status` says."""
        if status == "stopped":
            self._run.mark_preempting()
        self._run.finish(exit_code=int(status != "finished"))
