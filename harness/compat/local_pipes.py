"""Short messages between the ranks of one machine, through named pipes.

A message through gloo or the store wakes other threads or processes on its way, which takes longer.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from io import BufferedReader, FileIO
from typing import Any

from harness.pulse import waits_for_ranks

# A rank is at most one message ahead of a peer, and the smallest pipe holds two of these. So no write ever blocks.
LONGEST_MESSAGE = 2046
_MOST_RANKS = 16  # each holds two descriptors for every peer

Gather = Callable[[Any], list[Any]]  # every rank's value, on every rank


class Pipes:
    """A pipe from each rank to each other one."""

    def __init__(self, folder: str, rank: int, size: int) -> None:
        # Opened for reading and writing, a pipe neither waits for its other end nor fails when that is gone. A rank
        # whose peer has died waits, as it would for the store, and the supervisor names the dead one.
        self._rank, peers = rank, [peer for peer in range(size) if peer != rank]
        self._outgoing = [FileIO(f"{folder}/{rank}-{peer}", "r+") for peer in peers]
        self._incoming = [BufferedReader(FileIO(f"{folder}/{peer}-{rank}", "r+")) for peer in peers]
        self._unanswered: list[bytes] | None = None  # the list that `begin` has returned, until it is filled

    def exchange(self, message: bytes) -> list[bytes]:
        """Collective. Every rank's message, in the order of the ranks."""
        messages = self.begin(message)
        self.finish()
        return messages

    def begin(self, message: bytes) -> list[bytes]:
        """Collective. Send the message without waiting. The list holds every rank's message after `finish`."""
        self.finish()
        for pipe in self._outgoing:
            pipe.write(len(message).to_bytes(2, "little") + message)
        self._unanswered = messages = [message]
        return messages

    @waits_for_ranks
    def finish(self) -> None:
        """Wait for the peers' messages of the exchange that has begun, if there is one."""
        messages, self._unanswered = self._unanswered, None
        if messages is not None:
            own = messages.pop()
            for reader in self._incoming:  # a comprehension would be a frame that is not marked as waiting
                messages.append(reader.read(int.from_bytes(reader.read(2), "little")))
            messages.insert(self._rank, own)


def connect(rank: int, size: int, gather: Gather) -> Pipes | None:
    """Collective. None for one rank or very many, and unless all ranks see one temporary folder."""
    if not 1 < size <= _MOST_RANKS:
        return None
    own = pipes = None
    try:
        with contextlib.suppress(OSError):
            if rank == 0:
                own = tempfile.mkdtemp(prefix="fsdp-harness-")
                for name in (f"{one}-{other}" for one in range(size) for other in range(size) if one != other):
                    os.mkfifo(f"{own}/{name}", 0o600)
        folder = gather(own)[0]
        with contextlib.suppress(OSError):
            pipes = Pipes(folder, rank, size) if folder else None
        return pipes if all(gather(pipes is not None)) else None
    finally:
        if own:
            shutil.rmtree(own, ignore_errors=True)
