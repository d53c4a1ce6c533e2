"""Exchanges short messages between the ranks of one machine, through named pipes.

Pipes are faster than gloo or the store, where each message has to wake other threads or processes on its way.
"""

import contextlib
import itertools
import os
from collections.abc import Callable
from io import BufferedReader, FileIO
from tempfile import TemporaryDirectory
from typing import Any

from harness.liveness import waits_for_ranks

# The length of the longest message. A rank is at most one exchange ahead of any other rank, so a pipe holds at most two
# unread messages. Two messages and their 2-byte headers fit in the smallest pipe buffer, which has 4096 bytes. So no
# write ever blocks.
MAX_BYTES = 2046
_MAX_RANKS = 16  # a rank holds two file descriptors for each other rank


class Pipes:
    """The pipes between one `rank` and its peers, which are the others of the `size` ranks.

    The pipes are files in `folder`.
    """

    def __init__(self, folder: str, rank: int, size: int) -> None:
        self._rank = rank
        peers = [peer for peer in range(size) if peer != rank]
        # Each pipe is opened for both reading and writing. Then opening does not wait for the other end, and no call
        # fails when the other end is gone. So a rank whose peer has died just waits, and the only error that the user
        # sees is the report of the peer's death.
        self._outgoing = [FileIO(f"{folder}/{rank}-{peer}", "r+") for peer in peers]
        self._incoming = [BufferedReader(FileIO(f"{folder}/{peer}-{rank}", "r+")) for peer in peers]
        self._pending: list[bytes] | None = None  # the list that `begin` has returned, until it is filled

    def exchange(self, message: bytes) -> list[bytes]:
        """Collective. Send `message`, and return every rank's message in rank order."""
        messages = self.begin(message)
        self.finish()
        return messages

    def begin(self, message: bytes) -> list[bytes]:
        """Collective. Send `message` without waiting, and return a list that `finish` fills with all messages."""
        self.finish()
        for pipe in self._outgoing:
            pipe.write(len(message).to_bytes(2, "little") + message)
        self._pending = messages = [message]
        return messages

    @waits_for_ranks
    def finish(self) -> None:
        """Wait for the peers' messages of the exchange that `begin` started, if one is pending."""
        messages, self._pending = self._pending, None
        if messages is not None:
            sent = messages.pop()
            # A comprehension would run in a frame of its own, and the watchdog looks for the `waits_for_ranks` mark
            # only on the innermost frame.
            for reader in self._incoming:
                messages.append(reader.read(int.from_bytes(reader.read(2), "little")))
            messages.insert(self._rank, sent)


def connect(rank: int, size: int, gather: Callable[[Any], list[Any]]) -> Pipes | None:
    """Collective. Make pipes between `size` ranks, among which the caller has the number `rank`.

    `gather` must return every rank's value on every rank. The result is None for one rank, for more than `_MAX_RANKS`
    ranks, or if the ranks do not all see the same temporary folder.
    """
    if not 1 < size <= _MAX_RANKS:
        return None
    folder = pipes = None
    with contextlib.ExitStack() as stack:  # open pipes keep working once their folder is removed
        if rank == 0:
            with contextlib.suppress(OSError):
                folder = stack.enter_context(TemporaryDirectory(prefix="fsdp-harness-", ignore_cleanup_errors=True))
                for sender, receiver in itertools.permutations(range(size), 2):
                    os.mkfifo(f"{folder}/{sender}-{receiver}", 0o600)
        folder = gather(folder)[0]
        with contextlib.suppress(OSError):
            pipes = Pipes(folder, rank, size) if folder else None
        return pipes if all(gather(pipes is not None)) else None
