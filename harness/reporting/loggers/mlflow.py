"""`+loggers=mlflow`: sends a run's config, metrics, texts and pictures to MLflow."""

import os
import re
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from harness.config.parse import flatten
from harness.errors import Refusal
from harness.files import cache_folder, locked
from harness.reporting.loggers.base import RunInfo

_ID_TAG = "harness.run_id"  # holds `RunInfo.id`, by which a resumed job finds its MLflow run
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_MAX_KEY_LENGTH, _MAX_VALUE_LENGTH = 250, 6000  # MLflow's limits


class MLflow:
    """Records each job as one MLflow run, which a resume continues. Refuses to start if mlflow is not installed.

    Args:
        tracking_uri: The server or store. None follows MLflow's environment variables and defaults.
        experiment: The experiment's name. None means `$MLFLOW_EXPERIMENT_NAME`, or else "fsdp-harness".
        name: The MLflow run's name. None means the name of the harness's run.
        tags: More tags to set on the run.
    """

    in_background = True

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        name: str | None = None,
        tags: Mapping[str, Any] | None = None,
    ) -> None:
        try:
            import mlflow
        except ImportError:
            raise Refusal("loggers=mlflow needs mlflow.", "Install the mlflow extra: pip install mlflow.") from None
        self._mlflow = mlflow
        self._tracking_uri, self._name, self._tags = tracking_uri, name, dict(tags or {})
        self._experiment = str(experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "fsdp-harness"))

    def start_run(self, run: RunInfo) -> None:
        """Open the MLflow run that is tagged with the id of `run`.

        If there is no such MLflow run, create it, and send it the metrics that `run` has logged so far.
        """
        with locked(cache_folder() / "mlflow.lock"):  # jobs that start at once would each create the database
            self._client = client = self._mlflow.MlflowClient(self._tracking_uri)
            experiment = client.get_experiment_by_name(self._experiment)
            experiment_id = experiment.experiment_id if experiment else client.create_experiment(self._experiment)
        found = client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{run.id}'", max_results=1)
        name = self._name or run.name
        tracked = found[0] if found else client.create_run(experiment_id, tags={_ID_TAG: run.id}, run_name=name)
        self._run_id = tracked.info.run_id
        client.update_run(self._run_id, status="RUNNING")
        settings = {_valid_key(key): str(value)[:_MAX_VALUE_LENGTH] for key, value in flatten(run.config).items()}
        entities, params = self._mlflow.entities, []
        tags = {"harness.folder": run.folder, "harness.sweep": run.sweep, **self._tags}
        for key, value in settings.items():
            if key not in tracked.data.params:
                params.append(entities.Param(key, value))
            elif tracked.data.params[key] != value:  # MLflow cannot change a parameter, so the new value is a tag
                tags[_valid_key(f"resumed.{key}")] = value
        run_tags = [entities.RunTag(key, str(value)) for key, value in tags.items() if value is not None]
        client.log_batch(self._run_id, params=params, tags=run_tags)
        if not found:
            self._log_rows(run.earlier_metrics())

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Log the metrics in one request."""
        self._log_rows([(metrics, step)])

    def log_text(self, tag: str, text: str, step: int) -> None:
        """Store `text` as an artifact that is named after `tag` and `step`."""
        self._client.log_text(self._run_id, text, f"{_valid_key(tag)}/step-{step:08d}.txt")

    def log_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Store `image` as an artifact that is named after `tag` and `step`."""
        self._client.log_image(self._run_id, image, artifact_file=f"{_valid_key(tag)}/step-{step:08d}.png")

    def end_run(self, status: str) -> None:
        """Give the MLflow run its final `status`."""
        self._client.set_terminated(self._run_id, _STATUSES[status])

    def _log_rows(self, rows: Iterable[tuple[Mapping[str, float], int]]) -> None:
        """Log pairs of metrics and their step as one batch."""
        now_ms = int(time.time() * 1000)
        batch = [
            self._mlflow.entities.Metric(_valid_key(name), value, now_ms, step)
            for metrics, step in rows
            for name, value in metrics.items()
        ]
        self._client.log_batch(self._run_id, metrics=batch)


def _valid_key(name: str) -> str:
    """Replace the characters that MLflow forbids in a key. One bad key would make it reject the whole batch."""
    return re.sub(r"[^/\w.\- :]", "_", name)[:_MAX_KEY_LENGTH]
