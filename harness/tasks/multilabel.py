"""`task=multilabel`: a sample may have several labels. Its target is a row with a 0 or a 1 for each label."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from harness.config.parse import setting_value
from harness.errors import Refusal
from harness.tasks.accumulator import CLASS_PROBABILITY
from harness.tasks.ranking import auroc, average_precision, macro_mean
from harness.tasks.supervised import compute_logits, unpack


class MultiLabel:
    """Binary cross-entropy for each label.

    Args:
        threshold: The probability above which a label is predicted.
        pos_weight: The weight of positive samples, as one number or one per label. It applies to training alone.

    Raises:
        Refusal: The threshold is not between 0 and 1, or `pos_weight` is not numeric.
    """

    monitor = "val/map"
    problem_type = "multi_label_classification"  # for the config of an exported transformers model
    metric_names = ("map", "auroc", "f1", "micro_f1")
    higher_is_better = dict.fromkeys(metric_names, True)

    def __init__(self, threshold: float = 0.5, pos_weight: float | Sequence[float] | None = None) -> None:
        self.threshold = setting_value(float, threshold, "task.threshold", above=0, below=1)
        try:
            self._pos_weight = None if pos_weight is None else torch.as_tensor(pos_weight, dtype=torch.float32)
        except (TypeError, ValueError):
            raise Refusal(f"task.pos_weight is {pos_weight!r}.", "Give a number, or one for each label.") from None
        if self._pos_weight is not None and not (self._pos_weight >= 0).all():
            raise Refusal(f"task.pos_weight must be at least 0, but it is {pos_weight}.")

    def count(self, batch: Any) -> int:
        """Return the number of samples, and refuse targets outside [0, 1].

        The targets are checked here because the batch is still on the CPU, so the check does not wait for the GPU.
        """
        targets = unpack(batch)[1]
        if targets.numel() and not 0 <= targets.min() <= targets.max() <= 1:
            raise Refusal(
                f"the targets go from {targets.min():g} to {targets.max():g}, but task=multilabel wants 0 or 1.",
                "Give each sample a row with an entry for each label.",
            )
        return len(targets)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the mean over the samples and the labels. Refuses a `pos_weight` of the wrong length."""
        logits, targets = _logits_and_targets(model, batch)
        if self._pos_weight is not None:
            if self._pos_weight.numel() not in (1, logits.shape[1]):
                raise Refusal(f"task.pos_weight has {self._pos_weight.numel()} numbers for {logits.shape[1]} labels.")
            self._pos_weight = self._pos_weight.to(logits.device)
        return binary_cross_entropy_with_logits(logits, targets, pos_weight=self._pos_weight)

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Return the summed loss, and each sample's labels, probabilities and loss."""
        logits, targets = _logits_and_targets(model, batch)
        losses = binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
        return {
            "loss": losses.double().sum(),
            "each/labels": (targets >= 0.5).to(torch.uint8),
            f"each/{CLASS_PROBABILITY}": logits.double().sigmoid(),  # in fp32, confident samples would tie at 1
            "each/loss": losses,
        }

    def summarize_samples(self, values: Mapping[str, Any]) -> dict[str, float]:
        """Return the mAP, the AUROC, the macro F1 and the micro F1.

        The first three are means over the labels, and leave out any label for which the metric is undefined.
        """
        labels, scores = values["labels"].bool(), values[CLASS_PROBABILITY]
        predicted = scores > self.threshold
        hits = (predicted & labels).sum(0).double()
        predicted_plus_true = predicted.sum(0) + labels.sum(0)
        return {
            "map": macro_mean(map(average_precision, scores.T, labels.T)),
            "auroc": macro_mean(map(auroc, scores.T, labels.T)),
            "f1": macro_mean((2 * hits / predicted_plus_true).tolist()),
            "micro_f1": float(2 * hits.sum() / predicted_plus_true.sum().clamp(min=1)),
        }

    def summarize_classes(self, totals: Mapping[str, Tensor], values: Mapping[str, Any]) -> dict[str, list[float]]:
        """Return each label's average precision."""
        return {"ap": list(map(average_precision, values[CLASS_PROBABILITY].T, values["labels"].bool().T))}

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, Any]:
        """Run `model` on `inputs`, and return the labels above the threshold and the probability of every label."""
        logits = compute_logits(model, inputs)
        probabilities = logits.reshape(len(logits), -1).float().sigmoid()
        predicted = [row.nonzero().flatten().tolist() for row in (probabilities > self.threshold).cpu()]
        return {"prediction": predicted, CLASS_PROBABILITY: probabilities}


def _logits_and_targets(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """Run the model, and return the logits and the targets, both in fp32 and of shape (samples, labels)."""
    inputs, targets = unpack(batch)
    logits = compute_logits(model, inputs)
    if logits.dim() > 2 or logits.numel() != targets.numel():
        raise Refusal(
            f"the model's output, {list(logits.shape)}, does not fit the targets, {list(targets.shape)}.",
            "Both need a row for each sample, with an entry for each label.",
        )
    return logits.reshape(len(targets), -1).float(), targets.reshape(len(targets), -1).float()
