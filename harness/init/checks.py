"""Checking a new model: that all ranks have built the same one, and that its tensors have initial values."""

import math

import torch
from torch import nn

from harness.distributed.world import World
from harness.engines.base import Engine
from harness.engines.tree import model_of
from harness.errors import Refusal, listing


def require_same_model(tree: nn.Module, world: World) -> None:
    """Collective. Check that all ranks of `world` have built the same `tree`, which is a model or a ModuleTree.

    Raises:
        Refusal: The model has no parameters, or a parameter differs from rank 0's in name, shape or `requires_grad`.
    """
    if not list(model_of(tree).parameters()):
        raise Refusal(
            "the model has no parameters.", "Keep its layers in attributes or an nn.ModuleList, not a plain list."
        )
    local = [(name, list(param.shape), param.requires_grad) for name, param in tree.named_parameters()]
    on_main = world.broadcast_from_main(lambda: local)
    if local != on_main:
        name, shape, _ = next((here for here, there in zip(local, on_main, strict=False) if here != there), local[-1])
        raise Refusal(
            f"rank {world.rank} built another model than rank 0; they differ at {name} {shape}.",
            "Build the same model on every rank.",
        )


def require_initialised(engine: Engine, includes_model: bool) -> None:
    """Collective. Check the initial values of the task's parameters on `engine`.

    With `includes_model`, the model's parameters and buffers are checked too. A teacher that is the model's moving
    average (an `EMATeacher`) is skipped, since its parameters get their values later.

    Raises:
        Refusal: A tensor was never initialised or is not finite, or two replicas of a shard differ.
    """
    sums = {  # a sum is finite only if all its elements are
        shard.name: float(shard.values.sum(dtype=torch.float32))
        for shard in engine.shards
        if not shard.param.follows and (includes_model or engine.layout.belongs_to_task(shard.name))
    }
    bad = [name for name, total in sums.items() if not math.isfinite(total)]
    if includes_model:  # buffers are only checked for NaN, since a mask may hold infinities
        buffers = engine.model.named_buffers(remove_duplicate=False)
        bad += [name for name, buffer in buffers if buffer.is_meta or buffer.isnan().any()]
    if bad:
        raise Refusal(
            f"these tensors were never initialised, or are not finite: {listing(bad)}.",
            "Initialise them in the model's constructor, or load them with init.weights.",
        )
    world = engine.world
    if engine.group_size < world.size:
        first = world.gather(sums)[world.rank % engine.group_size]  # the sums of the first replica of these shards
        if differing := [name for name in sums if abs(sums[name] - first[name]) > 1e-3 * (1 + abs(first[name]))]:
            raise Refusal(
                f"ranks built different values for {listing(differing)}.",
                "Take the initial values only from random generators that have the same seed on every rank.",
            )
