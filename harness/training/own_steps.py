"""Turns the arguments of `Trainer.step` into what the loop takes: a list of micro-batches, and a task."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from harness.compat.torch_names import tree_leaves
from harness.config.schema import Config
from harness.data.loading.batches import MicroBatch, split_user_batch
from harness.distributed.world import World
from harness.errors import Refusal
from harness.tasks.task import TaskAdapter


def micro_batches(
    batch: Any, samples: int | None, size: int | None, world: World, note: Callable[[str], None]
) -> list[MicroBatch]:
    """Collective. Return a batch that the user has made as a list of micro-batches.

    Args:
        batch: This rank's batch. It is split only if it consists of tensors with one row for each sample.
        samples: The number of samples in the batch. None means the length of its first tensor.
        size: `trainer.micro_batch_size`. If it is None, the batch is not split.
        world: The ranks that take the step.
        note: Shows a message to the user.

    Raises:
        Refusal: The number of samples is unknown.
    """
    if samples is None:
        first = next((leaf for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.dim()), None)
        if first is None:
            raise Refusal("the batch has no tensor that shows how many samples it holds.", "Pass samples=N to step.")
        samples = len(first)
    parts = split_user_batch(batch, samples, size, world) if size else None
    if size and parts is None:
        note("trainer.micro_batch_size has no effect on a batch that is not all tensors with one row per sample")
    return parts or [MicroBatch(batch, range(samples))]


def task_with(
    task: TaskAdapter,
    loss: Callable[..., Tensor] | None,
    count: Callable[[Any], int] | None,
    is_own_task: bool,
    config: Config,
) -> TaskAdapter:
    """Return the task for one step.

    Args:
        task: The Trainer's task.
        loss: If given, it replaces the task's `loss`.
        count: If given, it replaces the task's `count`.
        is_own_task: Whether the user has chosen the task. If not, its `count` does not apply to the user's `loss`.
        config: The run's config, which says whether the step must count tokens.

    Raises:
        Refusal: The task has phases, and `loss` or `count` is given.
    """
    if loss is None and count is None:
        return task
    if task.phases:
        raise Refusal("step takes no loss or count for a task with phases.", "Define them on the task.")
    count = count or (getattr(task.inner, "count", None) if is_own_task else None)
    members: dict[str, Any] = {"loss": loss or task.inner.loss, **({"count": count} if count else {})}
    if config.settings_in_tokens:
        members |= {"counts_tokens": True, "tokens": getattr(task.inner, "tokens", None)}
    is_declared = task.depends_on_split or getattr(loss, "depends_on_split", False)
    return TaskAdapter(SimpleNamespace(**members, depends_on_split=is_declared))
