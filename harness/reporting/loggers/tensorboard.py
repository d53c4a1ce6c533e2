"""A run's TensorBoard events."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from harness import seeding
from harness.config.parse import flatten
from harness.config.schema import Config
from harness.reporting import history, pictures

_ALWAYS = ("engine.name", "precision.name", "optimizer.lr", "trainer.batch_size", "seed")
_MISTAKES = 16
BEST_TAG = "val/best"


class TensorBoard:
    def __init__(self, run: Path, config: Config, swept: dict[str, Any], monitor: str) -> None:
        self._writer = SummaryWriter(str(run / history.EVENTS), max_queue=1000)
        settings = dataclasses.asdict(config)
        self.text(history.CONFIG_TAG, OmegaConf.to_yaml(OmegaConf.create(settings, flags={"allow_objects": True})), 0)
        flat = flatten(settings)
        values = swept | {key.removesuffix(".name"): flat.get(key) for key in _ALWAYS} | swept
        values = {key: it if isinstance(it, str | int | float) else json.dumps(it) for key, it in values.items()}
        for summary in (_columns(values, monitor), hparams_pb(values, trial_id=run.name)):
            self._writer.file_writer.add_event(Event(summary=summary), 0)  # type: ignore[attr-defined]

    def scalars(self, values: dict[str, float], step: int) -> None:
        for tag, value in values.items():
            self._writer.add_scalar(tag, value, step)

    def text(self, tag: str, text: str, step: int) -> None:
        """As a code block, since TensorBoard would read it as Markdown and HTML."""
        self._writer.add_text(tag, "\n".join("    " + line for line in text.splitlines()), step)

    def inputs(self, batch: Any, step: int) -> None:
        images = next(iter(batch.values() if isinstance(batch, dict) else batch), None)
        if isinstance(images, Tensor) and images.dim() == 4 and pictures.is_image(images[0]):
            self._writer.add_image("train/inputs", pictures.grid(list(images[:32])), step, dataformats="HWC")

    def classifier(self, records: dict[str, Tensor], classes: list[str], dataset: Any, step: int) -> None:
        if not {"label", "prediction", "loss"} <= set(records):
            return
        labels, predictions = records["label"], records["prediction"]
        self._writer.add_image(
            "val/confusion", pictures.confusion(labels, predictions, classes), step, dataformats="HWC"
        )
        wrong = ((labels != predictions) & (labels >= 0)).nonzero().flatten()
        worst = wrong[records["loss"][wrong].argsort(descending=True)[:_MISTAKES]].tolist()
        if not worst or not hasattr(dataset, "__len__"):
            return
        names = dict(enumerate(classes))
        pairs = [[names.get(int(it[row]), str(int(it[row]))) for it in (labels, predictions)] for row in worst]
        indices = records["index"][worst].tolist()
        with seeding.preserved():
            samples = [dataset[index] for index in indices]
        images = [next(iter(sample.values() if isinstance(sample, dict) else sample)) for sample in samples]
        if all(map(pictures.is_image, images)):
            captions = [f"is {pictures.short(true, 14)}\nsaid {pictures.short(said, 12)}" for true, said in pairs]
            self._writer.add_image("val/worst_mistakes", pictures.grid(images, captions), step, dataformats="HWC")
        else:
            name = getattr(dataset, "sample_name", lambda index: f"sample {index}")
            lines = [f"is {true}, said {said}: {name(i)[:300]}" for (true, said), i in zip(pairs, indices, strict=True)]
            self.text("val/worst_mistakes", "\n".join(lines), step)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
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
