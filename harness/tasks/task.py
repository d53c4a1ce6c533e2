"""The `Task` protocol, and `TaskAdapter`, through which the rest of the harness calls a task.

A task needs only a `loss` method. The adapter supplies a default for each optional member and checks what the task
returns, so that training and validation can rely on one complete interface.
"""

import copy
import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from harness.data.loading.batches import Split
from harness.engines import plain_state
from harness.errors import Refusal, listing
from harness.tasks import metric_objects
from harness.tasks.accumulator import PER_SAMPLE, Rows, as_rows
from harness.tasks.generation import Generation
from harness.tasks.supervised import call_model, find_logits

# A loss may come with named *parts* to log, such as "accuracy". A validation keeps two sums for each part, under keys
# with these prefixes: the sum of the part's values, and the total count of the batches that returned the part.
_PART, _PART_COUNT = "part of the loss/", "count of the part/"
_RESERVED_NAMES = ("grad_norm", "lr", "loss_scale", "skipped_steps", "samples")  # the harness logs these itself


class Task(Protocol):
    """Any object that computes a loss. It needs no base class, and may have any of the members of `FullTask`."""

    def loss(self, model: nn.Module, batch: Any) -> Tensor | Mapping[str, Any]:
        """Return the mean loss of `model` on `batch`.

        The result may also be a dict with the total under "loss". The dict's other values, called the *parts* of the
        loss, are means over the batch that are only logged.
        """


class FullTask(Task, Protocol):
    """The optional members of a task. docs/tasks.md gives the default for each.

    Attributes:
        monitor: The metric that picks the best checkpoint, such as "val/accuracy".
        metric_names: The names of the metrics that `summarize` and `summarize_samples` return.
        higher_is_better: For each metric, whether a higher value is better.
        depends_on_split: Whether the loss is meant to change with the split of a batch into ranks and micro-batches,
            as a contrastive loss with local negatives does.
        counts_tokens: Whether `count` returns a number of tokens. If so, the tokens are logged, and the run's length
            may be given in tokens.
        validates_loss: False keeps validation from running `loss`.
        phases: For a task that makes several updates in each step, as a GAN does. It maps each update's name, in
            order, to the names or patterns of the parameters to update. `loss` then also takes the phase's name.
    """

    monitor: str
    metric_names: tuple[str, ...]
    higher_is_better: Mapping[str, bool]
    depends_on_split: bool
    counts_tokens: bool
    validates_loss: bool
    phases: Mapping[str, str | list[str]]

    def count(self, batch: Any) -> float:
        """Return the denominator of the mean loss of `batch`, such as its number of tokens. The batch is on the CPU."""

    def evaluate(self, model: nn.Module, batch: Any) -> Mapping[str, Any] | None:
        """Run `model` on a validation `batch`, and return sums over the batch.

        A value whose key starts with `each/` is not a sum, but has one row per sample.
        """

    def summarize(self, totals: Mapping[str, Tensor], count: float) -> Mapping[str, Any]:
        """Return metrics from `totals` and `count`: the results of `evaluate` and `count`, summed over the dataset."""

    def summarize_samples(self, values: Mapping[str, Rows]) -> Mapping[str, Any]:
        """Return metrics from `values`: all samples' `each/` rows in the dataset's order, keyed without the prefix."""

    def summarize_classes(self, totals: Mapping[str, Tensor], values: Mapping[str, Rows]) -> Mapping[str, Any]:
        """Return metrics that have one number for each class. `totals` and `values` are as for the methods above."""

    def predict(self, model: nn.Module, batch: Any) -> Mapping[str, Any]:
        """Run `model` on `batch`, and return the columns that `harness predict` writes, with one row per sample."""


class TaskAdapter:
    """Wraps the task `inner` in the complete interface that the harness calls. Refuses a task with no `loss` method.

    Attributes:
        metrics: The places where the task's torchmetrics objects are found.
        phases: The patterns of each phase's parameters. It is empty for a task with one update in a step.
        phase: The name of the phase that `loss` computes. If the name is empty, `loss` sums the losses of all phases.
        validates_loss: Whether validation runs the task's `loss` if `evaluate` returns none.
        keeps_state: Whether the task is saved through its own `state_dict`. This is false for a task that is an
            `nn.Module`, since a module's tensors are saved like the model's.
        counts_tokens: Whether throughput is also reported in tokens.
    """

    def __init__(self, inner: Any) -> None:
        if not callable(getattr(inner, "loss", None)):
            raise Refusal(f"the task {type(inner).__name__} has no method loss(model, batch).", "See docs/tasks.md.")
        self.inner = inner
        self.metrics = metric_objects.MetricSources(inner, {})
        self.phases, self.phase = _phases_of(inner), ""
        self.validates_loss: bool = getattr(inner, "validates_loss", True)
        self.keeps_state = (
            hasattr(inner, "state_dict") and hasattr(inner, "load_state_dict") and not isinstance(inner, nn.Module)
        )
        self.counts_tokens: bool = getattr(inner, "counts_tokens", False)

    def in_phase(self, name: str) -> "TaskAdapter":
        """Return an adapter of the same task, whose `loss` method computes the phase called `name`."""
        adapter = copy.copy(self) if name else self
        adapter.phase = name
        return adapter

    @property
    def has_custom_loss(self) -> bool:
        """Whether the loss may come from the user's code: a task of the user's, or an unknown object detector."""
        return not _is_built_in(type(self.inner)) or getattr(self.inner, "has_custom_loss", False)

    @property
    def has_validation_loss(self) -> bool:
        """Whether validation reports a single loss. For a task with phases, it reports one loss per phase instead."""
        return self.validates_loss and not self.phases

    @property
    def monitor(self) -> str | None:
        """The metric that the task proposes for picking the best checkpoint, if any."""
        return getattr(self.inner, "monitor", "val/loss" if self.has_validation_loss else None)

    @property
    def metric_names(self) -> list[str] | None:
        """The names of all metrics that a validation reports, or None if they cannot be known before it has run."""
        names = getattr(self.inner, "metric_names", None)
        if not names or not hasattr(self.inner, "evaluate") or self.metrics.find() or self.phases:
            return None
        if "metric_names" not in getattr(self.inner, "__dict__", {}):
            for kind in type(self.inner).__mro__:
                if "metric_names" in vars(kind):
                    break
                if {"summarize", "summarize_samples"} & vars(kind).keys():
                    return None  # this subclass may report metrics that the inherited names lack
        of_texts = self.generation.metrics.names if self.generation else []
        return None if of_texts is None else [*(["loss"] if self.validates_loss else []), "samples", *names, *of_texts]

    @property
    def generation(self) -> Generation | None:
        """How the task generates texts, if `task.generate` is set."""
        generation = getattr(self.inner, "generation", None)
        return generation if isinstance(generation, Generation) else None

    @property
    def directions(self) -> dict[str, bool]:
        """Whether higher is better, by metric name, as the task or its torchmetrics objects declare."""
        declared = getattr(self.inner, "higher_is_better", {})
        if not isinstance(declared, Mapping):  # a single flag applies to the monitored metric
            declared = {str(self.monitor): bool(declared)}
        by_name = {name.removeprefix("val/"): flag for name, flag in declared.items()}
        return {"loss": False} | self.metrics.directions() | by_name

    @property
    def depends_on_split(self) -> bool:
        """Whether the task declares that its loss is meant to change with the split into ranks and micro-batches."""
        return bool(getattr(self.inner, "depends_on_split", False))

    @property
    def loss_code(self) -> Any:
        """A key that identifies the loss function, and stays the same if the user makes a new lambda for each step."""
        function = getattr(self.inner.loss, "func", self.inner.loss)  # unwraps a `partial`
        return getattr(function, "__code__", type(function)), self.phase

    @property
    def has_custom_evaluate(self) -> bool:
        """Whether the task has an `evaluate` that the user wrote."""
        return self.has_custom("evaluate")

    @property
    def summarizes_samples(self) -> bool:
        """Whether the task's metrics need the per-sample values of the whole dataset."""
        return hasattr(self.inner, "summarize_samples")

    def has_custom(self, name: str) -> bool:
        """Return whether the task has a method called `name` that the user wrote."""
        method = getattr(self.inner, name, None)
        return method is not None and not _is_built_in(method)

    def count(self, batch: Any, samples: int) -> float:
        """Return the denominator of the mean loss of `batch`, which is still on the CPU.

        The default is `samples`, the batch's number of samples. Refuses a count that is negative or not finite.
        """
        method = getattr(self.inner, "count", None)
        count = float(method(batch) if callable(method) else samples)
        if not 0 <= count < math.inf:
            raise Refusal(f"the count of a batch is {count}.", "It must be what the loss is a mean over: 0 or more.")
        return int_if_whole(count)

    def tokens(self, batches: list[Any], count: float) -> float:
        """Return the number of input tokens in `batches`, for the throughput of a task that `counts_tokens`.

        A built-in task counts them with its `tokens` method. For any other task, the result is `count`, the sum of the
        batches' counts.
        """
        method: Any = getattr(self.inner, "tokens", None)
        return sum(map(method, batches)) if _is_built_in(method) else count

    def frozen_params_memo(self) -> dict[int, Any]:
        """Return a `memo` for `copy.deepcopy` of the task, which keeps its frozen parameters from being copied."""
        candidates = (self.inner, *getattr(self.inner, "__dict__", {}).values())
        modules = [module for module in candidates if isinstance(module, nn.Module)]
        return {id(param): param for module in modules for param in module.parameters() if not param.requires_grad}

    def remember_state(self) -> Callable[[], None]:
        """Return a function that restores what a call of the task's `loss` may change, such as a step counter.

        That is the task's `state_dict`, if it has one, and its attributes with their content, one level deep.
        """
        state = copy.deepcopy(self.inner.state_dict()) if self.keeps_state else None
        attributes = getattr(self.inner, "__dict__", {}) if self.has_custom("loss") else {}
        parts = [
            plain_state.remember_tensor(value) if type(value) is Tensor else plain_state.remember(value)
            for value in (attributes, *attributes.values())
        ]

        def restore() -> None:
            for restore_part in parts:
                restore_part()
            if self.keeps_state:
                self.inner.load_state_dict(state)

        return restore

    def move_metrics(self, device: torch.device) -> None:
        """Move the torchmetrics objects in the task's attributes to `device`, where the batches are."""
        for metric in metric_objects.find_in(self.inner).values():
            metric.to(device)

    def add_external_metrics(self, model: nn.Module, device: torch.device) -> None:
        """Also manage the torchmetrics objects in `model`, and in the global variables of the task's source file.

        The objects that have no parameters are moved to `device`.
        """
        self.metrics.external.update(metric_objects.find_external(self.inner, model))
        for metric in self.metrics.external.values():
            if not list(metric.parameters()):
                metric.to(device)

    def expect_labels(self, labels: tuple[int, int] | None) -> None:
        """Pass `labels`, a dataset's lowest and highest label, to a built-in task. None means that they are unknown.

        The task can then refuse a model whose head has too few outputs at the first forward. Otherwise the job would
        fail only at the first batch that happens to have a label which the head lacks.
        """
        if labels and hasattr(self.inner, "expect_labels"):
            self.inner.expect_labels(*labels)

    def expect_training_data(self, split: Split) -> list[str]:
        """Let a built-in task inspect the training data `split`, and return the task's notes for the user."""
        return self.inner.expect_training_data(split) if hasattr(self.inner, "expect_training_data") else []

    def expect_evaluated_data(self, dataset: Any, device: torch.device) -> None:
        """Let a built-in task take what it needs from the `dataset` that it is about to evaluate on `device`."""
        if hasattr(self.inner, "expect_evaluated_data"):
            self.inner.expect_evaluated_data(dataset, device)

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the mean loss of `model` on `batch`, as an fp32 scalar."""
        return self.loss_and_parts(model, batch)[0]

    def loss_and_parts(self, model: nn.Module, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the mean loss of `model` on `batch` as an fp32 scalar, and the named parts of the loss for logging.

        Raises:
            Refusal: The task returned neither a tensor nor a dict with a tensor under "loss", or a part is invalid.
        """
        if self.phases and not self.phase:
            by_phase = {name: self.in_phase(name).loss_and_parts(model, batch) for name in self.phases}
            named = {
                f"{name}/{key}": part.detach()
                for name, (total, own_parts) in by_phase.items()
                for key, part in ({"loss": total} | own_parts).items()
            }
            return torch.stack([total for total, _ in by_phase.values()]).sum(), named
        loss = self.inner.loss(model, batch, self.phase) if self.phase else self.inner.loss(model, batch)
        # A built-in task may leave the parts of its loss in this attribute, and not return them in a dict. Its `loss`
        # then returns a plain tensor, which the `loss` of a user's subclass can add to.
        stashed = getattr(self.inner, "__dict__", {}).pop("parts_of_last_loss", {})
        parts = {name: part.float() for name, part in stashed.items()}
        if isinstance(loss, Mapping):
            if "loss" not in loss:
                raise Refusal(f"the task's loss returned a dict with {listing(loss)}.", 'Put the total under "loss".')
            for name, part in loss.items():
                if name != "loss" and part is not None:
                    parts[str(name)] = _as_part(name, part)
            loss = loss["loss"]
        if not isinstance(loss, Tensor):
            raise Refusal(
                f"the task's loss returned a {type(loss).__name__}.",
                'Return the batch\'s mean loss, or a dict with the mean loss under "loss".',
            )
        return loss.float().mean() if loss.dim() else loss.float(), parts

    def raw_evaluate(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        """Return what the task's `evaluate` gives for `model` and `batch`, or an empty dict if there is no such method.

        Sums are converted to tensors, and per-sample values to tensors or lists.

        Raises:
            Refusal: The task returned neither a dict nor None, or one of its sums is not numeric.
        """
        returned = self.inner.evaluate(model, batch) if hasattr(self.inner, "evaluate") else None
        if not isinstance(returned, Mapping | None):
            raise Refusal(f"the task's evaluate returned a {type(returned).__name__}.", "Return a dict of sums.")
        values = {name: as_rows(value) for name, value in (returned or {}).items()}
        for name, value in values.items():
            if not (name.startswith(PER_SAMPLE) or isinstance(value, Tensor)):
                cure = f"If it has a value for each sample, call it each/{name}."
                raise Refusal(f"the task's evaluate gives no numbers for {name}.", cure)
        return values

    def evaluate(self, model: nn.Module, batch: Any, count: float) -> dict[str, Any]:
        """Return the sums and per-sample values of `model` on `batch`.

        If the task's `evaluate` gives no loss and `validates_loss` is true, the task's `loss` is run too. The mean loss
        and its parts are turned into sums by multiplying them with `count`, the batch's count.
        """
        sums = self.raw_evaluate(model, batch)
        if "loss" not in sums and self.validates_loss:
            # If `evaluate` has updated the torchmetrics objects, `loss` must not count the same batch again.
            with metric_objects.discarding_updates(self.metrics) if hasattr(self.inner, "evaluate") else nullcontext():
                restore = self.remember_state()
                try:
                    loss, parts = self.loss_and_parts(model, batch)
                finally:
                    restore()
            if not self.phases:  # The sum of the phases' losses means nothing.
                sums["loss"] = zero_if_empty(loss, count).double() * count
            if count:
                for name, mean in parts.items():
                    sums[_PART + name] = mean.double() * count
                    sums[_PART_COUNT + name] = torch.tensor(count)
        return sums

    def summarize(self, totals: Mapping[str, Tensor], count: float) -> dict[str, float]:
        """Return the metrics for `totals` and `count`, the sums over a whole validation set.

        The metrics are the mean loss, the means of its parts, and the result of the task's `summarize`. If the task has
        no such method, each of its sums is divided by the count.
        """
        metrics = {"loss": float(totals["loss"]) / count} if "loss" in totals else {}
        task_totals = {}
        for key, total in totals.items():
            if key.startswith(_PART):
                name = key.removeprefix(_PART)
                metrics[name] = float(total / totals[_PART_COUNT + name])
            elif not key.startswith(_PART_COUNT):
                task_totals[key] = total
        if hasattr(self.inner, "summarize"):
            return metrics | _as_floats("summarize", self.inner.summarize(task_totals, count))
        return metrics | {name: float(total.sum()) / count for name, total in task_totals.items()}

    def summarize_samples(self, values: dict[str, Rows], incomplete: list[str]) -> dict[str, float]:
        """Return the metrics that the task computes from `values`, the per-sample values of a whole validation set.

        Raises:
            Refusal: The task looked up one of the `incomplete` names. `values` lacks these names, because some batch
                did not return one row per sample for them.
        """
        try:
            return _as_floats("summarize_samples", self.inner.summarize_samples(values))
        except KeyError as error:
            if not error.args or error.args[0] not in incomplete:
                raise
            raise Refusal(
                f"{PER_SAMPLE}{error.args[0]} does not have one row for each sample of each batch.",
                "Keep the batch's dimension first. For rows of different lengths, return a list.",
            ) from None

    def summarize_classes(self, totals: Mapping[str, Tensor], values: dict[str, Rows]) -> dict[str, list[float]]:
        """Return the task's metrics that have a number for each class, from a validation's `totals` and `values`."""
        method = getattr(self.inner, "summarize_classes", None)
        # A user's subclass may inherit a built-in `summarize_classes`, but override `evaluate` and return other sums.
        # The built-in method then raises KeyError, and there are no metrics by class.
        with suppress(KeyError) if _is_built_in(method) else nullcontext():
            metrics = method(totals, values) if method else {}
            return {str(name): torch.as_tensor(scores).flatten().tolist() for name, scores in metrics.items()}
        return {}

    def predict(self, model: nn.Module, inputs: Any) -> dict[str, Rows]:
        """Return the columns of the task's `predict` for `inputs`, or by default the output of `model`."""
        columns = getattr(self.inner, "predict", _default_predict)(model, inputs)
        if not isinstance(columns, Mapping):
            columns = {"prediction": columns}
        return {str(name).removeprefix(PER_SAMPLE): as_rows(value) for name, value in columns.items()}


def _is_built_in(code: Any) -> bool:
    """Return whether a class or a method is defined in the harness."""
    return getattr(code, "__module__", "").startswith("harness.")


def _phases_of(task: Any) -> dict[str, list[str]]:
    """Return the task's `phases`, with a list of patterns for each. Refuses phases that are malformed."""
    given = getattr(task, "phases", None)
    if not given:
        return {}
    try:
        inspect.signature(task.loss).bind("model", "batch", "phase")
    except TypeError:
        if not isinstance(given, Mapping) or not all(isinstance(own, str | list | tuple) for own in given.values()):
            return {}  # The task happens to use the name `phases` for something else.
        raise Refusal(
            "the task has `phases`, but its loss takes no phase.", "Write loss(model, batch, phase)."
        ) from None
    cure = 'Map each name to its parameters, such as {"critic": "discriminator", "actor": ["generator"]}.'
    if not isinstance(given, Mapping):
        raise Refusal(f"the task's phases are a {type(given).__name__}.", cure)
    phases = {}
    for name, own in given.items():
        phases[name] = [own] if isinstance(own, str) else list(own) if isinstance(own, Iterable) else [own]
        is_named = isinstance(name, str) and re.fullmatch(r"[\w-]+", name)
        if not (is_named and phases[name] and all(isinstance(pattern, str) for pattern in phases[name])):
            raise Refusal(f"the task's phase {name!r} is malformed.", cure)
    return phases


def _default_predict(model: nn.Module, inputs: Any) -> Any:
    """Return the logits. If the model returns a dict per sample, as a detector does, return a column per key."""
    output = call_model(model, inputs)
    if isinstance(output, list) and output and all(isinstance(sample, Mapping) for sample in output):
        return {key: [sample[key] for sample in output] for key in output[0]}
    return find_logits(output)


def _as_part(name: Any, value: Any) -> Tensor:
    """Return a part of the loss as a detached fp32 scalar. Refuses a reserved name, or a non-numeric value."""
    if name in _RESERVED_NAMES:
        raise Refusal(f"the task's loss has a part called {name}, a name that the harness logs itself.", "Rename it.")
    if not isinstance(part := as_rows(value), Tensor) or part.dim() > 1:
        raise Refusal(f"the part {name} of the task's loss is not a number.", "Give the batch's mean, or leave it out.")
    return part.detach().float().mean()


def _as_floats(method: str, metrics: Any) -> dict[str, float]:
    """Convert the metrics that the task's `method` returned to floats. Refuses anything but a dict of scalars."""
    if not isinstance(metrics, Mapping):
        raise Refusal(f"the task's {method} returned a {type(metrics).__name__}.", "Return a dict of numbers.")
    floats = {}
    for name, value in metrics.items():
        try:
            floats[str(name)] = float(value)
        except (TypeError, ValueError, RuntimeError):
            cure = "Return each number under a name of its own."
            raise Refusal(f"the metric {name} of the task's {method} is not one number.", cure) from None
    return floats


def int_if_whole(count: float) -> float:
    """Return `count` as an int if it is whole, as a number of tokens is. A sum of class weights may stay a float."""
    return int(count) if count.is_integer() else count


def zero_if_empty(loss: Tensor, count: float) -> Tensor:
    """Return `loss`, with NaN and infinities replaced by 0 if `count` is 0.

    A mean over no targets is NaN, and would stay NaN when it is multiplied by its weight of 0.
    """
    return loss if count else loss.nan_to_num(0.0, 0.0, 0.0)
