"""`task=classification`, and the class-weighted cross-entropy that it shares with segmentation."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from harness.config.parse import Switch, setting_value
from harness.data.loading.batches import Split
from harness.tasks import ranking
from harness.tasks.accumulator import AUROC_SCORES, CLASS_PROBABILITY
from harness.tasks.class_weights import ClassWeights
from harness.tasks.supervised import IGNORE, Supervised, compute_logits, mean_cross_entropy

_FEW_CLASSES = 32  # up to this many classes, every sample's probabilities are kept by default


class WeightedCrossEntropy(Supervised):
    """Cross-entropy with an optional weight per class, like torch's `weight`.

    `class_weights` takes the forms that `ClassWeights` describes. Like `label_smoothing`, it applies to training alone.
    """

    ignore_index = IGNORE

    def __init__(self, label_smoothing: float = 0.0, class_weights: Any = None) -> None:
        super().__init__(label_smoothing)
        self._weights = None if class_weights is None else ClassWeights(class_weights)

    def expect_training_data(self, split: Split) -> list[str]:
        """Compute the class weights that depend on the training data `split`, and return notes for the user."""
        notes = self._weights.compute(split, self.ignore_index) if self._weights else []
        if hasattr(split.dataset, "tokens_per_sample"):
            notes.append("the data is for predicting the next token, but the task is not; set task=causal_lm")
        return notes

    def expect_labels(self, lowest: int, highest: int) -> None:
        """Record the `lowest` and the `highest` label, so that the size of the model's head can be checked.

        A label that equals `ignore_index` needs no output in the head, and so is recorded as 0.
        """
        super().expect_labels(*(0 if label == self.ignore_index else label for label in (lowest, highest)))

    def count(self, batch: Any) -> float:
        """Return the number of targets that are not ignored. With class weights, return the sum of their weights."""
        count = super().count(batch)
        if self._weights is None or self._weights.values is None:
            return count
        targets = self._unpack(batch)[1]
        return count if targets.is_floating_point() else self._weights.total(targets[targets != IGNORE])

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        weights = self._weights.for_head(logits.shape[1], logits.device) if self._weights else None
        return mean_cross_entropy(logits, targets, weights, self.label_smoothing)


class Classification(WeightedCrossEntropy):
    """Cross-entropy over class indices or class probabilities.

    Args:
        label_smoothing: As in torch. It applies to training alone.
        class_weights: A list, a mapping from class names, or "balanced". It applies to training alone.
        auroc: Whether to compute the AUROC, for which every sample's probabilities are kept. With None, the AUROC is
            computed if there are at most 32 classes.
    """

    monitor = "val/accuracy"
    problem_type = "single_label_classification"  # for the config of an exported transformers model
    metric_names = ("accuracy", "top5_accuracy", "f1", "auroc")
    higher_is_better = dict.fromkeys(metric_names, True)

    def __init__(self, label_smoothing: float = 0.0, class_weights: Any = None, auroc: bool | None = None) -> None:
        super().__init__(label_smoothing, class_weights)
        self.auroc = setting_value(Switch, auroc, "task.auroc")

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the mean cross-entropy. Store the accuracy in `parts_of_last_loss`, whose entries are logged."""
        logits, targets = self._forward_rows(model, batch)
        self.parts_of_last_loss = {"accuracy": self._accuracy(logits.detach(), targets)}
        return self._cross_entropy(logits, targets)

    def _accuracy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return the accuracy, with the targets weighted as in `count`. A soft label counts as its likeliest class."""
        if targets.is_floating_point():
            return (logits.argmax(1) == targets.argmax(1)).float().mean()
        weights: Tensor = targets != IGNORE
        if self._weights:
            weights = weights * self._weights.for_head(logits.shape[1], logits.device)[targets.clamp(min=0)]
        return (weights * (logits.argmax(1) == targets)).sum() / weights.sum()

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Return the summed loss, the counts by class, and each sample's label, prediction, confidence and loss."""
        logits, targets = self._forward_rows(model, batch)
        losses = nn.functional.cross_entropy(logits, targets, reduction="none")
        labels = targets.argmax(1) if targets.is_floating_point() else targets
        classes = logits.shape[1]
        values = counts_by_class(logits, labels) | {
            "loss": losses.double().sum(),
            "top5": (logits.topk(min(5, classes)).indices == labels[:, None]).sum(),
            "each/label": labels,
            "each/prediction": logits.argmax(1),
            "each/confidence": logits.softmax(1).amax(1),
            "each/loss": losses,
        }
        if self.auroc or (self.auroc is None and classes <= _FEW_CLASSES):
            values[f"each/{AUROC_SCORES}"] = logits.double().softmax(1)  # in fp32, confident samples would tie at 1
        return values

    def summarize(self, totals: Mapping[str, Tensor], count: float) -> dict[str, Any]:
        """Return the accuracy, the top-5 accuracy, and the macro F1 over the classes that occur or are predicted."""
        # With class weights `count` is a sum of weights, but validation metrics are unweighted means.
        targets = totals["support"].sum() if self._weights else count
        metrics = {"loss": totals["loss"] / targets} if self._weights else {}
        occurs = totals["support"] + totals["predicted"] > 0
        return metrics | {
            "accuracy": totals["hits"].sum() / targets,
            "top5_accuracy": totals["top5"] / targets,
            "f1": class_scores(totals)["f1"][occurs].mean(),
        }

    def summarize_samples(self, values: Mapping[str, Any]) -> dict[str, float]:
        """Return the one-vs-rest AUROC, averaged over the classes that occur.

        The AUROC cannot be computed if no probabilities were kept, or if only one class occurs. It is then left out,
        unless the user has set `auroc` to true.
        """
        if not self.auroc and not {AUROC_SCORES, "label"} <= values.keys():
            return {}
        has_label = values["label"] != IGNORE
        labels, scores = values["label"][has_label], values[AUROC_SCORES][has_label]
        area = ranking.macro_mean(ranking.auroc(column, labels == label) for label, column in enumerate(scores.T))
        return {} if math.isnan(area) and not self.auroc and not scores.isnan().any() else {"auroc": area}

    def summarize_classes(self, totals: Mapping[str, Tensor], values: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return each class's precision, recall and F1.

        A class with no samples has no recall, and if it is not predicted either, it has no score at all. A missing
        score is NaN.
        """
        has_samples = totals["support"] > 0
        occurs = has_samples | (totals["predicted"] > 0)
        scores = class_scores(totals)
        return {name: scores[name].where(has_samples if name == "recall" else occurs, math.nan) for name in scores}

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, Tensor]:
        """Run `model` on `inputs`, and return the likeliest class and its probability.

        For up to 32 classes, the probability of every class is returned too.
        """
        probabilities = compute_logits(model, inputs).float().softmax(-1)
        columns = {"prediction": probabilities.argmax(-1), "confidence": probabilities.amax(-1)}
        if probabilities.dim() == 2 and probabilities.shape[1] <= _FEW_CLASSES:
            columns[CLASS_PROBABILITY] = probabilities
        return columns


def counts_by_class(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return three counts for each class, from the `logits` and the true `labels`. Ignored labels are not counted.

    "hits" counts the correct predictions of the class, "predicted" all its predictions, and "support" its labels.
    """
    predictions, has_label = logits.argmax(1), labels != IGNORE

    def histogram(classes: Tensor, mask: Tensor) -> Tensor:
        return labels.new_zeros(logits.shape[1]).index_add_(0, classes, mask.long())

    return {
        "hits": histogram(predictions, predictions == labels),
        "predicted": histogram(predictions, has_label),
        "support": histogram(labels.clamp(min=0), has_label),
    }


def class_scores(totals: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return each class's precision, recall and F1, from `totals`: the sums of `counts_by_class`."""
    hits, predicted, support = totals["hits"], totals["predicted"], totals["support"]
    return {
        "precision": hits / predicted.clamp(min=1),
        "recall": hits / support.clamp(min=1),
        "f1": 2 * hits / (predicted + support).clamp(min=1),
    }
