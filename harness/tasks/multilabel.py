"""`task=multilabel`: each sample has any number of the labels, given as a row of zeros and ones."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import Refusal
from harness.tasks import ranking
from harness.tasks.supervised import logits_of, unpack
from harness.tasks.tally import BY_CLASS


class MultiLabel:
    """Binary cross-entropy. `pos_weight` weighs each label's positive samples, in training alone."""

    monitor = "val/map"
    metric_names = ("map", "auroc", "f1", "micro_f1")
    higher_is_better = dict.fromkeys(metric_names, True)

    def __init__(self, threshold: float = 0.5, pos_weight: float | Sequence[float] | None = None) -> None:
        if not (isinstance(threshold, int | float) and 0 < threshold < 1):
            raise Refusal(f"task.threshold must be between 0 and 1, but it is {threshold!r}.")
        self.threshold = threshold
        try:
            self._pos_weight = None if pos_weight is None else torch.as_tensor(pos_weight, dtype=torch.float32)
        except (TypeError, ValueError):
            raise Refusal(f"task.pos_weight is {pos_weight!r}.", "Give a number, or one for each label.") from None

    def count(self, batch: Any) -> int:
        """The samples. It also checks the targets, which are still on the CPU."""
        targets = unpack(batch)[1]
        if targets.numel() and not 0 <= targets.min() <= targets.max() <= 1:
            raise Refusal(
                f"the targets go from {targets.min():g} to {targets.max():g}, but task=multilabel wants 0 or 1.",
                "Give each sample a row with an entry for each label.",
            )
        return len(targets)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The mean over the samples and the labels."""
        logits, targets = self._pair(model, batch)
        if self._pos_weight is not None:
            if self._pos_weight.numel() not in (1, logits.shape[1]):
                raise Refusal(f"task.pos_weight has {self._pos_weight.numel()} numbers for {logits.shape[1]} labels.")
            self._pos_weight = self._pos_weight.to(logits.device)
        return nn.functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=self._pos_weight)

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """The summed loss, and each sample's labels and probabilities."""
        logits, targets = self._pair(model, batch)
        losses = nn.functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1)
        return {
            "loss": losses.double().sum(),
            "each/labels": (targets >= 0.5).to(torch.uint8),
            f"each/{BY_CLASS}": logits.double().sigmoid(),  # in fp32, confident samples would tie at 1
            "each/loss": losses,
        }

    def summarize_samples(self, values: Mapping[str, Any]) -> dict[str, float]:
        """Means over the labels for which each is defined, and the F1 of all labels together."""
        labels, scores = values["labels"].bool(), values[BY_CLASS]
        predicted = scores > self.threshold
        hits, both = (predicted & labels).sum(0), predicted.sum(0) + labels.sum(0)
        return {
            "map": ranking.macro_mean(list(map(ranking.average_precision, scores.T, labels.T))),
            "auroc": ranking.macro_mean(list(map(ranking.auroc, scores.T, labels.T))),
            "f1": ranking.macro_mean((2 * hits.double() / both).tolist()),
            "micro_f1": float(2 * hits.sum().double() / both.sum().clamp(min=1)),
        }

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, Any]:
        """The labels above the threshold, and each one's probability."""
        logits = logits_of(model, inputs)
        probability = logits.reshape(len(logits), -1).float().sigmoid()
        chosen = [row.nonzero().flatten().tolist() for row in (probability > self.threshold).cpu()]
        return {"prediction": chosen, BY_CLASS: probability}

    def _pair(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        inputs, targets = unpack(batch)
        logits = logits_of(model, inputs)
        if logits.dim() > 2 or logits.numel() != targets.numel():
            raise Refusal(
                f"the model's output, {list(logits.shape)}, does not fit the targets, {list(targets.shape)}.",
                "Both need a row for each sample, with an entry for each label.",
            )
        return logits.reshape(len(targets), -1).float(), targets.reshape(len(targets), -1).float()
