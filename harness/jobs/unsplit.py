"""The part of `harness verify` that shows whether a loss depends on how its batch is split. It needs no engine."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness import seeding
from harness.compat.deep_copies import deep_copy
from harness.compat.torch_names import BatchNorm, tree_flatten, tree_unflatten
from harness.data.loading.batches import MicroBatch
from harness.data.loading.source import DataSource
from harness.engines import blocks
from harness.engines.base import Engine
from harness.engines.tree import outermost_modules
from harness.errors import HarnessError
from harness.tasks.task import TaskAdapter
from harness.training import plain_step
from harness.training.model_copy import Globals
from harness.training.plain_step import PlainStep

_TOLERANCE = 1e-3  # relative; the sums are made in another order


class NotComparable(Exception):
    """Its text says why."""


def compare(
    tree: nn.Module,
    task: TaskAdapter,
    engine: Engine,
    parts: list[MicroBatch],
    data: DataSource,
    epoch: int,
    config: Any,
) -> None:
    """Collective. Raise if copies of a plain model get other gradients from the ranks' `parts` than from all at once.

    Both run in fp32. What is known to follow the split is switched off: dropout, and BatchNorm that is not synced.
    """
    if engine.world.size == len(parts) == 1:
        raise NotComparable("one rank with one micro-batch splits nothing; set launch.nproc=2")
    whole = _whole_batch(parts, data, epoch, engine)
    is_half = any(it.dtype != torch.float32 for it in tree.parameters())

    # Each rank has had running statistics of its own, and one process has one set.
    statistics = engine.world.broadcast_from_main(lambda: [it.cpu() for it in blocks.running_statistics(tree)])

    def run(some: list[MicroBatch], alone: bool, in_eval: bool) -> PlainStep:
        twin, twin_task = deep_copy((tree, task), {})
        for buffer, values in zip(blocks.running_statistics(twin), statistics, strict=True):
            buffer.copy_(values)
        for root in outermost_modules(twin) if in_eval else ():
            root.eval()
        for layer, original in zip(twin.modules(), tree.modules(), strict=True):
            if isinstance(layer, BatchNorm):
                layer.training = original.training and config.trainer.sync_batchnorm
                if not config.trainer.sync_batchnorm and layer.running_mean is None:
                    raise NotComparable("a BatchNorm has only its batch's statistics; set trainer.sync_batchnorm")
        step = PlainStep(twin, twin_task, engine, some, config.trainer.sync_batchnorm, alone)
        with Globals(*tree.modules(), task.inner).kept():
            step.backward(config.trainer.channels_last, 1.0, autocasts=is_half)
        return step

    for in_eval in (False, True):
        split = run(parts, False, in_eval)
        if place := max(engine.world.gather(split.share.own_call_at)):
            raise NotComparable(f"the collective call at {place} cannot run in one process")
        if not any(engine.world.gather(split.drew_random_numbers)):
            break
    else:
        raise NotComparable("the loss draws random numbers in eval mode too, and those follow the split")
    actual = plain_step.own_parts(split.reduce(), engine)
    try:
        unsplit = run([whole], True, in_eval)
    except torch.OutOfMemoryError:
        unsplit = None
    if any(engine.world.gather(unsplit is None)) or unsplit is None:
        raise NotComparable("the whole batch does not fit on one device; lower trainer.batch_size")
    expected = plain_step.own_parts(unsplit.reduce(), engine)
    tolerance = 0.1 if is_half else _TOLERANCE
    if difference := plain_step.compare((split.loss, actual), (unsplit.loss, expected), engine, tolerance):
        cure = "Have `count` return what the loss is a mean over, and compare samples through harness.all_gather."
        if len(parts) > 1:
            cure += " A loss that compares samples, or state that moves with each forward, needs one micro-batch."
        raise HarnessError(
            f"FAIL: the result depends on how the batch is split. The loss is {split.loss:.6g} from the ranks' shares "
            f"and {unsplit.loss:.6g} from the whole batch"
            + (f"; the gradients differ in {difference.details}." if difference.parameter else "."),
            f"{cure} If that is meant, set verify.unsplit=false.",
        )


def _whole_batch(parts: list[MicroBatch], data: DataSource, epoch: int, engine: Engine) -> MicroBatch:
    """Collated anew from the samples; or, if that would give other data, joined from the ranks' own."""
    real = [part for part in parts if part.indices]
    indices = [index for rank in engine.world.gather([it.indices for it in real]) for some in rank for index in some]
    if data.split.length is not None:
        with seeding.preserved():
            samples = list(map(partial(data.training_fetcher().sample, epoch), indices))
            before = seeding.capture()
            batch = data.split.collate(samples)
            if all(map(torch.equal, before.values(), seeding.capture().values())):
                return MicroBatch(batch, indices)
    real = [part for rank in engine.world.gather(real) for part in rank]
    leaves, forms = zip(*(tree_flatten(part.data) for part in real), strict=True)
    if len(set(map(repr, forms))) == 1 and all(
        all(
            isinstance(it, Tensor) and it.shape[:1] == (len(part.indices),)
            for it, part in zip(column, real, strict=True)
        )
        and len({it.shape[1:] for it in column}) == 1
        for column in zip(*leaves, strict=True)
    ):
        return MicroBatch(
            tree_unflatten([torch.cat(column) for column in zip(*leaves, strict=True)], forms[0]), indices
        )
    raise NotComparable("the ranks' batches cannot be joined, nor drawn again")
