"""Checks that a task's own `evaluate` gives metrics that do not depend on the batch size or the number of ranks."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from harness.compat.torch_names import tree_map_only
from harness.diagnostics import additivity
from harness.diagnostics.additivity import Values
from harness.diagnostics.trial import Inconclusive, Samples, Trial
from harness.distributed.global_batch import MicroBatchContext
from harness.errors import Refusal, listing
from harness.tasks.accumulator import PER_SAMPLE, MetricAccumulator
from harness.tasks.metric_objects import MetricObjects
from harness.tasks.task import TaskAdapter

_RETURN_SUMS = (
    "Return sums over the batch, which the harness divides by the total count. For a metric that is no sum, such as "
    "an RMSE, return its sums and finish it in `summarize`; or return each sample's values under each/NAME."
)


class MetricsCheck:
    """The check of one task's `evaluate`. The model must be in eval mode.

    Args:
        trial: Runs the task's code.
        task: The task whose `evaluate` is checked.
        samples: The samples to try it on.
    """

    def __init__(self, trial: Trial, task: TaskAdapter, samples: Samples) -> None:
        self._trial, self._task = trial, task
        self._sets, self._collate = samples

    def run(self) -> bool:
        """Collective. Refuse an `evaluate` whose values do not add up over samples, or that collects values by itself.

        Returns:
            Whether the verdict is final. If it is not, the caller should check again on other samples. For example, if
            a value is 0 on all of these samples, the check cannot tell whether that value is a sum or a mean.

        Raises:
            Refusal: A metric would depend on the batch size or the number of ranks.
            Inconclusive: The task's code fails on the samples or on their parts.
        """
        trial, task, sets = self._trial, self._task, self._sets
        (first,) = self._measure(sets[:1], 0)
        if trial.context.gathered_at or trial.context.user_collective_at or task.depends_on_split:
            # The task communicates between ranks, or declares `depends_on_split`. It may compare a batch's samples with
            # each other, as a contrastive loss does, so its values need not add up. Only a value that is a plain mean
            # over independent samples is then known to be wrong.
            self._require_summed_loss(first)
            if not trial.context.user_collective_at and (means := additivity.plain_means(trial, self._measure, sets)):
                raise Refusal(f"the task's evaluate returns the batch's mean for {listing(means)}.", _RETURN_SUMS)
            return True
        differences, zeros = additivity.not_adding_up(trial, self._measure, sets)
        if differences:
            name, how = next(iter(differences.items()))
            if name.startswith(PER_SAMPLE):
                raise Refusal(
                    f"what the task's evaluate returns for {name} depends on the other samples of the batch: {how}.",
                    "Return each sample's own values, and compare or normalise them in `summarize_samples`.",
                )
            raise Refusal(
                f"what the task's evaluate returns for {listing(differences)} does not add up over the samples, as a "
                f"batch's mean would not: for {name}, {how}.",
                _RETURN_SUMS,
            )
        summarizes = hasattr(task.inner, "summarize") or task.summarizes_samples
        if summarizes and trial.world.size > 1 and not self._require_nothing_collected():
            return False
        return all(name.startswith(PER_SAMPLE) for name in zeros)

    def _measure(self, batches: list[list[Any]], seed: int) -> list[Values]:
        with self._trial.sandbox(self._task, seed), MetricObjects(self._task.metrics, self._trial.world):
            return [self._trial.call(self._evaluate, samples, self._collate)[0] for samples in batches]

    def _evaluate(self, model: nn.Module, batch: Any, _count: float) -> Values:
        """Return the sums that the task's `evaluate` gives, and its per-sample values (`each/NAME`) if they are floats.

        Per-sample integers are left out. They may come from an argmax, which rounding can change.
        """
        values = {}
        for name, value in self._task.raw_evaluate(model, batch).items():
            is_float_rows = isinstance(value, Tensor) and value.is_floating_point() and value.dim()
            if is_float_rows or not name.startswith(PER_SAMPLE):
                values[name] = value.detach().double().cpu()
        return values

    def _require_summed_loss(self, values: Values) -> None:
        """Refuse a "loss" that is a mean, not a sum. `values` is what `evaluate` gave on the first list of samples."""

        def mean_loss(model: nn.Module, batch: Any, count: float) -> Values:
            return {"loss": self._task.loss(model, batch).double().cpu()} if count >= 2 else {}

        if "loss" in values and values["loss"].any():
            mean = None
            with suppress(Inconclusive), self._trial.sandbox(self._task):  # a detector has no loss in eval mode
                mean = self._trial.call(mean_loss, self._sets[0], self._collate)[0]
            if mean and not additivity.differ(self._trial, mean, values):
                raise Refusal("the task's evaluate returns the batch's mean for loss.", _RETURN_SUMS)

    def _require_nothing_collected(self) -> bool:
        """Refuse metrics that change when `evaluate` also sees batches whose results are thrown away.

        Such a change means that the task collects values by itself, for example in a list.

        Returns:
            Whether the check is conclusive. A metric of 0 can hide a change. The check makes two attempts on different
            samples, and is conclusive if all metrics were nonzero in one of them.
        """
        first, *others = self._sets
        is_conclusive = False
        for counted, discarded in ((first, [first[:1]]), (first[:2], [first[2:] or first[:1], *others])):
            try:
                plain, disturbed = self._metrics(counted, []), self._metrics(counted, discarded)
            except Inconclusive:  # for example, an AUROC may fail on two samples
                continue
            # Compare by `repr`, so that a NaN equals a NaN.
            if changed := [name for name in plain if repr(plain[name]) != repr(disturbed.get(name))]:
                raise Refusal(
                    f"the task computes {listing(changed)} from values that its evaluate keeps aside, and each rank "
                    "would have only those of its own samples.",
                    "Return them under each/NAME, and compute the metric in `summarize_samples`.",
                )
            is_conclusive |= all(plain.values())
        return is_conclusive

    def _metrics(self, counted: list[Any], discarded: list[list[Any]]) -> dict[str, float]:
        """Return the rounded metrics of the `counted` samples, once `evaluate` has also seen `discarded` batches."""
        trial, task = self._trial, self._task
        accumulator = MetricAccumulator(keeps_rows=True)

        def add(model: nn.Module, batch: Any, count: float) -> None:
            values = {"loss": torch.zeros(())} | task.raw_evaluate(model, batch)
            accumulator.add(tree_map_only(Tensor, Tensor.cpu, values), range(len(counted)), count)

        def summarize(*_: Any) -> dict[str, float]:
            torch.manual_seed(0)  # the discarded batches may have drawn random numbers
            metrics = task.summarize(accumulator.totals, accumulator.count)
            return metrics | (task.summarize_samples(*accumulator.local_rows()[1:]) if task.summarizes_samples else {})

        with trial.sandbox(task), MetricObjects(task.metrics, trial.world):
            trial.call(add, counted, self._collate)
            for samples in discarded:
                padding = MicroBatchContext(is_padding=True, simulated_ranks=trial.world.data_size)
                trial.call(self._evaluate, samples, self._collate, padding)
            metrics = trial.call(summarize, counted, self._collate)[0]
        return {name: float(f"{value:.6g}") for name, value in metrics.items() if name != "loss" or value}
