"""All-gather, reduce-scatter and all-reduce for CPU ranks, faster than gloo's own.

gloo is slow for three reasons. Its all-gather stages the result in a second buffer, its reduce-scatter is a full
all-reduce, and loopback TCP is several times slower than a memory copy. In this module, each piece goes straight to the
rank that needs it. The piece travels through shared memory if all ranks of the group are on one machine, and otherwise
as a gloo send. Both transports add the pieces in the same order, so their results are bitwise equal.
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

from harness.distributed.cpu import local_pipes
from harness.liveness import waits_for_ranks

_TAG = 0x5A4D  # keeps these messages apart from the user's own sends
_SHARED_FOLDER = Path("/dev/shm")
_SLOT_BYTES = 2**22


def all_gather(output: Tensor, piece: Tensor, group: Any = None) -> None:
    """Collective. Fill the flat `output` with the `piece` of each rank of `group`, which defaults to all ranks."""
    group = group or dist.group.WORLD
    # Autograd has saved views of `output`. Writing through `.data` leaves their version counter alone.
    slots, piece = output.data.view(group.size(), -1), piece.data.view(1, -1)
    if slots[group.rank()].data_ptr() != piece.data_ptr():
        slots[group.rank()].copy_(piece[0])
    if mailbox := _mailbox(group):
        for span, received in mailbox.exchange(piece):
            for peer, values in received.items():
                slots[peer, span].copy_(values)
    else:
        _send_and_receive(group, piece.expand_as(slots), slots)


def reduce_scatter(output: Tensor, full: Tensor, group: Any = None) -> None:
    """Collective. Sum `full` over `group`, which defaults to all ranks, and put this rank's part in `output`."""
    group = group or dist.group.WORLD
    parts, output = full.view(group.size(), -1), output.view(-1)
    if mailbox := _mailbox(group):
        rounds: Any = mailbox.exchange(parts)
    else:
        received = {peer: torch.empty_like(output) for peer in _peers(group)}
        _send_and_receive(group, parts, received)
        rounds = [(slice(None), received)]
    for span, received in rounds:
        total = parts[group.rank(), span]
        for values in received.values():
            total = torch.add(total, values, out=output[span])
        if not received:  # a group of one rank
            output.copy_(total)


def all_reduce(values: Tensor) -> None:
    """Collective. Replace the flat `values` with their sum over all ranks."""
    ranks = dist.get_world_size()
    even, rest = values.split([len(values) - len(values) % ranks, len(values) % ranks])
    if len(even):
        shard = even.view(ranks, -1)[dist.get_rank()]
        reduce_scatter(shard, even)
        all_gather(even, shard)
    if len(rest):
        dist.all_reduce(rest)


def deprioritise_gloo_threads() -> None:
    """Run gloo's threads under SCHED_BATCH, so that they do not preempt other threads when they wake.

    gloo's socket thread spins on a lock. If the socket thread preempts the thread that holds the lock, the socket
    thread spins for a whole time slice. Under the default scheduling policy, this spinning makes small messages about
    four times slower.
    """
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):
            if "gloo" in (task / "comm").read_text():
                os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))


def _peers(group: Any) -> list[int]:
    """Return the group's other ranks, starting after this rank. `reduce_scatter` adds their pieces in this order."""
    return [(group.rank() + shift) % group.size() for shift in range(1, group.size())]


@waits_for_ranks
def _send_and_receive(group: Any, outgoing: Any, incoming: Any) -> None:
    """Collective. Send `outgoing[peer]` to each peer through gloo, and receive its tensor in `incoming[peer]`."""
    pending = [group.recv([incoming[peer]], peer, _TAG) for peer in _peers(group)]
    for work in pending + [group.send([outgoing[peer]], peer, _TAG) for peer in _peers(group)]:
        work.wait()


class _Mailbox:
    """Shared memory with two slots for each rank, which the rank fills in alternate rounds.

    In a round, a rank fills its slot, signals every peer, waits for the peers' signals, and reads their slots. The
    slot that a rank fills in round N is filled again in round N + 2. By then the rank has every peer's signal of round
    N + 1, which a peer sends only after it has read the slots of round N. So no slot is overwritten while it is read.
    """

    def __init__(self, group: Any, memory: mmap.mmap, pipes: local_pipes.Pipes | None) -> None:
        self._group, self._pipes, self._parity = group, pipes, 0
        self._slots = torch.frombuffer(memory, dtype=torch.uint8).view(2, group.size(), _SLOT_BYTES)
        self._signals = torch.zeros(2, group.size(), 1)  # gloo's send and receive buffers, if there are no pipes

    def exchange(self, rows: Tensor) -> Iterator[tuple[slice, dict[int, Tensor]]]:
        """Collective. Send `rows` to the peers. A single row goes to every peer. Otherwise row N goes to rank N.

        Rows that do not fit in a slot take several rounds. Each round yields a slice of the columns, and the values
        that each peer has sent for those columns. The values are views of the shared memory, so use them before the
        next round.
        """
        rank, peers = self._group.rank(), _peers(self._group)
        rows_to_send, row_to_read = (peers, rank) if len(rows) > 1 else ([0], 0)
        width = _SLOT_BYTES // rows.element_size() // len(rows)
        for start in range(0, rows.shape[1], width):
            span, count = slice(start, start + width), min(width, rows.shape[1] - start)
            self._parity = 1 - self._parity
            slots = self._slots[self._parity].view(rows.dtype)[:, : len(rows) * count].unflatten(1, (len(rows), count))
            for row in rows_to_send:
                slots[rank, row].copy_(rows[row, span])
            if self._pipes:
                self._pipes.exchange(b"")
            else:
                _send_and_receive(self._group, *self._signals)
            yield span, {peer: slots[peer, row_to_read] for peer in peers}


@cache
def _mailbox(group: Any) -> _Mailbox | None:
    """Collective on the first call. Return the group's mailbox, or None if its ranks cannot share memory."""
    if group.size() == 1:
        return None
    deprioritise_gloo_threads()
    path = _SHARED_FOLDER / f"fsdp-harness-{_gather(group, uuid.uuid4().hex)[0]}"
    size = 2 * group.size() * _SLOT_BYTES
    memory = None
    with contextlib.suppress(OSError), open(path, "a+b", opener=partial(os.open, mode=0o600)) as file:
        os.posix_fallocate(file.fileno(), 0, size)  # if /dev/shm is full, raise now and avoid a SIGBUS later
        memory = mmap.mmap(file.fileno(), size)
        memory[group.rank()] = 1  # the memory is shared if every rank sees every rank's byte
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
