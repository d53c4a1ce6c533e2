"""The pipe between a rank and its supervisor. Heartbeats go through it, and so put no load on the store."""

import pickle
import threading
from collections.abc import Iterator
from enum import Enum, auto
from multiprocessing.connection import Connection
from typing import Any


class Message(Enum):
    """The kinds of message, each with the value that it carries."""

    # From the rank.
    BEAT = auto()  # a Beat
    SIGNAL = auto()  # the number of a stop signal that it received
    HELD = auto()  # how many stop points it has passed
    FAILURE = auto()  # its error
    ECHO = auto()  # its error, which says only that another rank went away
    RESULT = auto()  # what the job's function returned, pickled
    # From the supervisor.
    START = auto()  # none; all ranks have been started
    HOLD = auto()  # the number of the signal that stops the job
    STOP_AT = auto()  # the agreed stop point
    BARRIER = auto()  # the latest notices.Barrier
    LEAVE = auto()  # none; the job has failed


class Link:
    """One end of the pipe. Any thread may send; one receives."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._sending = threading.Lock()

    def send(self, message: Message, value: Any = None) -> None:
        """Raises OSError if the other end is gone."""
        content = pickle.dumps((message, value))
        with self._sending:
            self.connection.send_bytes(content)

    def receive_one(self) -> tuple[Message, Any]:
        """Wait for a message. Raises EOFError or OSError if the other end is gone."""
        return pickle.loads(self.connection.recv_bytes())

    def receive(self) -> Iterator[tuple[Message, Any]]:
        """The messages that have arrived."""
        while self.connection.poll():
            yield self.receive_one()
