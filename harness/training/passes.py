"""What surrounds each call of a task's code: the share of the batch, synchronised BatchNorm, and undoing padding."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from harness.compat.autograd_names import no_torch_function
from harness.distributed import global_batch, own_collectives, sync_batchnorm
from harness.distributed.global_batch import Share
from harness.distributed.world import World
from harness.engines import blocks
from harness.engines.base import Engine
from harness.errors import HarnessError, listing
from harness.tasks import metric_objects
from harness.tasks.task import TaskAdapter


class Passes:
    """For the engine's `tree` or a plain copy of it. `syncs` is `trainer.sync_batchnorm`."""

    def __init__(self, tree: nn.Module, world: World, syncs: bool) -> None:
        self._tree, self._world, self.syncs = tree, world, syncs and world.size > 1
        tensors = [*tree.named_parameters(), *tree.named_buffers()] if self.syncs else []
        self._layer_names = {id(tensor): name.rpartition(".")[0] for name, tensor in tensors}

    @contextmanager
    def running(self, share: Share, task: TaskAdapter, watches: bool) -> Iterator[None]:
        """Inside an engine's pass, around a forward and its backward. If it `watches`, it notes collective calls."""
        with global_batch.running(share), ExitStack() as stack:
            if share.is_padding:
                stack.enter_context(blocks.statistics_kept(self._tree, self.syncs))
                stack.enter_context(metric_objects.undone(task.metrics))
            if self.syncs:
                stack.enter_context(sync_batchnorm.synchronised(share, self._layer_names))
            if watches and self._world.size > 1:
                stack.enter_context(own_collectives.watched(share, self._world))
            yield

    def require_same_layers(self, share: Share) -> None:
        """Collective. After a pass: ranks that ran different layers of one width have mixed up their statistics."""
        if self.syncs and len(orders := self._world.poll("compare the layers", tuple(share.synced), usual=())) > 1:
            odd = sorted(set.union(*map(set, orders)) - set.intersection(*map(set, orders))) or share.synced
            raise HarnessError(
                f"trainer.sync_batchnorm needs all ranks to run the same layers, but they differ in {listing(odd, 3)}.",
                "Run each on every rank, if need be on no samples; or turn the switch off.",
            )


def notes_on(share: Share, micro_batches: int, syncs: bool) -> list[str]:
    """What a training pass has shown that the user should know."""
    notes = []
    if micro_batches > 1 and (share.gathered_at or syncs):
        what = f"harness.all_gather, at {share.gathered_at}," if share.gathered_at else "trainer.sync_batchnorm"
        notes.append(
            f"{what} sees one of a step's {micro_batches} micro-batches at a time, so the result is NOT that of the "
            "whole batch. For that, leave out trainer.micro_batch_size; engine.activation_checkpointing saves memory"
        )
    if share.own_gather_at:
        notes.append(
            f"the all-gather at {share.own_gather_at} takes in the padding of a rank with no samples, and ends the run "
            f"at a batch that does not divide among the ranks. {own_collectives.CURE[:-1]}"
        )
    return notes


def strangers_in(loss: Tensor, engine: Engine, task: Any) -> list[str]:
    """A note if the loss depends on parameters that belong to neither the model nor the task."""
    known, shapes = set(map(id, [*engine.tree.parameters(), *engine.leaves])), []
    holders = (
        task,
        *engine.tree.modules(),
    )  # a plain tensor that requires a gradient is a parameter too, if it is kept
    kept = {id(it) for holder in holders for it in getattr(holder, "__dict__", {}).values() if type(it) is Tensor}
    unvisited: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    seen = set(unvisited)
    with no_torch_function():
        while unvisited:
            node = unvisited.pop()
            leaf: Any = getattr(node, "variable", None)
            if (isinstance(leaf, nn.Parameter) and id(leaf) not in known) or id(leaf) in kept:
                shapes.append(list(leaf.shape))
            unvisited += (new := {it for it, _ in node.next_functions if it is not None} - seen)
            seen |= new
    if not shapes:
        return []
    return [
        f"the loss depends on {len(shapes)} parameter(s) that are NOT trained or saved, of shape "
        f"{listing(sorted(shapes), 3)}. Make each an nn.Parameter, in an attribute of the task; or freeze them"
    ]
