"""Sets up the context in which a task's code runs during a pass, and checks the pass afterwards.

A *pass* is one run of the model on one micro-batch. Training, validation and the start-up checks all use `PassRunner`,
so that `harness.all_gather`, synchronised BatchNorm and padding batches behave alike in all three. A *padding batch* is
the dummy batch that a rank runs when it has no samples left, so that all ranks make the same collective calls.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from harness.distributed import global_batch, own_collectives, sync_batchnorm
from harness.distributed.global_batch import MicroBatchContext
from harness.distributed.world import World
from harness.engines.transforms import blocks
from harness.errors import HarnessError, Refusal, listing
from harness.tasks import metric_objects
from harness.tasks.task import TaskAdapter


class PassRunner:
    """Provides the context for the passes of one model.

    Args:
        tree: The model with the task's modules: an engine's `tree`, or an unsharded copy of it.
        world: The job's ranks.
        syncs_batchnorm: Whether BatchNorm takes its statistics over all ranks. On one rank it never does.
    """

    def __init__(self, tree: nn.Module, world: World, syncs_batchnorm: bool) -> None:
        self._tree, self._world = tree, world
        self.syncs_batchnorm = syncs_batchnorm and world.data_size > 1
        tensors = [*tree.named_parameters(), *tree.named_buffers()] if self.syncs_batchnorm else []
        self._layer_names = {id(tensor): name.rpartition(".")[0] for name, tensor in tensors}

    @contextmanager
    def running(self, context: MicroBatchContext, task: TaskAdapter, watches: bool) -> Iterator[None]:
        """Wrap one forward and its backward. On an engine, enter this inside `Engine.accumulating` or `Engine.run`.

        Args:
            context: Describes this rank's micro-batch, and records what the user's code does with it.
            task: The task that runs. If the micro-batch is padding, updates of this task's torchmetrics objects are
                discarded, and so are those of the model's running statistics.
            watches: Whether to record the collective calls that the user's code makes by itself.
        """
        context.is_duplicate = not self._world.is_data_leader
        with global_batch.micro_batch_context(context), ExitStack() as stack:
            if context.is_padding:
                stack.enter_context(blocks.preserve_statistics(self._tree, self.syncs_batchnorm))
                stack.enter_context(metric_objects.discarding_updates(task.metrics))
            if self.syncs_batchnorm:
                stack.enter_context(sync_batchnorm.synchronised(context, self._layer_names))
            if watches and self._world.size > 1:
                stack.enter_context(own_collectives.tracking_calls(context, self._world))
            yield

    def require_same_layers(self, context: MicroBatchContext) -> None:
        """Collective. Raise HarnessError if the ranks ran different synchronised layers in the pass of `context`.

        If two ranks run different BatchNorm layers of the same width, their collective calls still match. Without this
        check, the layers' statistics would be mixed up silently.
        """
        if not self.syncs_batchnorm:
            return
        orders = self._world.negotiate("compare the layers", tuple(context.synced_layers), usual=())
        if len(orders) > 1:
            # Name the layers that only some ranks ran. If the ranks differ only in the order, name all layers.
            names = sorted(set.union(*map(set, orders)) - set.intersection(*map(set, orders))) or context.synced_layers
            raise HarnessError(
                "synchronised BatchNorm needs all ranks to run the same layers, but they differ in "
                f"{listing(names, 3)}.",
                "Run each layer on every rank, with an empty input if necessary. Or set trainer.sync_batchnorm=false.",
            )


def require_whole_batch(context: MicroBatchContext, micro_batches: int, task: TaskAdapter) -> None:
    """Refuse a loss that uses an all-gather, if the step is split into several `micro_batches`.

    The all-gather would cover one micro-batch, and not the whole batch. `context` is that of a training pass, and has
    recorded any all-gather. Nothing is refused if the `task` sets `depends_on_split`.
    """
    source_line = context.gathered_at or context.user_gather_at
    if micro_batches > 1 and source_line and not task.depends_on_split:
        if not task.has_custom("loss"):  # Of the built-in losses, only the detection loss uses an all-gather.
            raise Refusal(
                "this detector divides its loss by a count over the whole batch, which a micro-batch cannot know.",
                "Leave out trainer.micro_batch_size. Or set task.depends_on_split=true, and each micro-batch divides "
                "by its own count, as in a plain loop with accumulation.",
            )
        raise Refusal(
            f"the all-gather at {source_line} would see one of a step's {micro_batches} micro-batches at a time, and "
            "not the whole batch.",
            "Leave out trainer.micro_batch_size; engine.activation_checkpointing=true saves memory instead. If one "
            "micro-batch at a time is intended, give the task `depends_on_split = True`.",
        )
