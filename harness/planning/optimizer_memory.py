"""Estimates the optimizers' memory and communication, by building and stepping them on meta tensors.

An optimizer that is not elementwise, such as Muon, updates each parameter whole, on one *owner* rank. Owners are
assigned as in a real run, and the estimate is for the rank that needs the most memory.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from harness.compat.torch_names import tree_leaves
from harness.engines.layout import ParamInfo
from harness.optim import kinds
from harness.optim.building import OptimizerBuilder
from harness.optim.groups import Grouping
from harness.optim.kinds import OptimizerKind
from harness.optim.owners import ROUND_ELEMENTS, Owners, bundles
from harness.optim.tracing import Tracer


class OptimizerFootprint(NamedTuple):
    """The bytes that the optimizers need on one rank."""

    state: float  # held all the time
    in_step: float  # held during a step only: an owner's full weights and gradients, and the staging buffers
    traffic: float  # exchanged between the shards and the owners in each step


def optimizer_footprint(
    grouping: Grouping, declared: str, group_size: int, ranks: int, share_of: Callable[[ParamInfo], float]
) -> OptimizerFootprint:
    """Estimate what the optimizers need on one rank.

    Args:
        grouping: The planned optimizers.
        declared: The value of `trainer.optimizer_kind`.
        group_size: The number of ranks over which one copy of the model is sharded.
        ranks: The number of ranks in the job.
        share_of: Gives the fraction of a parameter that lies in a rank's shard.
    """
    owners = Owners(ranks)
    sharded_state = moved_bytes = 0.0
    owned_state, step_copies = [0] * ranks, [0] * ranks
    for plan in grouping.plans:
        params = [param for group in plan.groups for param in group.trainable]
        if not params:
            continue
        parameters = {param.name: nn.Parameter(torch.empty(param.shape, device="meta")) for param in params}
        builder = OptimizerBuilder(plan, parameters)
        with Tracer(placeholder_value=1.0):
            optimizer = builder.build()
        groups = builder.groups_by_name(optimizer)
        state_bytes = _state_bytes(optimizer, parameters)
        kind_of = {name: kinds.kind_of(optimizer, group, declared) for name, group in groups.items()}
        if group_size > 1 and OptimizerKind.CLOSURE in kind_of.values():
            owners.assign_to_main(params)
        elif group_size > 1:
            moved = [param for param in params if kind_of.get(param.name) not in (None, OptimizerKind.ELEMENTWISE)]
            owners.assign(bundles(moved, optimizer, groups, OptimizerKind.UNKNOWN in kind_of.values()))
        for param in params:
            if (owner := owners.of.get(param.index)) is None:
                sharded_state += state_bytes[param.name] * share_of(param)
                continue
            full_bytes = 4 * param.shape.numel()
            # During a step, the owner has the full weight and the full gradient. It frees both afterwards, except that
            # it keeps the weight for an optimizer that `kinds` does not list.
            kept_bytes = 0 if kinds.is_known(optimizer) else full_bytes
            owned_state[owner] += state_bytes[param.name] + kept_bytes
            step_copies[owner] += 2 * full_bytes - kept_bytes
            moved_bytes += full_bytes
    copies = max(step_copies)
    staging = 2 * min(copies, max(4 * ROUND_ELEMENTS, copies // 2))
    traffic = moved_bytes * (2 / ranks + 1 / group_size)
    return OptimizerFootprint(sharded_state + max(owned_state), copies + staging, traffic)


def _state_bytes(optimizer: Any, parameters: dict[str, nn.Parameter]) -> dict[str, int]:
    """Return the bytes of each parameter's state, by the parameter's name.

    The sizes are measured after one step. To save time, only one parameter of each shape in each group takes part in
    that step.

    An optimizer that cannot step on meta tensors is assumed to keep two fp32 moments, as Adam does.
    """
    examples: dict[Any, Tensor] = {}
    for group in optimizer.param_groups:
        examples |= {(id(group), parameter.shape): parameter for parameter in group["params"]}
        if group.get("fused"):
            group["fused"] = None  # Fused kernels refuse the meta device.
    for parameter in examples.values():
        parameter.grad = torch.empty_like(parameter)
    sizes: dict[int, int] = {}
    with contextlib.suppress(Exception):
        with Tracer(placeholder_value=1.0), torch.no_grad():
            if hasattr(optimizer, "train"):
                optimizer.train()
            optimizer.step()
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                leaves = tree_leaves(optimizer.state.get(examples[id(group), parameter.shape]))
                sizes[id(parameter)] = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim())
    return {name: sizes.get(id(parameter), 8 * parameter.numel()) for name, parameter in parameters.items()}
