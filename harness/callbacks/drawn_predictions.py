"""The callback that draws a detector's boxes or a segmenter's masks when `log.pictures` is on."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from harness.data.loading.batches import to_device
from harness.reporting import pictures
from harness.tasks.detection import Detection
from harness.tasks.segmentation import Segmentation
from harness.tasks.supervised import unpack

if TYPE_CHECKING:
    from harness import Trainer

SAMPLES = 4
# A box is drawn if its score is above _MIN_SCORE. The best _MIN_BOXES boxes are drawn whatever their scores, so that
# the pictures of early steps also show predictions.
_MIN_SCORE, _MIN_BOXES = 0.3, 3


def can_draw(task: Any) -> bool:
    """Return whether `task` is a built-in detection or segmentation task, or a subclass that validates like one.

    A subclass with its own `evaluate` may have a model whose output the built-in code cannot read.
    """
    return getattr(type(task), "evaluate", None) in (Detection.evaluate, Segmentation.evaluate)


class DrawnPredictions:
    """After each validation, logs `val/predictions`: the truth and the prediction for each sample of `batch`.

    `classes` are the class names.
    """

    makes_requests = False

    def __init__(self, batch: Any, classes: list[str]) -> None:
        self._batch, self._classes = batch, classes

    def on_validation_end(self, trainer: "Trainer", metrics: Mapping[str, Any]) -> None:
        """Collective. Run the model, and log the picture."""
        task, tiles = trainer.task, []
        if isinstance(task, Detection):
            images, targets = self._batch
            results = trainer.run(lambda model: task.detect(model, to_device(images, trainer.device, False)))
            for image, target, found in zip(images, targets, results, strict=True):
                count = max(_MIN_BOXES, int((found["scores"] > _MIN_SCORE).sum()))
                best = {key: values[found["scores"].argsort(descending=True)[:count]] for key, values in found.items()}
                tiles += [pictures.with_boxes(image, boxes, self._classes) for boxes in (target, best)]
        else:
            images, targets = unpack(self._batch)
            results = trainer.run(lambda model: task.predict(model, images.to(trainer.device)))["mask"]
            for image, target, mask in zip(images, targets, results, strict=True):
                tiles += [pictures.with_mask(image, labels, task.ignore_index) for labels in (target, mask)]
        trainer.log_image("val/predictions", pictures.sheet(tiles, ["truth", "prediction"] * len(images)))
