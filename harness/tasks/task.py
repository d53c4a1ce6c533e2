"""What a task is, and the adapter that fills in whatever a task leaves out."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from harness.errors import Refusal

PER_SAMPLE = "each/"  # the prefix of evaluated values that are kept for each sample, not summed


class Task(Protocol):
    """A loss. A task may also have the methods of `FullTask`, one by one, and needs no base class."""

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The batch's mean loss."""


class FullTask(Task, Protocol):
    """Everything that a task can have. docs/your-own.md says what happens without each."""

    monitor: str  # the metric that picks the best checkpoint
    metric_names: tuple[str, ...]  # what `summarize` returns

    def count(self, batch: Any) -> int:
        """What the loss is a mean over, such as tokens. Called while the batch is still on the CPU."""

    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """Sums over the batch. Values under keys that start with `each/` have one row a sample."""

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> Mapping[str, Any]:
        """Metrics, from the sums over all of the data."""


class TaskAdapter:
    """Any `Task`, filled out to the whole interface."""

    def __init__(self, inner: Any) -> None:
        if not callable(getattr(inner, "loss", None)):
            raise Refusal(f"the task {type(inner).__name__} has no method loss(model, batch).", "See docs/your-own.md.")
        self.inner = inner
        self.monitor: str = getattr(inner, "monitor", "val/loss")
        names = getattr(inner, "metric_names", None)
        self.metric_names = names and [f"val/{name}" for name in ("loss", "samples", *names)]
        # A task that is a module has a state dict whether or not its author meant it to, perhaps with a whole teacher.
        self.keeps_state = (
            hasattr(inner, "state_dict") and hasattr(inner, "load_state_dict") and not isinstance(inner, nn.Module)
        )
        self.counts_tokens: bool = getattr(inner, "counts_tokens", False)

    def count(self, batch: Any, samples: int) -> float:
        """What the batch's mean loss is a mean over. Called while the batch is still on the CPU."""
        count = float(self.inner.count(batch)) if hasattr(self.inner, "count") else float(samples)
        if not 0 <= count < math.inf:
            raise Refusal(f"the count of a batch is {count}.", "It must be what the loss is a mean over: 0 or more.")
        return whole_if_possible(count)

    def frozen_weights(self) -> dict[int, Any]:
        """Those of the task's own modules, such as a teacher's, as a memo with which `deepcopy` shares them."""
        held = (self.inner, *getattr(self.inner, "__dict__", {}).values())
        modules = [it for it in held if isinstance(it, nn.Module)]
        return {id(it): it for module in modules for it in module.parameters() if not it.requires_grad}

    def expect_labels(self, labels: tuple[int, int] | None) -> None:
        """Pass on a dataset's lowest and highest label, so that the first forward refuses them, not a late one."""
        if labels and hasattr(self.inner, "expect_labels"):
            self.inner.expect_labels(*labels)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The batch's mean loss, in fp32."""
        loss = self.inner.loss(model, batch)
        if not isinstance(loss, Tensor):
            raise Refusal(f"the task's loss returned a {type(loss).__name__}.", "It must return the batch's mean loss.")
        return loss.float().mean() if loss.dim() else loss.float()

    def evaluate(self, model: nn.Module, batch: Any, count: float) -> dict[str, Tensor]:
        """Sums over the batch, "loss" among them."""
        sums = dict(self.inner.evaluate(model, batch)) if hasattr(self.inner, "evaluate") else {}
        if "loss" not in sums:
            sums["loss"] = zero_if_empty(self.loss(model, batch), count).double() * count
        return {name: torch.as_tensor(value) for name, value in sums.items()}

    def summarize(self, totals: Mapping[str, Tensor], count: float) -> dict[str, float]:
        """Metrics from the sums over all of the validation data."""
        metrics = {"loss": float(totals["loss"]) / count}
        if hasattr(self.inner, "summarize"):
            return metrics | {name: float(value) for name, value in self.inner.summarize(totals, count).items()}
        return metrics | {name: float(total.sum()) / count for name, total in totals.items()}


def whole_if_possible(count: float) -> float:
    """A count of things stays an int. A sum of weights need not be one."""
    return int(count) if count.is_integer() else count


def zero_if_empty(loss: Tensor, count: float) -> Tensor:
    """A mean over nothing is NaN, which a weight of 0 would not remove."""
    return loss if count else loss.nan_to_num(0.0, 0.0, 0.0)
