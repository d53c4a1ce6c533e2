"""`task=detection`: trains torchvision's and transformers' detectors, and computes COCO's mAP with pycocotools.

A batch has torchvision's format: a list of images, and a list with one dict for each image. A dict has the "boxes", as
corners in pixels, and their "labels", which count from 1. `data/coco.py` describes the dicts' optional entries.
"""

import importlib.util
import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness.config.parse import Switch, setting_value
from harness.distributed.global_batch import all_gather
from harness.errors import Refusal
from harness.liveness import heartbeat
from harness.tasks import detectors
from harness.tasks.accumulator import TRUE_BOXES

_METRICS = ("map", "map_50", "map_75", "map_small", "map_medium", "map_large", "mar_1", "mar_10", "mar_100")


class Detection:
    """The detector's own loss, reweighted so that any number of ranks gives the loss of the whole batch in one process.

    Args:
        depends_on_split: If true, the loss is not reweighted. As in a plain DDP script, it then depends on how the
            batch is split among ranks and micro-batches. Most detectors need this setting to use micro-batches: they
            divide their loss by a count such as the number of boxes, and the reweighting needs that count for the whole
            batch at once.

    Attributes:
        has_custom_loss: True if the harness does not know how this detector averages its loss. The loss is then
            checked at the start of training, like a loss that the user wrote.

    Raises:
        Refusal: pycocotools is not installed.
    """

    predicts_from_batch = True
    monitor = "val/map"
    metric_names = _METRICS
    higher_is_better = dict.fromkeys(_METRICS, True)
    validates_loss = False  # torchvision's detectors have no loss in eval mode.
    has_custom_loss = False

    def __init__(self, depends_on_split: bool = False) -> None:
        if not importlib.util.find_spec("pycocotools"):
            raise Refusal("task=detection needs pycocotools.", "Install the detection extra: pip install pycocotools.")
        self.depends_on_split = setting_value(Switch, depends_on_split, "task.depends_on_split")
        self._head_classes: int | None = None
        self._highest_label = 0
        self._average_precisions: list[float] = []

    def expect_model(self, model: nn.Module, *_: Any) -> list[str]:
        """Inspect `model` before it is sharded, and refuse it if it needs masks or keypoints. Returns no notes."""
        self._head_classes, self.has_custom_loss = detectors.classes_of(model), not detectors.is_known(model)
        return []

    def expect_labels(self, lowest: int, highest: int) -> None:
        """Refuse data with labels from `lowest` to `highest` if the model's head has too few classes for them."""
        self._highest_label = max(self._highest_label, highest)
        if self._head_classes is not None and highest > self._head_classes:
            raise Refusal(
                f"the data has {highest} classes, but the model's head has room for {self._head_classes}.",
                "Enlarge the head. torchvision's num_classes includes the background.",
            )

    def loss(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Collective. Return the loss, and its terms under the detector's own names."""
        images, targets = _unpack(batch)
        terms, divisors = detectors.losses(model, images, targets)
        factors = dict.fromkeys(terms, 1.0)
        if divisors and not self.depends_on_split:
            # The detector has divided each term by a count on this rank, such as the number of boxes. The harness will
            # then multiply the loss by this rank's fraction of the images. The factors undo both operations, and divide
            # each term by its count over all ranks instead.
            counts = torch.tensor([[len(images), *divisors.values()]], dtype=torch.float64)
            all_images, *totals = all_gather(counts).sum(0).tolist()
            for (name, own), total in zip(divisors.items(), totals, strict=True):
                factors[name] = (own or 1) / (total or 1) * all_images / len(images)
        parts = {name: term.float() * factors[name] for name, term in terms.items()}
        return parts | {"loss": torch.stack(list(parts.values())).sum()}

    def detect(self, model: nn.Module, images: list[Tensor]) -> list[dict[str, Tensor]]:
        """Return the "boxes", "scores" and "labels" that `model` finds in each of the `images`. Boxes are in pixels."""
        return detectors.detect(model, images)

    def predict(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Return each image's boxes, scores and classes.

        The boxes are scaled back to the size that the image has in its file. The classes count from 0.
        """
        images, targets = _unpack(batch)
        columns: dict[str, list[Any]] = {"boxes": [], "scores": [], "prediction": []}
        for found, target in zip(self.detect(model, images), targets, strict=True):
            boxes = found["boxes"].double()
            if "original_size" in target:
                size = target["original_size"].repeat(2).double()
                boxes = (boxes * size / target["fitted_size"].repeat(2)).clamp(size * 0, size)
            is_kept = (found["labels"] > 0) & boxes.isfinite().all(1) & found["scores"].isfinite()
            columns["boxes"].append(boxes[is_kept])
            columns["scores"].append(found["scores"].float()[is_kept])
            columns["prediction"].append(found["labels"][is_kept] - 1)
        return ({"image_id": [target["image_id"] for target in targets]} if "image_id" in targets[0] else {}) | columns

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Return each image's predictions and its true boxes."""
        columns = self.predict(model, batch) | {TRUE_BOXES: list(map(_true_boxes, _unpack(batch)[1]))}
        return {f"each/{name}": values for name, values in columns.items()}

    def summarize_samples(self, values: Mapping[str, Any]) -> dict[str, float]:
        """Return COCO's metrics.

        A metric for one object size, such as `map_small`, is left out if the data has no object of that size.
        """
        true_labels = [int(objects[:, 6].max()) for objects in values[TRUE_BOXES] if len(objects)]
        if not true_labels:
            raise Refusal("no validation image has an object, so there is no mAP.", "Validate on more images.")
        evaluation = _evaluate_with_pycocotools(values, max(self._highest_label, *true_labels))
        precisions = evaluation.eval["precision"][:, :, :, 0, -1].mean((0, 1))  # for all sizes, and up to 100 boxes
        self._average_precisions = np.where(precisions < 0, np.nan, precisions).tolist()
        return {name: value for name, value in zip(_METRICS, evaluation.stats, strict=False) if value >= 0}

    def summarize_classes(self, totals: Mapping[str, Tensor], values: Mapping[str, Any]) -> dict[str, list[float]]:
        """Return each class's average precision, which `summarize_samples` has just computed."""
        return {"ap": self._average_precisions}


def _unpack(batch: Any) -> tuple[list[Tensor], list[dict[str, Any]]]:
    """Return a batch's images and targets. If the batch has no targets, each image gets an empty dict."""
    if isinstance(batch, Tensor) or all(isinstance(item, Tensor) and item.dim() == 3 for item in batch):
        return list(batch), [{} for _ in batch]
    if len(batch) != 2 or not isinstance(batch[1], list | tuple) or not isinstance(batch[1][0], Mapping):
        raise Refusal(
            "task=detection needs a list of images, and a list of dicts with their boxes and labels.",
            "Use data=coco. For a dataset of your own, set data.collate=harness.data.coco.collate.",
        )
    return list(batch[0]), list(batch[1])


def _true_boxes(target: Mapping[str, Any]) -> Tensor:
    """Return a row for each of an image's objects: its left, top, width, height, area, crowd flag and label."""
    if TRUE_BOXES in target:
        return target[TRUE_BOXES]
    corners = target["boxes"].as_subclass(Tensor).double().reshape(-1, 4)
    sides = corners[:, 2:] - corners[:, :2]
    columns = target.get("area", sides.prod(1)), target.get("iscrowd", sides[:, 0] * 0), target["labels"]
    return torch.cat([corners[:, :2], sides, torch.stack([column.double() for column in columns], 1)], 1)


def _evaluate_with_pycocotools(values: Mapping[str, Any], classes: int) -> Any:
    """Return the finished `COCOeval` of the per-image `values`, for the labels from 1 to `classes`."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    class Evaluation(COCOeval):
        def evaluateImg(self, *args: Any) -> Any:
            heartbeat()
            return super().evaluateImg(*args)

    count = len(values[TRUE_BOXES])
    ids = values.get("image_id", range(count))
    ids = [image_id.item() if isinstance(image_id, Tensor) else image_id for image_id in ids]
    truths, detections = [], []
    # pycocotools breaks ties between scores by the order of the images' ids. The images get new ids from 0 here, so
    # they are first sorted by their own ids, which keeps that order.
    for number, row in enumerate(sorted(range(count), key=lambda row: (isinstance(ids[row], str), ids[row]))):
        for *box, area, is_crowd, label in values[TRUE_BOXES][row].tolist():
            truths.append(
                {"image_id": number, "category_id": int(label), "bbox": box, "area": area, "iscrowd": int(is_crowd)}
            )
        found = (values[name][row].tolist() for name in ("boxes", "scores", "prediction"))
        for (left, top, right, bottom), score, label in zip(*found, strict=True):
            box = [left, top, right - left, bottom - top]
            detections.append(
                {"image_id": number, "category_id": label + 1, "bbox": box, "area": box[2] * box[3], "score": score}
            )

    def indexed(annotations: list[dict[str, Any]]) -> Any:
        dataset = COCO()
        dataset.dataset = {
            "images": [{"id": number} for number in range(count)],
            "categories": [{"id": label} for label in range(1, classes + 1)],
            "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, start=1)],
        }
        dataset.createIndex()
        return dataset

    with redirect_stdout(io.StringIO()):
        evaluation = Evaluation(indexed(truths), indexed(detections), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return evaluation
