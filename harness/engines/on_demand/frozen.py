"""Sharded units that never train, such as a teacher's and those of LoRA's base.

The libraries keep fp32 shards and reduce gradients, and these need neither. So the harness holds and gathers them, in
any type, and in whatever ranges it is told: those of a moving average are the ranges that a library gave the model.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from harness.compat import cpu_collectives
from harness.compat.torch_names import all_gather_single, foreach_copy_
from harness.engines.layout import ParamInfo
from harness.engines.shards import FlatBuffer, ParamSlice, aligned, aligned_offsets, slices_of_flat


class FrozenUnit:
    """Collective, within the ranks of `group`. It gathers and frees as an engine does for a library's carrier."""

    def __init__(
        self,
        slices: list[ParamSlice],
        kept: Tensor,
        gathered: Tensor,
        group: Any,
        ranges: list[list[tuple[int, int]]],
        copy_stream: torch.cuda.Stream | None,
    ) -> None:
        """`kept` and `gathered` give a type and a device each. `ranges` has each rank's starts and lengths.

        A shard that is offloaded from a GPU is pinned, and goes there on the `copy_stream`.
        """
        self._copy_stream = copy_stream
        self._params, self._group = [it.param for it in slices], group
        *self._offsets, length = aligned_offsets(param.shape.numel() for param in self._params)
        width = max(aligned_offsets(count for _, count in own)[-1] for own in ranges)
        self._shard = kept.new_zeros(width, pin_memory=copy_stream is not None)
        offsets = aligned_offsets(it.length for it in slices)
        own = [ParamSlice(it.param, it.start, offset, it.length) for it, offset in zip(slices, offsets, strict=False)]
        self.buffer = FlatBuffer(self._shard, own, lambda: None)
        self._is_whole = len(ranges) == 1 and (kept.dtype, kept.device) == (gathered.dtype, gathered.device)
        self._full = self._shard if self._is_whole else gathered.new_empty(length)
        self._moves = _moves(self._offsets, ranges, width)
        self._arriving: tuple[Tensor, Any] | None = None
        self.free(None)

    def start_gather(self, _carrier: Any) -> None:
        """Collective. On CUDA it goes on beside the current stream."""
        if self._is_whole:
            return
        with torch.cuda.stream(self._copy_stream) if self._copy_stream else nullcontext():
            piece = self._shard.to(self._full.device, non_blocking=True).to(self._full.dtype)
            ranks, work = self._group.size(), None
            pieces = piece.new_empty(ranks * len(piece)) if ranks > 1 else piece
            if ranks > 1 and piece.is_cpu:
                cpu_collectives.all_gather(pieces, piece, self._group)
            elif ranks > 1:
                # A blocking call holds up only the copy stream, which must not reuse `piece` before the call has ended.
                work = all_gather_single(pieces, piece, self._group, async_op=not self._copy_stream)
        self._arriving = pieces, work

    def finish_gather(self, _carrier: Any) -> list[Tensor]:
        """One flat tensor."""
        if self._arriving is not None:
            (pieces, work), self._arriving = self._arriving, None
            if work is not None:
                work.wait()
            if self._copy_stream:
                torch.cuda.current_stream().wait_stream(self._copy_stream)
                pieces.record_stream(torch.cuda.current_stream())
            self._full.untyped_storage().resize_(self._full.nbytes)
            sources = [pieces.narrow(0, source, length) for _, source, length in self._moves]
            foreach_copy_([self._full.narrow(0, target, length) for target, _, length in self._moves], sources)
        return [self._full]

    def split(self, _state: Any, buffers: list[Tensor]) -> list[Tensor]:
        """A view of that tensor for each parameter."""
        pairs = zip(self._offsets, self._params, strict=True)
        return [buffers[0].narrow(0, offset, param.shape.numel()).view(param.shape) for offset, param in pairs]

    def free(self, _carrier: Any) -> None:
        """Shrink the gathered tensor's storage."""
        if not self._is_whole:
            self._full.untyped_storage().resize_(0)

    def gather_targets(self, _carrier: Any) -> list[Tensor]:
        """The unit's own tensor on that storage."""
        return [self._full]


def even_slices(params: list[ParamInfo], rank: int, ranks: int) -> list[ParamSlice]:
    """A rank's equal share of the parameters, laid end to end."""
    count = -(-sum(param.shape.numel() for param in params) // ranks)
    return slices_of_flat(params, rank * count, count)


def _moves(offsets: list[int], ranges: list[list[tuple[int, int]]], width: int) -> list[tuple[int, int, int]]:
    """The copies from the ranks' padded shards to the whole: target, source and length. Neighbours are joined."""
    moves: list[tuple[int, int, int]] = []
    for rank, own in enumerate(ranges):
        source = rank * width
        for first, (start, length) in zip(offsets, own, strict=True):
            last_target, last_source, last_length = moves[-1] if moves else (-1, -1, 0)
            if (last_target + last_length, last_source + last_length) == (first + start, source):
                moves[-1] = (last_target, last_source, last_length + length)
            elif length:
                moves.append((first + start, source, length))
            source += aligned(length)
    return moves
