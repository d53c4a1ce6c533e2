"""Decides which checks a training step gets. The checks run after the step's backward and before its update.

Only the first step with each loss function is checked. The real forward runs before any check. So if a model does
something only once, such as initialising from its first batch, that happens in the real step.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.checkpoint.state_registry import SavedState, State
from harness.compat.torch_names import tree_leaves, tree_map
from harness.config.schema import TrainerConfig
from harness.data.loading.batches import MicroBatch
from harness.data.loading.source import DataSource
from harness.diagnostics import parallel_checks
from harness.diagnostics.first_step import UnshardedStep
from harness.diagnostics.losses import IF_MEANT, LossCheck
from harness.diagnostics.trial import Inconclusive, Samples, Trial
from harness.errors import Refusal
from harness.optim.norms import ShardedTensors
from harness.reporting.console import Console
from harness.tasks.task import TaskAdapter

Inspector = Callable[[float, ShardedTensors], None]  # takes a step's loss and this rank's shards of its gradients
_MAX_SAMPLES = 32  # in one set of samples for a trial
_MAX_SETS = 4


class StepChecks:
    """Compares the first step with an unsharded copy, and tries each of the user's losses on a batch and its parts.

    Args:
        trial: Runs the user's code.
        config: The config's `trainer` section.
        model_is_built_in: Whether one of the harness's own functions builds the model.
        console: Where a skipped check is noted.
        same_buffers: Returns a context in which all ranks have the same buffers.

    Attributes:
        outcome: The "status" and any "message" of the comparison with the copy, for summary.json.
        data: The training data, once it is known.
    """

    def __init__(
        self,
        trial: Trial,
        config: TrainerConfig,
        model_is_built_in: bool,
        console: Console,
        same_buffers: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._trial, self._config, self._model_is_built_in = trial, config, model_is_built_in
        self._console, self._same_buffers = console, same_buffers
        self._is_first_step = True
        self._tried: set[tuple[Any, bool]] = set()  # each loss function, and whether its step had micro-batches
        self.outcome: dict[str, Any] = {}
        self.data: DataSource | None = None

    def check_split(self, parts: list[MicroBatch], task: TaskAdapter, is_own_batch: bool) -> None:
        """Collective. Make the checks of tensor and context parallelism, which no setting turns off.

        The ranks of a tensor- or context-parallel group must have the same micro-batches, so they compare their
        `parts`. They do so in every step if the user made the batch (`is_own_batch`) or it comes from a stream, and
        otherwise only in the first step. A second check is made only once. It runs the loss of `task` with and without
        the split of the model's layers, and the two forwards must agree.
        """
        engine = self._trial.engine
        if engine.world.peers == 1:
            return
        if is_own_batch or self.data is None or self.data.split.length is None or not engine.is_split_checked:
            parallel_checks.require_same_on_peers(engine.world, [part.data for part in parts])
        parallel_checks.require_same_as_unsplit(self._trial, task, task.loss, parts[0].data)

    def are_due(self, parts: list[MicroBatch], task: TaskAdapter) -> bool:
        """Return whether a step of `task` with the micro-batches `parts` may need any check."""
        return self._config.check_first_step is not False and (task.loss_code, len(parts) > 1) not in self._tried

    def prepare(
        self, parts: list[MicroBatch], task: TaskAdapter, is_own_batch: bool, loss_scale: float, syncs_batchnorm: bool
    ) -> Inspector:
        """Collective. Prepare the checks of a step that is about to run.

        Args:
            parts: This rank's micro-batches.
            task: The task of this step.
            is_own_batch: Whether the user made the batch, which then does not come from `data`.
            loss_scale: The loss scale of fp16.
            syncs_batchnorm: Whether BatchNorm is synchronised.

        Returns:
            A collective function that makes the checks once the gradients exist. It raises a Refusal if one fails.
        """
        world, has_micro_batches = self._trial.world, len(parts) > 1
        self._tried.add((task.loss_code, has_micro_batches))
        is_unusual = task.has_custom_loss or not self._model_is_built_in or bool(self._trial.engine.parallel)
        compares = self._is_first_step and (self._config.check_first_step or is_unusual)
        # Each phase of the first step is compared with a copy, so the flag is cleared only in the step's last phase.
        self._is_first_step &= task.phase != next(reversed(task.phases), "")
        copy = None
        if compares:
            try:
                copy = UnshardedStep(self._trial.engine, self._config, parts, task, syncs_batchnorm)
            except Inconclusive as reason:
                self._skip_comparison(reason)

        def loss_check() -> LossCheck:
            return LossCheck(self._trial, task, self._samples(parts, is_own_batch))

        def inspect(loss: float, gradients: ShardedTensors) -> None:
            difference = None
            if copy:
                try:
                    difference = copy.compare(loss_scale, loss, gradients)
                    self.outcome.setdefault("status", "passed")
                except Inconclusive as reason:
                    self._skip_comparison(reason)
            # A loss that depends on how the batch is divided would also make the step differ from the copy's. So look
            # for such a loss before reporting a difference.
            if task.has_custom_loss and (has_micro_batches or world.data_size > 1) and not task.depends_on_split:
                try:
                    self.require_additive_loss(parts, task, is_own_batch)
                except Inconclusive as reason:
                    self._console.notes([f"the loss is not tried on the parts of a batch, as {reason}"])
            if difference:
                self._refuse_unless_random(difference, loss_check)
            # The comparison with the copy exposes code that depends on the rank. If the comparison was skipped, look
            # for such code in another way.
            if compares and self.outcome["status"] == "skipped" and world.size > 1 and not task.depends_on_split:
                with suppress(Inconclusive), self._same_buffers():
                    loss_check().require_same_on_all_ranks()

        return inspect

    def require_additive_loss(self, parts: list[MicroBatch], task: TaskAdapter, is_own_batch: bool) -> None:
        """Collective. Refuse a loss of `task` that depends on how a batch is split into ranks and micro-batches.

        `parts` and `is_own_batch` are as in `prepare`. Raises Inconclusive if the loss cannot be tried.
        """
        with self._same_buffers():
            LossCheck(self._trial, task, self._samples(parts, is_own_batch)).require_whole_batch_result(len(parts) > 1)

    def _samples(self, parts: list[MicroBatch], is_own_batch: bool) -> Samples:
        """Collective. Return sets of training samples for a trial, each about as large as a micro-batch.

        Args:
            parts: This rank's micro-batches.
            is_own_batch: Whether the user made the batch. The samples are then its rows, and do not come from `data`.

        Raises:
            Inconclusive: The user's batch cannot be cut into rows, or has only one.
        """
        world = self._trial.world
        size = min(max(2, *world.gather(len(parts[0].indices))), _MAX_SAMPLES)
        if self.data is not None and not is_own_batch:
            return Samples(self.data.sample_sets(size), self.data.split.collate)
        parts = [part for part in parts if part.indices]  # without padding
        if not all(world.gather(all(map(_has_rows, parts)))):
            raise Inconclusive("the batch is not all tensors with a row for each sample")
        local_rows = [tree_map(partial(_row, at), part.data) for part in parts for at in range(len(part.indices))]
        rows_per_rank = math.ceil(_MAX_SETS * size / world.data_size)
        rows = [row for rank_rows in world.gather_over_data(local_rows[:rows_per_rank]) for row in rank_rows]
        sets = [rows[start : start + size] for start in range(0, len(rows) - 1, size)][:_MAX_SETS]
        if not sets:
            raise Inconclusive("the batch has only one sample")
        return Samples(sets, lambda batch: tree_map(lambda *leaves: torch.stack(leaves), *batch))

    def state_dict(self) -> State:
        """Return the outcome of the comparison, if there is one."""
        return State(info=self.outcome or None)

    def load_state_dict(self, saved: SavedState) -> None:
        """Restore the outcome from `saved`.

        A resumed run is not compared with a copy again. The run's loss is still checked, since the batch may now be
        divided differently among ranks and micro-batches.
        """
        self._is_first_step = False
        self.outcome.clear()
        self.outcome.update(saved.info or {})

    def _refuse_unless_random(self, difference: str, loss_check: Callable[[], LossCheck]) -> None:
        """Collective. Refuse the run because its first step shows this `difference` from the unsharded copy's.

        If the loss gives two results for the same samples and seed, the difference proves nothing. The comparison then
        counts as skipped, and the run goes on.
        """
        with suppress(Inconclusive):
            if not loss_check().is_repeatable():
                self._skip_comparison("the code draws random numbers that no seed decides")
                return
        self.outcome.update(status="differs", message=difference)
        cure = f"Look for code that depends on the rank, or on state outside the model. {IF_MEANT}"
        raise Refusal(
            f"this run would not train what plain PyTorch would. At step 1, {difference}.",
            self._trial.engine.first_step_cure or f"{cure} trainer.check_first_step=false leaves out this check.",
        )

    def _skip_comparison(self, reason: Inconclusive | str) -> None:
        self.outcome.update(status="skipped", message=str(reason))
        self._console.notes([f"the first step is not checked against an unsharded copy, as {reason}"])


def _has_rows(part: MicroBatch) -> bool:
    """Return whether a micro-batch consists only of tensors that have a row for each sample."""
    return all(isinstance(leaf, Tensor) and leaf.shape[:1] == (len(part.indices),) for leaf in tree_leaves(part.data))


def _row(index: int, tensor: Tensor) -> Tensor:
    return tensor[index].detach().to("cpu", copy=True)
