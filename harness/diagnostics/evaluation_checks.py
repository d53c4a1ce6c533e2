"""The checks that run the user's task in eval mode, before a validation or before the first training step."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from harness import liveness
from harness.data.loading.source import DataSource
from harness.diagnostics import packing
from harness.diagnostics.metrics import MetricsCheck
from harness.diagnostics.trial import Inconclusive, Samples, Trial
from harness.tasks.metric_objects import MetricObjects
from harness.tasks.task import TaskAdapter

_CHECK_ATTEMPTS = 6  # A metric that has always been 0 is checked again, at up to this many validations.


class EvaluationChecks:
    """Tries a task on a few samples in eval mode, and remembers which checks have reached a verdict.

    Args:
        trial: Runs the task's code on the sharded model, and undoes its effects.
        evaluating: Returns a context in which the model is switched to evaluation.
        notes: The list to which this object appends its messages for the user, such as why a check was skipped.
    """

    def __init__(self, trial: Trial, evaluating: Callable[[], AbstractContextManager[None]], notes: list[str]) -> None:
        self._trial, self._evaluating, self._notes = trial, evaluating, notes
        self._attempts_left = _CHECK_ATTEMPTS
        self._has_tried_loss = False

    def check_task(self, task: TaskAdapter, data: DataSource) -> None:
        """Collective. Refuse the `task` if its `evaluate` values for the parts of a batch do not add up to the whole.

        The batch is made of samples of `data`. `evaluate` must return sums, and not means. If a value is 0 on all of
        those samples, the check cannot tell which of the two it is. In that case, the next few calls of this method
        repeat the check on other samples.
        """
        task.expect_evaluated_data(data.dataset, self._trial.world.device)
        if (task.has_custom_evaluate or task.phases) and task.validates_loss and not self._has_tried_loss:
            self._try_loss(task, data)
        if not (task.has_custom_evaluate and self._attempts_left):
            return
        self._attempts_left -= 1
        sets = data.sample_sets(min(max(2, data.val_batch_size), 16), self._attempts_left)
        try:
            with liveness.phase("validation"), self._evaluating():
                if MetricsCheck(self._trial, task, Samples(sets, data.split.collate)).run():
                    self._attempts_left = 0
        except Inconclusive as reason:
            self._attempts_left = 0
            self._notes.append(f"the task's evaluate is not tried on the parts of a batch, as {reason}")

    def check_packing(self, task: TaskAdapter, data: DataSource) -> None:
        """Collective. Refuse a model in which conversations that share a packed row can attend to each other.

        The check runs the `task` on rows of `data`, and does nothing if `data` is not packed.
        """
        if (dataset := packing.packed_dataset(data)) is not None:
            with self._evaluating():
                packing.require_separate(self._trial, task, dataset, data)

    def _try_loss(self, task: TaskAdapter, data: DataSource) -> None:
        """Collective. Leave the task's loss out of validation if the loss fails in eval mode.

        For example, torchvision's detectors compute a loss only in training mode.
        """
        self._has_tried_loss = True
        samples = data.sample_sets(2)[0]

        def run(model: nn.Module, batch: Any, count: float) -> None:
            task.evaluate(model, batch, count)  # If `task.validates_loss` is true, this also runs the loss.

        def failure() -> Inconclusive | None:
            try:
                objects = MetricObjects(task.metrics, self._trial.world)
                with liveness.phase("validation"), self._evaluating(), self._trial.sandbox(task), objects:
                    self._trial.call(run, samples, data.split.collate)
            except Inconclusive as reason:
                return reason
            return None

        if reason := failure():
            task.validates_loss = False
            if failure():  # `evaluate` fails even without the loss. The real validation will report that error.
                task.validates_loss = True
            else:
                self._notes.append(f"validation has no loss: in eval mode and without gradients, {reason}")
