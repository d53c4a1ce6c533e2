"""The default logger: TensorBoard events in the run's folder."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from omegaconf import OmegaConf
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch.utils.tensorboard import SummaryWriter

from harness.checkpoint import history_files
from harness.config.parse import flatten
from harness.reporting import history
from harness.reporting.loggers.base import BEST_TAG, RunInfo

_ALWAYS = ("engine.name", "precision.name", "optimizer.lr", "trainer.batch_size", "seed")


class TensorBoard:
    """Writes to `tensorboard/` in the run's folder."""

    _writer: Any

    def start_run(self, run: RunInfo) -> None:
        """Write the config, and the hyperparameters for the HParams tab."""
        if run.folder is None:
            raise ValueError("it writes to the run's folder, and the Trainer was given no `folder`")
        self._writer = SummaryWriter(str(run.folder / history_files.EVENTS), max_queue=1000)
        config = OmegaConf.create(run.config, flags={"allow_objects": True})
        self.log_text(history.CONFIG_TAG, OmegaConf.to_yaml(config), 0)
        flat = flatten(run.config)
        values = run.swept | {key.removesuffix(".name"): flat.get(key) for key in _ALWAYS} | run.swept
        values = {key: it if isinstance(it, str | int | float) else json.dumps(it) for key, it in values.items()}
        for summary in (_columns(values, run.monitor), hparams_pb(values, trial_id=run.name)):
            self._writer.file_writer.add_event(Event(summary=summary), 0)

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Write one scalar a value."""
        for tag, value in metrics.items():
            self._writer.add_scalar(tag, value, step)

    def log_text(self, tag: str, text: str, step: int) -> None:
        """Write the text as a code block, since TensorBoard would read it as Markdown and HTML."""
        self._writer.add_text(tag, "\n".join("    " + line for line in text.splitlines()), step)

    def log_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Write a picture."""
        self._writer.add_image(tag, image, step, dataformats="HWC")

    def flush(self) -> None:
        """Wait until all events are in the file."""
        self._writer.flush()

    def close(self) -> None:
        """Close the file."""
        self._writer.close()


def _columns(values: dict[str, Any], monitor: str) -> Summary:
    """What the HParams tab shows. Left to itself it takes the first five scalars by name, which are all `perf/`.

    No column gets a list of values, as the tab would hide the runs that have others.
    """
    kinds = {str: api_pb2.DATA_TYPE_STRING, bool: api_pb2.DATA_TYPE_BOOL}
    settings = [
        api_pb2.HParamInfo(name=key, type=kinds.get(type(it), api_pb2.DATA_TYPE_FLOAT64)) for key, it in values.items()
    ]
    tags = dict.fromkeys([BEST_TAG, monitor, "val/loss", "train/loss", "perf/samples_per_s", "perf/peak_memory_mib"])
    metrics = [api_pb2.MetricInfo(name=api_pb2.MetricName(tag=tag)) for tag in tags]
    content = plugin_data_pb2.HParamsPluginData(
        experiment=api_pb2.Experiment(hparam_infos=settings, metric_infos=metrics)
    )
    about = metadata.create_summary_metadata(content)
    return Summary(value=[Summary.Value(tag=metadata.EXPERIMENT_TAG, metadata=about, tensor=metadata.NULL_TENSOR)])
