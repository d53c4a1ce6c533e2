"""`task=regression`: predicts numbers. A sample may have any number of targets, in any shape."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss, l1_loss, mse_loss

from harness import seeding
from harness.data.loading.batches import Split
from harness.data.loading.splits import classes_of
from harness.errors import BlockingNote, Refusal, listing, suggest
from harness.tasks.supervised import compute_logits, unpack, unpack_sample

_CRITERIA: dict[str, Any] = {"mse": mse_loss, "l1": l1_loss, "huber": huber_loss}
_FEW_TARGETS = 64  # up to this many targets per sample, each sample's values are kept for the predictions file


class Regression:
    """A loss between the model's output and the targets. `criterion` is "mse", "l1" or "huber"; others are refused."""

    monitor = "val/loss"
    problem_type = "regression"  # for the config of an exported transformers model
    metric_names = ("mse", "rmse", "mae", "r2")
    higher_is_better = {"mse": False, "rmse": False, "mae": False, "r2": True}

    def __init__(self, criterion: str = "mse") -> None:
        if criterion not in _CRITERIA:
            raise Refusal(f"task.criterion cannot be {criterion!r}.", suggest(str(criterion), _CRITERIA))
        self._criterion = _CRITERIA[criterion]

    def expect_training_data(self, split: Split) -> list[str]:
        """Return a blocking note if the dataset of `split` has turned numbers into classes, and gives their indices."""
        names = classes_of(split.dataset) or []
        with suppress(ValueError), seeding.preserved():  # `float` raises if the names are not numbers.
            if split.length and list(map(float, names)) != list(range(len(names))) and _has_index(split, len(names)):
                cause = f"the data gives {listing(names, 3)} as the class numbers 0, 1 and so on, and not as values."
                return [BlockingNote(cause, "For a regression, use a dataset of your own that returns the values.")]
        return []

    def count(self, batch: Any) -> int:
        """Return the number of elements in the targets."""
        return unpack(batch)[1].numel()

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the criterion's mean over the elements of the targets."""
        outputs, targets = _outputs_and_targets(model, batch)
        return self._criterion(outputs, targets.float())

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Return the sums that the metrics need. With up to 64 targets per sample, also return targets and outputs.

        R2 is computed for each column, so targets of the shape (samples, columns) get separate sums for each column.
        For targets of any other shape, all elements count as one column.
        """
        outputs, targets = _outputs_and_targets(model, batch)
        rows = {"each/target": targets, "each/prediction": outputs} if targets[0].numel() <= _FEW_TARGETS else {}
        columns = targets.shape[1] if targets.dim() == 2 else 1
        outputs, targets = outputs.double().reshape(-1, columns), targets.double().reshape(-1, columns)
        return rows | {
            "loss": self._criterion(outputs, targets, reduction="sum"),
            "squares": (outputs - targets).square().sum(0),
            "distances": (outputs - targets).abs().sum(),
            "targets": targets.sum(0),
            "target_squares": targets.square().sum(0),
        }

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, Any]:
        """Return the MSE, the RMSE, the MAE, and the mean of the columns' R2.

        As in scikit-learn, a column of constant targets has an R2 of 1 if it is predicted exactly, and otherwise of 0.
        """
        errors = totals["squares"]
        variation = totals["target_squares"] - totals["targets"].square() / (count / len(errors))
        is_constant = variation <= 1e-14 * totals["target_squares"]
        r2 = torch.where(is_constant, (errors == 0).double(), 1 - errors / variation)
        mse = errors.sum() / count
        return {"mse": mse, "rmse": mse.sqrt(), "mae": totals["distances"] / count, "r2": r2.mean()}

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, Tensor]:
        """Return the output of `model` for `inputs`. A single column becomes one number per sample."""
        outputs = compute_logits(model, inputs).float()
        return {"prediction": outputs[:, 0] if outputs.shape[1:] == (1,) else outputs}


def _has_index(split: Split, classes: int) -> bool:
    """Return whether the first sample's target is an integer that could number one of so many `classes`."""
    target = unpack_sample(split, 0)[1]
    return not target.is_floating_point() and target.numel() == 1 and 0 <= int(target) < classes


def _outputs_and_targets(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """Run the model, and return its fp32 output in the shape of the targets, and the targets.

    The shapes may differ in dimensions of size 1. Without the reshape, broadcasting a column against a vector would
    compare every output with every target.
    """
    inputs, targets = unpack(batch)
    outputs = compute_logits(model, inputs)
    if [size for size in outputs.shape if size != 1] != [size for size in targets.shape if size != 1]:
        raise Refusal(f"the model's output, {list(outputs.shape)}, does not fit the targets, {list(targets.shape)}.")
    return outputs.reshape(targets.shape).float(), targets
