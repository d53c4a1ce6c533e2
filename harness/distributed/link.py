"""The pipe between a rank and its supervisor, which is the parent process that started the rank and watches it.

Heartbeats go through this pipe, and so put no load on the job's TCPStore.
"""

import pickle
import threading
from collections.abc import Iterator
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Any


class Message(Enum):
    """The kinds of message. Each comment says which value goes with the message."""

    # From the rank.
    HEARTBEAT = auto()  # a RankStatus
    SIGNAL = auto()  # the number of a stop signal that the rank received
    HELD = auto()  # after a stop signal, the number of stop points that the rank has passed; see stopping.py
    FAILURE = auto()  # the rank's error
    SECONDARY_FAILURE = auto()  # the rank's error, if the error says only that another rank went away
    RESULT = auto()  # what the job's function returned, pickled
    # From the supervisor.
    START = auto()  # no value; all ranks have been started, and may connect to the store
    NOTICES = auto()  # news of a stop signal, a stop point or a barrier, as a `Notices` of watchdog/notices.py
    EXIT = auto()  # no value; the job has failed


class Link:
    """Wraps `connection`, which is one end of the pipe. Any thread may send, but only one thread may receive."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._send_lock = threading.Lock()

    def send(self, message: Message, value: Any = None) -> None:
        """Send a `message` with its `value`. Raises OSError if the other end is gone."""
        with self._send_lock:
            # `connection.send` would move tensors into shared memory, which needs the sender to stay alive.
            self.connection.send_bytes(pickle.dumps((message, value)))

    def receive(self) -> Iterator[tuple[Message, Any]]:
        """Yield the messages that have arrived. Raises EOFError or OSError if the other end is gone."""
        while self.connection.poll():
            yield self.connection.recv()
