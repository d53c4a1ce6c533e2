"""All-gather and reduce-scatter for CPU ranks, as direct sends between them.

gloo's own all-gather stages its result in a second buffer, and its reduce-scatter is a full all-reduce. Sending each
piece straight to its place moves the least data, and summing in rank order is deterministic.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_TAG = 0x5A4D  # apart from any sends of the user's own


def all_gather(output: Tensor, piece: Tensor, group: Any = None) -> None:
    """Collective. Fill the flat `output` with every rank's `piece`."""
    group = group or dist.group.WORLD
    slots = output.view(group.size(), -1)
    piece = piece.view(-1)
    pending = _exchange(group, [piece] * group.size(), list(slots))
    if slots[group.rank()].data_ptr() != piece.data_ptr():
        slots[group.rank()].data.copy_(piece)  # .data: autograd has saved views of `output`, whose values stay the same
    for work in pending:
        work.wait()


def reduce_scatter(output: Tensor, full: Tensor, group: Any = None) -> None:
    """Collective. Put the sum over ranks of this rank's part of `full` in `output`."""
    group = group or dist.group.WORLD
    parts = list(full.view(group.size(), -1))
    output = output.view(-1)
    peers = [peer for peer in range(group.size()) if peer != group.rank()]
    if not peers:
        output.copy_(parts[0])
        return
    received = {peer: output if peer == peers[0] else torch.empty_like(output) for peer in peers}
    for work in _exchange(group, parts, received):
        work.wait()
    output += parts[group.rank()]
    for peer in peers[1:]:
        output += received[peer]


def _exchange(group: Any, outgoing: Any, incoming: Any) -> list[Any]:
    peers = [(group.rank() + shift) % group.size() for shift in range(1, group.size())]
    pending = [group.recv([incoming[peer]], peer, _TAG) for peer in peers]
    return pending + [group.send([outgoing[peer]], peer, _TAG) for peer in peers]
