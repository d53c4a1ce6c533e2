"""`task=segmentation`: predicts a class for each pixel or voxel. The logits have their classes in dimension 1."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from harness import seeding
from harness.config.parse import setting_value
from harness.data.loading.batches import Split
from harness.data.loading.order import shuffled
from harness.errors import Refusal
from harness.liveness import heartbeat
from harness.tasks.classification import WeightedCrossEntropy, counts_by_class
from harness.tasks.supervised import IGNORE, compute_logits, unpack, unpack_sample

_VOID = 255  # the usual label of ignored pixels, but also the usual white of a black-and-white mask
_MASKS_TO_INSPECT = 128
_INTERPOLATIONS = {3: "linear", 4: "bilinear", 5: "trilinear"}  # by the logits' number of dimensions


class Segmentation(WeightedCrossEntropy):
    """Cross-entropy over the pixels. Logits with a lower resolution than the masks are scaled up to the masks.

    Args:
        label_smoothing: As in torch. It applies to training alone.
        class_weights: A list, a mapping from class names, or "balanced". It applies to training alone.
        ignore_index: The label of the pixels that do not count. With None, only -100 is ignored. "auto" means 255, but
            stops the job if the masks seem to use 255 for their last class, as black-and-white masks do.
    """

    monitor = "val/miou"
    metric_names = ("miou", "dice", "pixel_accuracy")
    higher_is_better = dict.fromkeys(metric_names, True)
    # The highest label other than 255 in the inspected masks. It is None unless `ignore_index` is "auto" and those
    # masks contain 255.
    _highest_other_label: int | None = None

    def __init__(
        self, label_smoothing: float = 0.0, class_weights: Any = None, ignore_index: int | str | None = "auto"
    ) -> None:
        super().__init__(label_smoothing, class_weights)
        self._is_auto = ignore_index == "auto"
        if ignore_index is not None:
            self.ignore_index = _VOID if self._is_auto else setting_value(int, ignore_index, "task.ignore_index")

    def expect_training_data(self, split: Split) -> list[str]:
        """Look for the label 255 in a random sample of the masks if `ignore_index` is "auto", and return notes."""
        labels: set[int] = set()
        if self._is_auto and split.length:
            places = shuffled(np.arange(min(split.length, _MASKS_TO_INSPECT)), split.length, 0)
            with seeding.preserved():
                for inspected, place in enumerate(places.tolist()):
                    heartbeat()
                    labels.update(unpack_sample(split, place)[1].unique().tolist())
                    if inspected >= _MASKS_TO_INSPECT // 8 and _VOID not in labels and len(labels) > 1:
                        break  # several labels have been seen, and 255 is not among them
        self._highest_other_label = int(max(labels - {_VOID}, default=0)) if _VOID in labels else None
        return super().expect_training_data(split)

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Return the summed loss, and the pixel counts by class."""
        logits, labels = self._forward_rows(model, batch)
        loss = nn.functional.cross_entropy(logits, labels, reduction="none").double().sum()
        return {"loss": loss} | counts_by_class(logits, labels)

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, Any]:
        """Return the loss, mIoU, Dice score and pixel accuracy, from pixel counts over all images together.

        The mIoU and the Dice score are means over the classes that occur in the masks or in the predictions. The
        ignored label is not a class, even if the model has an output for it.
        """
        hits, pixels = totals["hits"], totals["support"].sum()
        areas = self._areas(totals)
        return {
            "loss": totals["loss"] / pixels,
            "miou": (hits / (areas - hits))[areas > 0].mean(),
            "dice": (2 * hits / areas)[areas > 0].mean(),
            "pixel_accuracy": hits.sum() / pixels,
        }

    def summarize_classes(self, totals: Mapping[str, Tensor], values: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return each class's IoU, which is NaN for a class that is ignored, or neither occurs nor is predicted."""
        return {"iou": totals["hits"] / (self._areas(totals) - totals["hits"])}

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, Tensor]:
        """Return the class that `model` predicts for each pixel, at the resolution of `inputs`."""
        logits = compute_logits(model, inputs).float()
        if isinstance(inputs, Tensor) and inputs.dim() == logits.dim():
            logits = _resized(logits, inputs.shape[2:])
        return {"mask": logits.argmax(1)}

    def _areas(self, totals: Mapping[str, Tensor]) -> Tensor:
        """Return each class's union plus its intersection, in pixels. The area of the ignored label is 0."""
        areas = totals["predicted"] + totals["support"]
        return areas * (torch.arange(len(areas), device=areas.device) != self.ignore_index)

    def _unpack(self, batch: Any) -> tuple[Any, Tensor]:
        inputs, masks = unpack(batch)
        if masks.is_floating_point():
            raise Refusal("the masks are floats.", "Give each pixel its class number, and do not normalise the masks.")
        return inputs, masks.long().masked_fill(masks.long() == self.ignore_index, IGNORE)

    def _logits(self, model: nn.Module, inputs: Any, targets: Tensor) -> Tensor:
        logits = compute_logits(model, inputs)
        has_channel = targets.dim() == logits.dim() and targets.shape[1] == 1
        size = targets.shape[2 if has_channel else 1 :]
        if logits.dim() not in _INTERPOLATIONS or len(size) != logits.dim() - 2 or logits.shape[1] < 2:
            raise Refusal(
                f"the model's output, {list(logits.shape)}, does not fit the masks, {list(targets.shape)}.",
                "The output must have a channel for each class, including the background, and then the masks' "
                "dimensions.",
            )
        if self._is_auto and logits.shape[1] > _VOID:
            raise Refusal(
                f"the model has {logits.shape[1]} classes, but the pixels of class 255 would be ignored.",
                "Set task.ignore_index=null to keep them, or task.ignore_index=255.",
            )
        # 255 probably stands for a class, and not for ignored pixels, in two cases: the only other label is 0, or the
        # other labels stop one short of the head's last class, as with the labels 0, 1 and 255 for three classes.
        if self._highest_other_label in (0, logits.shape[1] - 2):
            raise Refusal(
                f"the masks have no pixel of class {logits.shape[1] - 1}, but have pixels of 255, which are ignored.",
                "If 255 stands for that class, relabel 255 in your dataset. If not, set task.ignore_index=255.",
            )
        return _resized(logits.float(), size).movedim(1, -1)


def _resized(logits: Tensor, size: torch.Size) -> Tensor:
    """Interpolate the logits to the spatial `size`."""
    if logits.shape[2:] == size:
        return logits
    return nn.functional.interpolate(logits, size, mode=_INTERPOLATIONS[logits.dim()])
