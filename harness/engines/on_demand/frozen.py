"""Sharding for units that never train, such as those of a teacher and of LoRA's base.

A *unit* is a module whose parameters are unsharded together. A *teacher* is a frozen module that the loss uses, and
*LoRA's base* is the frozen, pretrained part of a model that trains with LoRA.

The FSDP libraries keep fp32 shards and reduce gradients, and frozen units need neither. So the harness shards and
unshards these units itself, in any dtype and with any division among the ranks. The division matters for a teacher that
is the model's moving average: to update the average locally, a rank must hold the same elements of both modules.
"""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from harness.compat.torch_names import all_gather_single, foreach_copy_
from harness.distributed.cpu import shared_memory
from harness.engines.layout import ParamInfo
from harness.engines.on_demand.unsharding import Backend
from harness.engines.shards import FlatBuffer, ParamSlice, aligned, aligned_offsets, slices_of_flat


class FrozenUnit(Backend):
    """The shard of one frozen unit, which is unsharded into one flat tensor without any library.

    Args:
        slices: The range of each parameter that this rank holds. Each slice's `offset` is ignored, since this class
            lays out the shard itself.
        shard_like: An empty tensor with the dtype and device for the shard.
        full_like: An empty tensor with the dtype and device for the unsharded values.
        group: The process group over which the unit is sharded.
        ranges: What every rank of `group` holds. `ranges[rank][i]` is the (start, length) of that rank's elements of
            the i-th parameter, flattened.
        copy_stream: The stream on which an offloaded shard is copied from pinned memory to the GPU, or None.

    Attributes:
        buffer: This rank's shard, which is zero at first.
        offsets: Where each parameter starts in the unsharded tensor.
    """

    def __init__(
        self,
        slices: list[ParamSlice],
        shard_like: Tensor,
        full_like: Tensor,
        group: Any,
        ranges: list[list[tuple[int, int]]],
        copy_stream: torch.cuda.Stream | None,
    ) -> None:
        self._group, self._copy_stream = group, copy_stream
        *self.offsets, full_length = aligned_offsets(part.param.shape.numel() for part in slices)
        # An all-gather needs inputs of one length, so every shard is padded to the longest.
        shard_length = max(aligned_offsets(length for _, length in of_rank)[-1] for of_rank in ranges)
        self._shard = shard_like.new_zeros(shard_length, pin_memory=copy_stream is not None)
        pairs = zip(slices, aligned_offsets(part.length for part in slices), strict=False)
        self.buffer = FlatBuffer(self._shard, [replace(part, offset=offset) for part, offset in pairs], lambda: None)
        is_converted = (shard_like.dtype, shard_like.device) != (full_like.dtype, full_like.device)
        self._shard_is_full = len(ranges) == 1 and not is_converted
        self._full = self._shard if self._shard_is_full else full_like.new_empty(full_length)
        self._copies = _plan_copies(self.offsets, ranges, shard_length)
        self._in_flight: tuple[Tensor, Any] | None = None  # the all-gather's output, and its work handle
        self.reshard(None)

    def start_unshard(self, _param_group: Any) -> None:
        """Collective. Start the all-gather, which on CUDA overlaps with the current stream."""
        if self._shard_is_full:
            return
        with torch.cuda.stream(self._copy_stream) if self._copy_stream else nullcontext():
            shard = self._shard.to(self._full.device, non_blocking=True).to(self._full.dtype)
            ranks, work = self._group.size(), None
            gathered = shard.new_empty(ranks * len(shard)) if ranks > 1 else shard
            if ranks > 1 and shard.is_cpu:
                shared_memory.all_gather(gathered, shard, self._group)
            elif ranks > 1:
                # With a copy stream the call is synchronous, so that the stream cannot reuse the memory of `shard`
                # before the all-gather has ended. Only the copy stream waits for the call.
                work = all_gather_single(gathered, shard, self._group, async_op=not self._copy_stream)
        self._in_flight = gathered, work

    def finish_unshard(self, _param_group: Any) -> list[Tensor]:
        """Wait for the all-gather, copy the ranks' shards to their places, and return the one flat tensor."""
        if self._in_flight is not None:
            gathered, work = self._in_flight
            self._in_flight = None
            if work is not None:
                work.wait()
            if self._copy_stream:
                torch.cuda.current_stream().wait_stream(self._copy_stream)
                gathered.record_stream(torch.cuda.current_stream())
            self._full.untyped_storage().resize_(self._full.nbytes)
            sources = [gathered.narrow(0, source, length) for _, source, length in self._copies]
            foreach_copy_([self._full.narrow(0, target, length) for target, _, length in self._copies], sources)
        return [self._full]

    def reshard(self, _param_group: Any) -> None:
        """Free the storage of the flat tensor, unless that tensor is the shard itself."""
        if not self._shard_is_full:
            self._full.untyped_storage().resize_(0)

    def unshard_outputs(self, _param_group: Any) -> list[Tensor]:
        """Return the one flat tensor."""
        return [self._full]


def even_slices(params: list[ParamInfo], rank: int, ranks: int) -> list[ParamSlice]:
    """Return the slices that `rank` gets if `params` are concatenated, and cut into `ranks` equal parts."""
    count = -(-sum(param.shape.numel() for param in params) // ranks)
    return slices_of_flat(params, rank * count, count)


def _plan_copies(
    offsets: list[int], ranges: list[list[tuple[int, int]]], shard_length: int
) -> list[tuple[int, int, int]]:
    """Return the copies to make from the all-gather's output to the flat tensor.

    Each copy is (start in the flat tensor, start in the all-gather's output, length). Copies that are adjacent in
    both tensors are joined into one.
    """
    copies: list[tuple[int, int, int]] = []
    for rank, of_rank in enumerate(ranges):
        source = rank * shard_length
        for offset, (start, length) in zip(offsets, of_rank, strict=True):
            last_target, last_source, last_length = copies[-1] if copies else (-1, -1, 0)
            if (last_target + last_length, last_source + last_length) == (offset + start, source):
                copies[-1] = (last_target, last_source, last_length + length)
            elif length:
                copies.append((offset + start, source, length))
            source += aligned(length)
    return copies
