"""`task=regression`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import Refusal, suggest
from harness.tasks.supervised import logits_of, unpack

_LOSSES: dict[str, Any] = {
    "mse": nn.functional.mse_loss,
    "l1": nn.functional.l1_loss,
    "huber": nn.functional.huber_loss,
}
_MOST_KEPT = 64  # targets a sample, up to which each sample's are kept for the predictions file


class Regression:
    """`criterion` is mse, l1 or huber. A sample may have several targets, of any shape."""

    monitor = "val/loss"
    metric_names = ("mse", "rmse", "mae", "r2")
    higher_is_better = {"mse": False, "rmse": False, "mae": False, "r2": True}

    def __init__(self, criterion: str = "mse") -> None:
        if criterion not in _LOSSES:
            raise Refusal(f"task.criterion cannot be {criterion!r}.", suggest(str(criterion), _LOSSES))
        self._criterion = _LOSSES[criterion]

    def count(self, batch: Any) -> int:
        """The targets' elements."""
        return unpack(batch)[1].numel()

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The mean over those."""
        outputs, targets = self._pair(model, batch)
        return self._criterion(outputs, targets.float())

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Sums for each column of a table of targets; targets of more dimensions count as one column."""
        outputs, targets = self._pair(model, batch)
        is_small = targets[0].numel() <= _MOST_KEPT
        rows = {"each/target": targets, "each/prediction": outputs} if is_small else {}
        outputs, targets = (it.double().reshape(-1, it.shape[1] if it.dim() == 2 else 1) for it in (outputs, targets))
        return rows | {
            "loss": self._criterion(outputs, targets, reduction="sum"),
            "squares": (outputs - targets).square().sum(0),
            "distances": (outputs - targets).abs().sum(),
            "targets": targets.sum(0),
            "target_squares": targets.square().sum(0),
        }

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, Any]:
        """R2 is the mean over the columns. That of a constant column is 1 if it is met exactly, and otherwise 0."""
        squares = totals["squares"]
        spread = totals["target_squares"] - totals["targets"].square() / (count / len(squares))
        is_constant = spread <= 1e-14 * totals["target_squares"]
        r2 = torch.where(is_constant, (squares == 0).double(), 1 - squares / spread)
        mse = squares.sum() / count
        return {"mse": mse, "rmse": mse.sqrt(), "mae": totals["distances"] / count, "r2": r2.mean()}

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, Tensor]:
        """The model's output."""
        outputs = logits_of(model, inputs).float()
        return {"prediction": outputs[:, 0] if outputs.shape[1:] == (1,) else outputs}

    def _pair(self, model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
        """In one shape. Broadcasting a column against a vector would compare every output with every target."""
        inputs, targets = unpack(batch)
        outputs = logits_of(model, inputs)
        if [it for it in outputs.shape if it != 1] != [it for it in targets.shape if it != 1]:
            raise Refusal(
                f"the model's output, {list(outputs.shape)}, does not fit the targets, {list(targets.shape)}."
            )
        return outputs.reshape(targets.shape).float(), targets
