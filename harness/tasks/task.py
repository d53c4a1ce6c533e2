"""What a task is, and the adapter that fills in whatever a task leaves out."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from harness.data.loading.batches import Split
from harness.errors import Refusal, listing
from harness.tasks import metric_objects
from harness.tasks.supervised import logits_of
from harness.tasks.tally import PER_SAMPLE, Rows, as_rows

_PART, _PART_COUNT = "part of the loss/", "count of the part/"  # prefixes among a validation's sums
_SUMMARIES = ("summarize", "summarize_samples")
_TAKEN_NAMES = ("grad_norm", "lr", "loss_scale", "skipped_steps", "samples")


class Task(Protocol):
    """A loss. A task may also have the methods of `FullTask`, one by one, and needs no base class."""

    def loss(self, model: nn.Module, batch: Any) -> Tensor | Mapping[str, Any]:
        """The batch's mean loss; or a dict with that under "loss", and other means to log."""


class FullTask(Task, Protocol):
    """Everything that a task can have. docs/tasks.md says what happens without each."""

    monitor: str  # the metric that picks the best checkpoint
    metric_names: tuple[str, ...]  # what `summarize` and `summarize_samples` return
    higher_is_better: Mapping[str, bool]  # by metric

    def count(self, batch: Any) -> float:
        """What the loss is a mean over, such as tokens. Called while the batch is still on the CPU."""

    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any] | None:
        """Sums over the batch. Values under keys that start with `each/` have one row a sample."""

    def summarize(self, totals: Mapping[str, Tensor], count: float) -> Mapping[str, Any]:
        """Metrics, from the sums over all of the data."""

    def summarize_samples(self, values: Mapping[str, Rows]) -> Mapping[str, Any]:
        """Metrics, from the `each/` values of all samples, in the dataset's order."""

    def predict(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """The columns of `harness predict`, each with one row a sample."""


class TaskAdapter:
    """Any `Task`, filled out to the whole interface."""

    def __init__(self, inner: Any) -> None:
        if not callable(getattr(inner, "loss", None)):
            raise Refusal(f"the task {type(inner).__name__} has no method loss(model, batch).", "See docs/tasks.md.")
        self.inner = inner
        self.metrics = metric_objects.Holders(inner, {})
        self.monitor: str = getattr(inner, "monitor", "val/loss")
        # The tensors of a task that is a module are saved like the model's, and not through its state dict.
        self.keeps_state = (
            hasattr(inner, "state_dict") and hasattr(inner, "load_state_dict") and not isinstance(inner, nn.Module)
        )
        self.counts_tokens: bool = getattr(inner, "counts_tokens", False)

    @property
    def metric_names(self) -> list[str] | None:
        """All that a validation reports, if that is known beforehand."""
        names = getattr(self.inner, "metric_names", None)
        is_complete = names and hasattr(self.inner, "evaluate") and not metric_objects.find(self.metrics)
        # A subclass that adds metrics has usually not added their names.
        owners = [kind for kind in type(self.inner).__mro__ if {"metric_names", *_SUMMARIES} & set(vars(kind))]
        is_inherited = "metric_names" not in getattr(self.inner, "__dict__", {}) and owners
        if not is_complete or (is_inherited and "metric_names" not in vars(owners[0])):
            return None
        return ["loss", "samples", *names]  # type: ignore[misc]

    @property
    def directions(self) -> dict[str, bool]:
        """Whether higher is better, for the metrics of which the task or its metric objects say it."""
        declared = getattr(self.inner, "higher_is_better", {})
        if not isinstance(declared, Mapping):  # one flag, for the metric that it monitors
            declared = {self.monitor: bool(declared)}
        own = {name.removeprefix("val/"): it for name, it in declared.items()}
        return {"loss": False} | metric_objects.directions(self.metrics) | own

    @property
    def has_own_evaluate(self) -> bool:
        """Whether it has an `evaluate` that is not one of the harness's."""
        method = getattr(self.inner, "evaluate", None)
        return method is not None and not getattr(method, "__module__", "").startswith("harness.")

    @property
    def takes_inputs_alone(self) -> bool:
        """Whether its `predict` is the harness's. One of the user's own is given the whole batch."""
        return getattr(getattr(self.inner, "predict", None), "__module__", "harness.").startswith("harness.")

    @property
    def summarizes_samples(self) -> bool:
        """Whether each sample's values are needed for its metrics."""
        return hasattr(self.inner, "summarize_samples")

    def count(self, batch: Any, samples: int) -> float:
        """What the batch's mean loss is a mean over. Called while the batch is still on the CPU."""
        count = float(self.inner.count(batch)) if hasattr(self.inner, "count") else float(samples)
        if not 0 <= count < math.inf:
            raise Refusal(f"the count of a batch is {count}.", "It must be what the loss is a mean over: 0 or more.")
        return whole_if_possible(count)

    def shared_parts(self) -> dict[int, Any]:
        """The frozen weights of the task's own modules, as a memo with which `deepcopy` shares them."""
        held = (self.inner, *getattr(self.inner, "__dict__", {}).values())
        modules = [it for it in held if isinstance(it, nn.Module)]
        return {id(it): it for module in modules for it in module.parameters() if not it.requires_grad}

    def move_metrics(self, device: torch.device) -> None:
        """Put the task's metric objects on the device of the batches."""
        for metric in metric_objects.find(self.inner).values():
            metric.to(device)

    def adopt_metrics(self, model: nn.Module, device: torch.device) -> None:
        """Treat the model's metric objects, and those in global variables, as the task's."""
        self.metrics.others.update(metric_objects.beside(self.inner, model))
        for metric in (it for it in self.metrics.others.values() if not list(it.parameters())):
            metric.to(device)

    def expect_labels(self, labels: tuple[int, int] | None) -> None:
        """Pass on a dataset's lowest and highest label, so that the first forward refuses them, not a late one."""
        if labels and hasattr(self.inner, "expect_labels"):
            self.inner.expect_labels(*labels)

    def expect_training_data(self, split: Split) -> list[str]:
        """Let a built-in task take what it needs from the data. Returns notes."""
        return self.inner.expect_training_data(split) if hasattr(self.inner, "expect_training_data") else []

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The batch's mean loss, in fp32."""
        return self.loss_and_parts(model, batch)[0]

    def loss_and_parts(self, model: nn.Module, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """That, and the other means that the task has named."""
        loss, parts = self.inner.loss(model, batch), {}
        if isinstance(loss, Mapping):
            if "loss" not in loss:
                raise Refusal(f"the task's loss returned a dict with {listing(loss)}.", 'Put the total under "loss".')
            parts = {str(name): _part(name, it) for name, it in loss.items() if name != "loss" and it is not None}
            loss = loss["loss"]
        if not isinstance(loss, Tensor):
            raise Refusal(
                f"the task's loss returned a {type(loss).__name__}.",
                'Return the batch\'s mean loss, or a dict with that under "loss".',
            )
        return loss.float().mean() if loss.dim() else loss.float(), parts

    def own_evaluation(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """What the task's `evaluate` returns, as tensors; its per-sample values may also be lists."""
        values = self.inner.evaluate(model, batch) if hasattr(self.inner, "evaluate") else None
        if not isinstance(values, Mapping | None):
            raise Refusal(f"the task's evaluate returned a {type(values).__name__}.", "Return a dict of sums.")
        return {
            name: as_rows(it) if name.startswith(PER_SAMPLE) else _sum(name, it) for name, it in (values or {}).items()
        }

    def evaluate(self, model: nn.Module, batch: Any, count: float) -> dict[str, Any]:
        """Sums over the batch, "loss" among them, and per-sample values."""
        sums = self.own_evaluation(model, batch)
        if "loss" not in sums:
            has_updated = hasattr(self.inner, "evaluate")  # the metric objects, which must not see the batch twice
            with metric_objects.undone(self.metrics if has_updated else None):
                loss, parts = self.loss_and_parts(model, batch)
            sums["loss"] = zero_if_empty(loss, count).double() * count
            for name, mean in parts.items() if count else ():
                sums |= {_PART + name: mean.double() * count, _PART_COUNT + name: torch.tensor(count)}
        return sums

    def summarize(self, totals: Mapping[str, Tensor], count: float) -> dict[str, float]:
        """Metrics from the sums over all of the validation data."""
        metrics = {"loss": float(totals["loss"]) / count}
        for name in (name.removeprefix(_PART) for name in totals if name.startswith(_PART)):
            metrics[name] = float(totals[_PART + name] / totals[_PART_COUNT + name])
        totals = {name: it for name, it in totals.items() if not name.startswith((_PART, _PART_COUNT))}
        if hasattr(self.inner, "summarize"):
            return metrics | _numbers("summarize", self.inner.summarize(totals, count))
        return metrics | {name: float(total.sum()) / count for name, total in totals.items()}

    def summarize_samples(self, values: dict[str, Rows], incomplete: list[str]) -> dict[str, float]:
        """Metrics from all samples' values. Those of the `incomplete` names lacked a row for some sample."""
        try:
            return _numbers("summarize_samples", self.inner.summarize_samples(values))
        except KeyError as error:
            if not error.args or error.args[0] not in incomplete:
                raise
            raise Refusal(
                f"{PER_SAMPLE}{error.args[0]} does not have one row for each sample of each batch.",
                "Keep the batch's dimension first. For rows of different lengths, return a list.",
            ) from None

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, Rows]:
        """The task's columns for a batch with no labels; by default the model's output."""
        columns = self.inner.predict(model, inputs) if hasattr(self.inner, "predict") else logits_of(model, inputs)
        columns = columns if isinstance(columns, Mapping) else {"prediction": columns}
        return {str(name).removeprefix(PER_SAMPLE): as_rows(value) for name, value in columns.items()}


def _part(name: Any, value: Any) -> Tensor:
    if name in _TAKEN_NAMES:
        raise Refusal(f"the task's loss has a part called {name}, a name that the harness logs itself.", "Rename it.")
    if not isinstance(part := as_rows(value), Tensor) or part.dim() > 1:
        raise Refusal(f"the part {name} of the task's loss is not a number.", "Give the batch's mean, or leave it out.")
    return part.detach().float().mean()


def _sum(name: str, value: Any) -> Tensor:
    if not isinstance(total := as_rows(value), Tensor):
        raise Refusal(f"the task's evaluate gives no numbers for {name}.", f"For each sample's, call it each/{name}.")
    return total


def _numbers(method: str, metrics: Any) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise Refusal(f"the task's {method} returned a {type(metrics).__name__}.", "Return a dict of numbers.")
    numbers = {}
    for name, value in metrics.items():
        try:
            numbers[str(name)] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise Refusal(f"the metric {name} of the task's {method} is not one number.", "Name each apart.") from None
    return numbers


def whole_if_possible(count: float) -> float:
    """A count of things stays an int. A sum of weights need not be one."""
    return int(count) if count.is_integer() else count


def zero_if_empty(loss: Tensor, count: float) -> Tensor:
    """A mean over nothing is NaN, which a weight of 0 would not remove."""
    return loss if count else loss.nan_to_num(0.0, 0.0, 0.0)
