"""`task=classification`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harness.tasks.supervised import IGNORE, Supervised


class Classification(Supervised):
    """Cross-entropy. Label smoothing applies to training alone."""

    monitor = "val/accuracy"
    metric_names = ("accuracy", "top5_accuracy", "f1")

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """The summed loss, the counts by class, and each sample's prediction."""
        logits, targets = self._flat(model, batch)
        losses = nn.functional.cross_entropy(logits, targets, reduction="none")
        labels = targets.argmax(1) if targets.is_floating_point() else targets
        predictions, width, counted = logits.argmax(1), logits.shape[1], labels != IGNORE

        def by_class(classes: Tensor, chosen: Tensor) -> Tensor:
            return torch.zeros(width, dtype=torch.long, device=logits.device).index_add_(0, classes, chosen.long())

        return {
            "loss": losses.double().sum(),
            "top5": (logits.topk(min(5, width)).indices == labels[:, None]).sum(),
            "hits": by_class(predictions, predictions == labels),
            "predicted": by_class(predictions, counted),
            "support": by_class(labels.clamp(min=0), counted),
            "each/label": labels,
            "each/prediction": predictions,
            "each/confidence": logits.softmax(1).amax(1),
            "each/loss": losses,
        }

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, Any]:
        """Accuracy, top-5 accuracy, and the macro F1 of the classes that occur."""
        occurs = totals["support"] + totals["predicted"] > 0
        return {
            "accuracy": totals["hits"].sum() / count,
            "top5_accuracy": totals["top5"] / count,
            "f1": class_scores(totals)["f1"][occurs].mean(),
        }


def class_scores(totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Precision, recall, F1 and support for each class."""
    hits, predicted, support = totals["hits"], totals["predicted"], totals["support"]
    return {
        "precision": hits / predicted.clamp(min=1),
        "recall": hits / support.clamp(min=1),
        "f1": 2 * hits / (predicted + support).clamp(min=1),
        "support": support.long(),
    }
