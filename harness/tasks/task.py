"""Any object with a `loss` method, filled out to the whole task interface."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harness.errors import Refusal

PER_SAMPLE = "each/"  # the prefix of evaluated values that are kept for each sample, not summed


class Task:
    def __init__(self, inner: Any) -> None:
        if not callable(getattr(inner, "loss", None)):
            raise Refusal(f"the task {type(inner).__name__} has no method loss(model, batch).", "See docs/your-own.md.")
        self.inner = inner
        self.monitor: str = getattr(inner, "monitor", "val/loss")
        names = getattr(inner, "metric_names", None)
        self.metric_names = names and [f"val/{name}" for name in ("loss", "samples", *names)]
        self.counts_tokens: bool = getattr(inner, "counts_tokens", False)

    def count(self, batch: Any, samples: int) -> int:
        """What the batch's mean loss is a mean over. Called while the batch is still on the CPU."""
        return int(self.inner.count(batch)) if hasattr(self.inner, "count") else samples

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        loss = self.inner.loss(model, batch)
        if not isinstance(loss, Tensor):
            raise Refusal(f"the task's loss returned a {type(loss).__name__}.", "It must return the batch's mean loss.")
        return loss.float().mean() if loss.dim() else loss.float()

    def evaluate(self, model: nn.Module, batch: Any, count: int) -> dict[str, Tensor]:
        """Sums over the batch, "loss" among them."""
        sums = dict(self.inner.evaluate(model, batch)) if hasattr(self.inner, "evaluate") else {}
        if "loss" not in sums:
            sums["loss"] = self.loss(model, batch).double() * count
        return {name: torch.as_tensor(value) for name, value in sums.items()}

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, float]:
        """Metrics from the sums over all of the validation data."""
        metrics = {"loss": float(totals["loss"]) / count}
        if hasattr(self.inner, "summarize"):
            return metrics | {name: float(value) for name, value in self.inner.summarize(totals, count).items()}
        return metrics | {name: float(total.sum()) / count for name, total in totals.items()}
