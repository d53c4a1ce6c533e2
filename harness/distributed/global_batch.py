"""Lets a loss see the global batch and the step: `harness.all_gather` and `harness.current_step`.

The harness runs the user's loss and metrics under a `MicroBatchContext`. The context tells the two functions whether
this rank's samples are real or padding. It also records which of the two functions the user's code has called.
"""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness import liveness
from harness.distributed.watchdog.stacks import users_line
from harness.errors import Refusal


@dataclass
class MicroBatchContext:
    """How this rank runs one micro-batch, and a record of what the user's code did in it.

    Attributes:
        is_padding: The rank has no real samples in this micro-batch. It runs on stand-in samples only to make the same
            collective calls as the other ranks, so `all_gather` leaves out its rows.
        is_duplicate: Under tensor or context parallelism, another rank has the same samples. That other rank
            contributes the rows to `all_gather`, and this rank contributes none.
        simulated_ranks: If not 0, the number of ranks to simulate. No collective call is then made, and `all_gather`
            returns that many copies of this rank's rows.
        is_swapped: A diagnostic check has given ranks 0 and 1 each other's samples. `all_gather` then swaps their rows
            back into the order of the global batch.
        step_override: If not 0, the number that `current_step` returns in place of the real step.
        gathered_at: The user's line that first called `all_gather`.
        user_collective_at: The user's line that first made a collective call through torch.distributed.
        user_gather_at: The user's line that first made an all-gather through torch.distributed.
        reads_step: Whether the user's code has called `current_step`.
        synced_layers: The names of the BatchNorm layers that have used all ranks' samples, in the order of their calls.
    """

    is_padding: bool = False
    is_duplicate: bool = False
    simulated_ranks: int = 0
    is_swapped: bool = False
    step_override: int = 0
    gathered_at: str = ""
    user_collective_at: str = ""
    user_gather_at: str = ""
    reads_step: bool = False
    synced_layers: list[str] = field(default_factory=list)

    @property
    def spans_ranks(self) -> bool:
        """Whether the micro-batch's result depends on the other ranks' samples."""
        return bool(self.gathered_at or self.synced_layers)


_current: MicroBatchContext | None = None


@contextmanager
def micro_batch_context(context: MicroBatchContext) -> Iterator[MicroBatchContext]:
    """Make `context` the current micro-batch context inside the block."""
    global _current
    outer, _current = _current, context
    try:
        yield context
    finally:
        _current = outer


def current_step() -> int:
    """Return the number of the step that is being made, counted from 1. In validation, return the last step made."""
    context = _current or MicroBatchContext()
    context.reads_step = True
    return context.step_override or liveness.read().step


@torch.compiler.disable
def all_gather(tensor: Tensor) -> Tensor:
    """Collective. Return all ranks' rows of `tensor`, in the order of the global batch. The call is differentiable.

    Ranks may have different numbers of rows. A rank that has no real samples in this batch contributes no rows.

    Raises:
        Refusal: `tensor` is not a tensor with at least one dimension, or the ranks' rows differ in shape or type.
    """
    if not isinstance(tensor, Tensor) or not tensor.dim():
        what = "a tensor with no dimensions" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
        raise Refusal(f"harness.all_gather was given {what}, at {users_line()}", "Give it a tensor of rows.")
    context = _current or MicroBatchContext()
    context.gathered_at = context.gathered_at or users_line()
    if context.simulated_ranks > 1:
        return torch.cat([tensor] * context.simulated_ranks)
    if context.simulated_ranks or not dist.is_initialized() or dist.get_world_size() == 1:
        return tensor
    local = tensor[:0] if context.is_padding or context.is_duplicate else tensor
    layout = zlib.crc32(repr((tensor.shape[1:], tensor.dtype)).encode())
    device = torch.device("cuda") if "nccl" in dist.get_backend() else torch.device("cpu")
    facts = torch.tensor([len(local), layout, tensor.requires_grad and torch.is_grad_enabled()], device=device)
    counts, layouts, differentiable = stacked(facts).T.tolist()
    if len(set(layouts)) > 1:
        raise Refusal(
            f"ranks give harness.all_gather rows of different shapes or types, at {users_line()}",
            "Only the number of rows may differ. Pad or pool the other dimensions first.",
        )
    # If any rank's rows require a gradient, the backward makes an all-reduce, which every rank must join.
    if any(differentiable) and not local.requires_grad:
        local = local.detach().requires_grad_(True)
    padded = torch.cat([local, local.new_zeros(max(counts) - len(local), *local.shape[1:])]).to(device)
    pieces = [piece[:count] for piece, count in zip(stacked(padded), counts, strict=True)]
    if context.is_swapped:
        pieces[:2] = pieces[1::-1]
    return torch.cat(pieces).to(tensor.device)


def stacked(tensor: Tensor) -> Tensor:
    """Collective. Stack all ranks' `tensor` along a new first dimension.

    The tensor must have the same shape on every rank. The call is differentiable.
    """
    return _AllGather.apply(tensor)  # type: ignore[no-untyped-call]


class _AllGather(torch.autograd.Function):
    """Stacks all ranks' tensors. Every rank's loss may depend on this rank's tensor, so backward sums over ranks."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        result = tensor.new_empty(dist.get_world_size(), *tensor.shape)
        if tensor.numel():  # gather the tensor as bytes, since the backends lack some types
            local = tensor.contiguous().view(-1).view(torch.uint8)
            dist.all_gather(list(result.view(len(result), -1).view(torch.uint8)), local)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _ReduceScatter.apply(gradient)  # type: ignore[no-untyped-call]


class _ReduceScatter(torch.autograd.Function):
    """The transpose of `_AllGather`. Each is the other's backward, so both can be differentiated repeatedly."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True).contiguous()
        if total.numel():
            dist.all_reduce(total)
        return total[dist.get_rank()].to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return stacked(gradient)
