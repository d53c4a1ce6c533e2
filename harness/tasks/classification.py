"""`task=classification`."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from harness.data.loading.batches import Split
from harness.tasks import ranking
from harness.tasks.class_weights import ClassWeights
from harness.tasks.supervised import IGNORE, Supervised, logits_of, mean_cross_entropy
from harness.tasks.tally import BY_CLASS, UNLISTED

FEW_CLASSES = 32  # up to which each sample's probabilities are kept without being asked for


class WeightedCrossEntropy(Supervised):
    """With torch's `weight`. Like label smoothing, the weights apply to training alone."""

    ignore_index = IGNORE
    _weights: ClassWeights | None = None

    def __init__(self, label_smoothing: float = 0.0, class_weights: Any = None) -> None:
        super().__init__(label_smoothing)
        self._weights = None if class_weights is None else ClassWeights(class_weights)

    def expect_training_data(self, split: Split) -> list[str]:
        """Settle weights that depend on it. Returns notes."""
        note = self._weights.settle(split, self.ignore_index) if self._weights else None
        notes = [note] if note else []
        if hasattr(split.dataset, "tokens_per_sample"):
            notes.append("the data is for predicting the next token, but the task is not; set task=causal_lm")
        return notes

    def expect_labels(self, lowest: int, highest: int) -> None:
        """The label that is ignored needs no output."""
        super().expect_labels(*(0 if it == self.ignore_index else it for it in (lowest, highest)))

    def count(self, batch: Any) -> float:
        """The targets that are not ignored; with weights, the sum of theirs, by which torch divides."""
        count, targets = super().count(batch), self._unpack(batch)[1]
        if not (self._weights and self._weights.is_settled) or targets.is_floating_point():
            return count
        return float(self._weights.of_labels(targets[targets != IGNORE]).double().sum())

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        weights = None if self._weights is None else self._weights.for_head(logits.shape[1], logits.device)
        return mean_cross_entropy(logits, targets, weights, self.label_smoothing)

    def _counts_by_class(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        predictions, counted = logits.argmax(1), labels != IGNORE

        def by_class(classes: Tensor, chosen: Tensor) -> Tensor:
            return labels.new_zeros(logits.shape[1]).index_add_(0, classes, chosen.long())

        return {
            "hits": by_class(predictions, predictions == labels),
            "predicted": by_class(predictions, counted),
            "support": by_class(labels.clamp(min=0), counted),
        }


class Classification(WeightedCrossEntropy):
    """Cross-entropy. `auroc` says whether to compute that, from all samples' probabilities; None, for few classes."""

    monitor = "val/accuracy"
    metric_names = ("accuracy", "top5_accuracy", "f1", "auroc")
    higher_is_better = dict.fromkeys(metric_names, True)
    auroc: bool | None = None

    def __init__(self, label_smoothing: float = 0.0, class_weights: Any = None, auroc: bool | None = None) -> None:
        super().__init__(label_smoothing, class_weights)
        self.auroc = auroc

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """The summed loss, the counts by class, and each sample's prediction."""
        logits, targets = self._flat(model, batch)
        losses = nn.functional.cross_entropy(logits, targets, reduction="none")
        labels, width = targets.argmax(1) if targets.is_floating_point() else targets, logits.shape[1]
        values = self._counts_by_class(logits, labels) | {
            "loss": losses.double().sum(),
            "top5": (logits.topk(min(5, width)).indices == labels[:, None]).sum(),
            "each/label": labels,
            "each/prediction": logits.argmax(1),
            "each/confidence": logits.softmax(1).amax(1),
            "each/loss": losses,
        }
        if self.auroc or (self.auroc is None and width <= FEW_CLASSES):
            values[f"each/{UNLISTED}"] = logits.double().softmax(1)  # in fp32, confident samples would tie at 1
        return values

    def summarize(self, totals: Mapping[str, Tensor], count: float) -> dict[str, Any]:
        """Accuracy, top-5 accuracy, and the macro F1 of the classes that occur."""
        occurs = totals["support"] + totals["predicted"] > 0
        targets = totals["support"].sum() if self._weights else count
        return ({"loss": totals["loss"] / targets} if self._weights else {}) | {
            "accuracy": totals["hits"].sum() / targets,
            "top5_accuracy": totals["top5"] / targets,
            "f1": class_scores(totals)["f1"][occurs].mean(),
        }

    def summarize_samples(self, values: Mapping[str, Any]) -> dict[str, float]:
        """The AUROC of each class against the rest, averaged over those that occur."""
        if not self.auroc and not {UNLISTED, "label"} <= values.keys():
            return {}
        counted = values["label"] != IGNORE
        labels, scores = values["label"][counted], values[UNLISTED][counted]
        area = ranking.macro_mean([ranking.auroc(it, labels == label) for label, it in enumerate(scores.T)])
        return {} if math.isnan(area) and not self.auroc and not scores.isnan().any() else {"auroc": area}

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, Tensor]:
        """The likeliest class and its probability; for few classes, each one's too."""
        probability = logits_of(model, inputs).float().softmax(-1)
        columns = {"prediction": probability.argmax(-1), "confidence": probability.amax(-1)}
        is_few = probability.dim() == 2 and probability.shape[1] <= FEW_CLASSES
        return columns | ({BY_CLASS: probability} if is_few else {})


def class_scores(totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Precision, recall, F1 and support for each class."""
    hits, predicted, support = totals["hits"], totals["predicted"], totals["support"]
    return {
        "precision": hits / predicted.clamp(min=1),
        "recall": hits / support.clamp(min=1),
        "f1": 2 * hits / (predicted + support).clamp(min=1),
        "support": support.long(),
    }
