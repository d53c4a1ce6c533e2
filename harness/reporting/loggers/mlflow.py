"""`+loggers=mlflow`: MLflow."""

import os
import re
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from harness.config.parse import flatten
from harness.errors import Refusal
from harness.files import cache_folder, locked
from harness.reporting.loggers.base import RunInfo

_ID_TAG = "harness.run_id"
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_LONGEST_KEY, _LONGEST_VALUE = 250, 6000  # MLflow's limits


class MLflow:
    """One MLflow run a job, continued after a resume. What is None follows MLflow's variables and defaults."""

    in_background = True
    _client: Any
    _run_id: str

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
        self._mlflow, self._tracking_uri, self._name, self._tags = mlflow, tracking_uri, name, dict(tags or {})
        self._experiment = str(experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "fsdp-harness"))

    def start_run(self, run: RunInfo) -> None:
        """Open the MLflow run that is tagged with this run's id, or make it."""
        with locked(cache_folder() / "mlflow.lock"):  # jobs that start at once would each create the database
            self._client = client = self._mlflow.MlflowClient(self._tracking_uri)
            known = client.get_experiment_by_name(self._experiment)
            experiment = known.experiment_id if known else client.create_experiment(self._experiment)
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{run.id}'", max_results=1)
        own = (
            found[0]
            if found
            else client.create_run(experiment, tags={_ID_TAG: run.id}, run_name=self._name or run.name)
        )
        self._run_id = own.info.run_id
        client.update_run(self._run_id, status="RUNNING")
        settings = {_key(key): str(value)[:_LONGEST_VALUE] for key, value in flatten(run.config).items()}
        tags = {"harness.folder": run.folder, "harness.sweep": run.sweep, **self._tags}
        # A parameter cannot be changed, so a resumed run's other values become tags.
        tags |= {_key(f"resumed.{key}"): it for key, it in settings.items() if own.data.params.get(key, it) != it}
        entities = self._mlflow.entities
        client.log_batch(
            self._run_id,
            params=[entities.Param(key, value) for key, value in settings.items() if key not in own.data.params],
            tags=[entities.RunTag(key, str(value)) for key, value in tags.items() if value is not None],
        )
        if not found:
            self._log([metric for row in run.earlier_metrics() for metric in self._as_metrics(*row)])

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Log the values in one request."""
        self._log(self._as_metrics(metrics, step))

    def log_text(self, tag: str, text: str, step: int) -> None:
        """Store the text as an artifact."""
        self._client.log_text(self._run_id, text, f"{_key(tag)}/step-{step:08d}.txt")

    def log_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Store the picture as an artifact."""
        self._client.log_image(self._run_id, image, artifact_file=f"{_key(tag)}/step-{step:08d}.png")

    def end_run(self, status: str) -> None:
        """Give the run its final status."""
        self._client.set_terminated(self._run_id, _STATUSES[status])

    def _as_metrics(self, metrics: Mapping[str, float], step: int) -> list[Any]:
        now_ms = int(time.time() * 1000)
        return [self._mlflow.entities.Metric(_key(name), value, now_ms, step) for name, value in metrics.items()]

    def _log(self, metrics: list[Any]) -> None:
        self._client.log_batch(self._run_id, metrics=metrics)


def _key(name: str) -> str:
    """MLflow refuses a whole batch over one name with other characters than these."""
    return re.sub(r"[^/\w.\- :]", "_", name)[:_LONGEST_KEY]
