"""`task=segmentation`: a class for each pixel or voxel. Logits have their classes in dimension 1."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import Refusal
from harness.tasks.classification import WeightedCrossEntropy
from harness.tasks.supervised import IGNORE, logits_of, unpack

_INTERPOLATIONS = {3: "linear", 4: "bilinear", 5: "trilinear"}


class Segmentation(WeightedCrossEntropy):
    """Cross-entropy over the pixels whose label is not `ignore_index`. Smaller logits are scaled up to the masks."""

    monitor = "val/miou"
    metric_names = ("miou", "dice", "pixel_accuracy")
    higher_is_better = dict.fromkeys(metric_names, True)

    def __init__(self, label_smoothing: float = 0.0, class_weights: Any = None, ignore_index: int | None = 255) -> None:
        super().__init__(label_smoothing, class_weights)
        self.ignore_index = IGNORE if ignore_index is None else ignore_index

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """The summed loss, and the counts by class."""
        logits, labels = self._flat(model, batch)
        loss = nn.functional.cross_entropy(logits, labels, reduction="none").double().sum()
        return {"loss": loss} | self._counts_by_class(logits, labels)

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, Any]:
        """Means over the classes that occur in the masks or the predictions, from counts over all images."""
        hits, both, pixels = totals["hits"], totals["predicted"] + totals["support"], totals["support"].sum()
        return {
            "loss": totals["loss"] / pixels,
            "miou": (hits / (both - hits))[both > 0].mean(),
            "dice": (2 * hits / both)[both > 0].mean(),
            "pixel_accuracy": hits.sum() / pixels,
        }

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, Tensor]:
        """Each pixel's class, at the size of the input."""
        logits = logits_of(model, inputs).float()
        size = inputs.shape[2:] if isinstance(inputs, Tensor) and inputs.dim() == logits.dim() else logits.shape[2:]
        return {"mask": _resized(logits, size).argmax(1)}

    def _unpack(self, batch: Any) -> tuple[Any, Tensor]:
        inputs, masks = unpack(batch)
        if masks.is_floating_point():
            raise Refusal("the masks are floats.", "Give each pixel its class number, and do not normalise the masks.")
        return inputs, masks.long().masked_fill(masks.long() == self.ignore_index, IGNORE)

    def _logits(self, model: nn.Module, inputs: Any, targets: Tensor) -> Tensor:
        logits = logits_of(model, inputs)
        size = targets.shape[2:] if targets.dim() == logits.dim() and targets.shape[1] == 1 else targets.shape[1:]
        if logits.dim() not in _INTERPOLATIONS or len(size) != logits.dim() - 2 or logits.shape[1] < 2:
            raise Refusal(
                f"the model's output, {list(logits.shape)}, does not fit the masks, {list(targets.shape)}.",
                "It must have a channel for each class, the background too, and then the masks' dimensions.",
            )
        return _resized(logits.float(), size).movedim(1, -1)


def _resized(logits: Tensor, size: torch.Size) -> Tensor:
    if logits.shape[2:] == size:
        return logits
    return nn.functional.interpolate(logits, size, mode=_INTERPOLATIONS[logits.dim()])
