"""What the optimizers hold and send on the rank that has the most, from a step on tensors with no values."""

import contextlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.compat.torch_names import tree_leaves
from harness.optim import kinds
from harness.optim.building import Builder
from harness.optim.groups import Grouping
from harness.optim.kinds import Kind
from harness.optim.owners import ROUND_ELEMENTS, Owners, bundles
from harness.optim.tracing import Tracer


class OptimizerFootprint(NamedTuple):
    """Bytes on one rank."""

    state: float
    in_step: float  # an owner's whole weights and gradients, and the buffers through which they come
    traffic: float


def optimizer_footprint(grouping: Grouping, declared: str, group_size: int, ranks: int) -> OptimizerFootprint:
    """For `ranks` ranks, which shard the model in groups of `group_size`."""
    owners, pieces = Owners(ranks), 0.0
    states, copies = [0] * ranks, [0] * ranks
    for plan in grouping.plans:
        params = [param for group in plan.groups for param in group.trainable]
        if not params:
            continue
        parameters = {param.name: nn.Parameter(torch.empty(param.shape, device="meta")) for param in params}
        builder, tracer = Builder(plan, parameters), Tracer()
        tracer.absent_number = 1.0
        with tracer:
            optimizer = builder.build()
        holders, sizes = builder.holders(optimizer), _state_sizes(optimizer, parameters, tracer)
        found = {name: kinds.kind_of(optimizer, holder, declared) for name, holder in holders.items()}
        moved = [it for it in params if group_size > 1 and found.get(it.name) not in (None, Kind.ELEMENTWISE)]
        owners.assign(bundles(moved, optimizer, holders, Kind.UNKNOWN in found.values()))
        is_kept = not kinds.is_known(optimizer)
        for param in params:
            if (owner := owners.of.get(param.index)) is None:
                pieces += sizes[param.name] / group_size
            else:
                states[owner] += sizes[param.name] + 4 * param.shape.numel() * is_kept
                copies[owner] += 4 * param.shape.numel() * (2 - is_kept)
    staging = 2 * min(max(copies), max(4 * ROUND_ELEMENTS, max(copies) // 2))
    moved_bytes = sum(
        4 * it.shape.numel()
        for plan in grouping.plans
        for group in plan.groups
        for it in group.trainable
        if it.index in owners.of
    )
    return OptimizerFootprint(pieces + max(states), max(copies) + staging, moved_bytes * (2 / ranks + 1 / group_size))


def _state_sizes(optimizer: Any, parameters: dict[str, nn.Parameter], tracer: Tracer) -> dict[str, int]:
    """One parameter of each shape in each group is stepped. An optimizer that needs values is taken to be like Adam."""
    examples = {(id(group), it.shape): it for group in optimizer.param_groups for it in group["params"]}
    for parameter in examples.values():
        parameter.grad = torch.empty_like(parameter)
    for group in (it for it in optimizer.param_groups if it.get("fused")):
        group["fused"] = None  # those kernels refuse the meta device
    sizes: dict[int, int] = {}
    with contextlib.suppress(Exception):
        with tracer, torch.no_grad():
            getattr(optimizer, "train", int)()
            optimizer.step()
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                leaves = tree_leaves(optimizer.state.get(examples[id(group), parameter.shape]))
                sizes[id(parameter)] = sum(it.nbytes for it in leaves if isinstance(it, Tensor) and it.dim())
    return {name: sizes.get(id(it), 8 * it.numel()) for name, it in parameters.items()}
