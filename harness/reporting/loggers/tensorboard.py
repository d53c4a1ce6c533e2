"""The default logger, which writes TensorBoard events."""

import json
import re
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
from harness.reporting.loggers.base import BEST_TAG, TOKENS_TAG, RunInfo

# The settings that the HParams tab shows even if they are not swept.
_USUAL_HPARAMS = ("engine.name", "precision.name", "optimizer.lr", "trainer.batch_size", "seed")


class TensorBoard:
    """Writes events to `tensorboard/` in the run's folder."""

    _writer: Any
    _has_layout = False
    _counted = (0, 0)  # the latest step whose metrics included the number of tokens so far, and that number

    def start_run(self, run: RunInfo) -> None:
        """Open the event file, and write the config and the hyperparameters of `run`. Raises if it has no folder."""
        if run.folder is None:
            raise ValueError("it writes to the run's folder, and the Trainer was given no `folder`")
        self._writer = SummaryWriter(str(run.folder / history_files.EVENTS), max_queue=1000)
        config = OmegaConf.create(run.config, flags={"allow_objects": True})
        self.log_text(history.CONFIG_TAG, OmegaConf.to_yaml(config), 0)
        settings, hparams = flatten(run.config), dict(run.swept)
        for key in _USUAL_HPARAMS:
            hparams.setdefault(key.removesuffix(".name"), settings.get(key))
        for key, value in hparams.items():
            if not isinstance(value, str | int | float):
                hparams[key] = json.dumps(value)
        trial = f"{run.name} {run.id[:6]}"  # The HParams tab averages the runs that have the same trial id.
        for summary in (_hparams_columns(hparams, run.monitor), hparams_pb(hparams, trial_id=trial)):
            self._writer.file_writer.add_event(Event(summary=summary), 0)
        # The Custom Scalars tab is laid out from the names of a validation's metrics. A resumed job may end before it
        # validates, so it takes those names from an earlier validation in metrics.jsonl.
        for earlier in history.read_metrics(run.folder):
            self._lay_out_charts(earlier)
            if self._has_layout:
                break

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        """Write each metric as a scalar. The first validation's metrics also lay out the Custom Scalars tab.

        TensorBoard cannot use another metric as the x-axis. A language model's losses and learning rate are therefore
        written a second time, under `by_tokens/`, with the number of tokens in place of the step.
        """
        if TOKENS_TAG in metrics:
            self._counted = step, int(metrics[TOKENS_TAG])
        for tag, value in metrics.items():
            self._writer.add_scalar(tag, value, step)
            if step == self._counted[0] > 0 and tag.endswith(("/loss", "/bits_per_byte", "train/lr")):
                self._writer.add_scalar(history.BY_TOKENS + tag, value, self._counted[1])
        self._lay_out_charts(metrics)

    def log_text(self, tag: str, text: str, step: int) -> None:
        """Write `text` under `tag` at `step`, as a code block so that TensorBoard does not render it as Markdown."""
        self._writer.add_text(tag, "\n".join("    " + line for line in text.splitlines()), step)

    def log_image(self, tag: str, image: np.ndarray, step: int) -> None:
        """Write `image` under `tag` at `step`."""
        self._writer.add_image(tag, image, step, dataformats="HWC")

    def log_histogram(self, tag: str, counts: list[float], edges: list[float], step: int) -> None:
        """Write the histogram with these `counts` and `edges` under `tag` at `step`."""
        centres = (np.array(edges[:-1]) + edges[1:]) / 2
        moments = sum(counts), centres @ counts, centres**2 @ counts
        self._writer.add_histogram_raw(tag, edges[0], edges[-1], *moments, edges[1:], counts, step)

    def flush(self) -> None:
        """Wait until all events are in the file."""
        self._writer.flush()

    def close(self) -> None:
        """Close the event file."""
        self._writer.close()

    def _lay_out_charts(self, metrics: Mapping[str, float]) -> None:
        """Write the layout of the Custom Scalars tab, if there is none yet and `metrics` come from a validation."""
        if not self._has_layout and (layout := _layout(metrics)):
            self._has_layout = True
            self._writer.add_custom_scalars(layout)


def _layout(metrics: Mapping[str, float]) -> dict[str, Any]:
    """Return a chart for each validation metric in `metrics`, which shows its training and validation curves together.

    The result is empty if `metrics` do not come from a validation.
    """
    names = [tag.removeprefix("val/") for tag in metrics if tag.startswith("val/")]
    if not any(name.endswith("samples") for name in names):
        return {}
    charts = {
        name: ["Multiline", [f"^(train|val|val_raw)/{re.escape(name)}$"]]
        for name in names
        if name.rpartition("/")[2] not in ("samples", "tokens", "best")
    }
    return {"Training and validation": charts}


def _hparams_columns(hparams: dict[str, Any], monitor: str) -> Summary:
    """Return the summary that chooses the columns of the HParams tab.

    Without this summary, the tab shows the first five scalars by name, which are all under `perf/`. No hyperparameter
    is given a domain of allowed values, since the tab would hide the runs whose value is outside that domain.
    """
    types = {str: api_pb2.DATA_TYPE_STRING, bool: api_pb2.DATA_TYPE_BOOL}
    experiment = api_pb2.Experiment()
    for name, value in hparams.items():
        experiment.hparam_infos.add(name=name, type=types.get(type(value), api_pb2.DATA_TYPE_FLOAT64))
    tags = BEST_TAG, monitor, "val/loss", "train/loss", "perf/samples_per_s", "perf/peak_memory_mib"
    for tag in dict.fromkeys(tags):
        experiment.metric_infos.add(name={"tag": tag})
    content = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(experiment=experiment))
    return Summary(value=[Summary.Value(tag=metadata.EXPERIMENT_TAG, metadata=content, tensor=metadata.NULL_TENSOR)])
