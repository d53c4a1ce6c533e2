"""All-gather and reduce-scatter for CPU ranks, and keeping gloo's threads out of their way.

gloo's own all-gather stages its result in a second buffer, and its reduce-scatter is a full all-reduce. Here each
piece goes straight to the rank that wants it: through shared memory on one machine, and otherwise as a gloo send.
Both ways add in the same order, and so give the same bits.
"""

import contextlib
import mmap
import os
import uuid
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from harness.compat import local_pipes
from harness.pulse import waits_for_ranks

_TAG = 0x5A4D  # apart from any sends of the user's own
_SHARED_FOLDER = Path("/dev/shm")
_SLOT_BYTES = 2**22


def all_gather(output: Tensor, piece: Tensor, group: Any = None) -> None:
    """Collective. Fill the flat `output` with every rank's `piece`."""
    group = group or dist.group.WORLD
    slots, piece = output.data.view(group.size(), -1), piece.data.view(1, -1)  # .data: autograd has views of `output`
    if slots[group.rank()].data_ptr() != piece.data_ptr():
        slots[group.rank()].copy_(piece[0])
    if mailbox := _mailbox(group):
        for span, received in mailbox.exchange(piece):
            for peer, values in received.items():
                slots[peer, span].copy_(values)
    else:
        _send(group, piece.expand_as(slots), slots)


def reduce_scatter(output: Tensor, full: Tensor, group: Any = None) -> None:
    """Collective. Put the sum over ranks of this rank's part of `full` in `output`."""
    group = group or dist.group.WORLD
    parts, output = full.view(group.size(), -1), output.view(-1)
    if mailbox := _mailbox(group):
        rounds: Any = mailbox.exchange(parts)
    else:
        _send(group, parts, received := {peer: torch.empty_like(output) for peer in _peers(group)})
        rounds = [(slice(None), received)]
    for span, received in rounds:
        total = parts[group.rank(), span]
        for values in received.values():
            total = torch.add(total, values, out=output[span])
        if not received:
            output.copy_(total)


def all_reduce(values: Tensor) -> None:
    """Collective. Replace the flat `values` with their sum over all ranks."""
    ranks = dist.get_world_size()
    even, rest = values.split([len(values) - len(values) % ranks, len(values) % ranks])
    if len(even):
        own = even.view(ranks, -1)[dist.get_rank()]
        reduce_scatter(own, even)
        all_gather(even, own)
    if len(rest):
        dist.all_reduce(rest)


def calm_threads() -> None:
    """gloo's socket thread spins on a lock. If it preempts the lock's holder, a message takes a whole time slice."""
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            if "gloo" in (task / "comm").read_text():
                os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))


def _peers(group: Any) -> list[int]:
    return [(group.rank() + shift) % group.size() for shift in range(1, group.size())]


@waits_for_ranks
def _send(group: Any, outgoing: Any, incoming: Any) -> None:
    pending = [group.recv([incoming[peer]], peer, _TAG) for peer in _peers(group)]
    for work in pending + [group.send([outgoing[peer]], peer, _TAG) for peer in _peers(group)]:
        work.wait()


class _Mailbox:
    """Shared memory with two slots for each rank, which it fills in alternate rounds.

    In a round, a rank fills its slot, sends a one-word message to every peer, waits for theirs, and reads their slots.
    It fills the same slot again two rounds later. By then it has had every peer's message of the round between, and
    a peer sends that only after it has finished reading the earlier round. So no slot is overwritten while it is read.
    """

    def __init__(self, group: Any, memory: mmap.mmap, pipes: local_pipes.Pipes | None) -> None:
        self._group, self._pipes, self._turn = group, pipes, 0
        self._slots = torch.frombuffer(memory, dtype=torch.uint8).view(2, group.size(), _SLOT_BYTES)
        self._words = torch.zeros(2, group.size(), 1)

    def exchange(self, rows: Tensor) -> Iterator[tuple[slice, dict[int, Tensor]]]:
        """`rows` has one row for all peers, or one for each rank. Yields what the peers sent, a stretch at a time."""
        own, peers = self._group.rank(), _peers(self._group)
        width = _SLOT_BYTES // rows.element_size() // len(rows)
        for start in range(0, rows.shape[1], width):
            span, count = slice(start, start + width), min(width, rows.shape[1] - start)
            self._turn = 1 - self._turn
            slots = self._slots[self._turn].view(rows.dtype)[:, : len(rows) * count].unflatten(1, (len(rows), count))
            for row in peers if len(rows) > 1 else [0]:
                slots[own, row].copy_(rows[row, span])
            self._pipes.exchange(b"") if self._pipes else _send(self._group, self._words[0], self._words[1])
            yield span, {peer: slots[peer, own if len(rows) > 1 else 0] for peer in peers}


@cache
def _mailbox(group: Any) -> _Mailbox | None:
    """Collective, the first time. None unless all of the group's ranks can map one file."""
    if group.size() == 1:
        return None
    calm_threads()
    name = _gather(group, uuid.uuid4().hex)[0]
    path, size, memory = _SHARED_FOLDER / f"fsdp-harness-{name}", 2 * group.size() * _SLOT_BYTES, None
    with (
        contextlib.suppress(OSError),
        open(path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
    ):
        os.posix_fallocate(file.fileno(), 0, size)  # a full /dev/shm must show now, not as SIGBUS later
        memory = mmap.mmap(file.fileno(), size)
        memory[group.rank()] = 1
    dist.barrier(group)
    is_shared = all(_gather(group, memory is not None and all(memory[: group.size()])))
    with contextlib.suppress(OSError):
        path.unlink()
    if memory is None or not is_shared:
        return None
    return _Mailbox(group, memory, local_pipes.connect(group.rank(), group.size(), partial(_gather, group)))


def _gather(group: Any, value: Any) -> list[Any]:
    values: list[Any] = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values
