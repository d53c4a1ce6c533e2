"""What a loss can see of the step that it is part of: `harness.all_gather` and `harness.current_step`."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness import pulse
from harness.distributed.watchdog.stacks import users_line
from harness.errors import Refusal


@dataclass
class Share:
    """This rank's part of one pass over a batch, and what the user's code has done in it."""

    is_padding: bool = False  # its samples are stand-ins, which no other rank may see
    alone: int = 0  # if not 0, no collective call is made, and this many ranks are taken to have the same samples
    is_swapped: bool = False  # whether ranks 0 and 1 run each other's samples
    gathered_at: str = ""  # the line of the first `all_gather`
    own_call_at: str = ""  # the line of the first collective call that the user's code makes by itself
    own_gather_at: str = ""  # the same for an all-gather
    synced: list[str] = field(default_factory=list)  # the BatchNorm layers that have used all ranks' samples

    @property
    def spans_ranks(self) -> bool:
        """Whether the result depends on the other ranks' samples."""
        return bool(self.gathered_at or self.synced)


_share: Share | None = None


@contextmanager
def running(share: Share) -> Iterator[Share]:
    """Make this the current share inside the block."""
    global _share
    outer, _share = _share, share
    try:
        yield share
    finally:
        _share = outer


def current_step() -> int:
    """The step that is being made, counted from 1; in validation, the last one that was made."""
    return pulse.read().step


@torch.compiler.disable
def all_gather(tensor: Tensor) -> Tensor:
    """Collective. All ranks' rows, in the order of the global batch, with gradients.

    Ranks may have any numbers of rows. A rank that has no samples of its own in this batch adds none.
    """
    if not isinstance(tensor, Tensor) or not tensor.dim():
        what = "a tensor with no dimensions" if isinstance(tensor, Tensor) else f"a {type(tensor).__name__}"
        raise Refusal(f"harness.all_gather was given {what}, at {users_line()}", "Give it a tensor of rows.")
    share = _share or Share()
    share.gathered_at = share.gathered_at or users_line()
    if share.alone > 1:
        return torch.cat([tensor] * share.alone)
    if share.alone or not dist.is_initialized() or dist.get_world_size() == 1:
        return tensor
    own = tensor[:0] if share.is_padding else tensor
    form = zlib.crc32(repr((tensor.shape[1:], tensor.dtype)).encode())
    device = torch.device("cuda") if "nccl" in dist.get_backend() else torch.device("cpu")
    facts = torch.tensor([len(own), form, tensor.requires_grad and torch.is_grad_enabled()], device=device)
    counts, forms, differentiable = stacked(facts).T.tolist()
    if len(set(forms)) > 1:
        raise Refusal(
            f"ranks give harness.all_gather rows of different shapes or types, at {users_line()}",
            "Only their number may differ. Pad or pool the other dimensions first.",
        )
    if any(differentiable) and not own.requires_grad:  # this rank must make the call of the backward too
        own = own.detach().requires_grad_(True)
    padded = torch.cat([own, own.new_zeros(max(counts) - len(own), *own.shape[1:])]).to(device)
    pieces = [piece[:count] for piece, count in zip(stacked(padded), counts, strict=True)]
    if share.is_swapped:
        pieces[:2] = pieces[1::-1]
    return torch.cat(pieces).to(tensor.device)


def stacked(tensor: Tensor) -> Tensor:
    """Collective. All ranks' tensors of one shape, along a new first dimension, with gradients."""
    return _Stacked.apply(tensor)  # type: ignore[no-untyped-call]


class _Stacked(torch.autograd.Function):
    """Every rank's loss may depend on this rank's tensor, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        result = tensor.new_empty(dist.get_world_size(), *tensor.shape)
        if tensor.numel():  # as bytes, since the backends lack some types
            own = tensor.contiguous().view(-1).view(torch.uint8)
            dist.all_gather(list(result.view(len(result), -1).view(torch.uint8)), own)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _OwnSum.apply(gradient)  # type: ignore[no-untyped-call]


class _OwnSum(torch.autograd.Function):
    """The transpose of `_Stacked`, so that both can be differentiated any number of times."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.to(torch.promote_types(tensor.dtype, torch.float32), copy=True).contiguous()
        if total.numel():
            dist.all_reduce(total)
        return total[dist.get_rank()].to(tensor.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return stacked(gradient)
