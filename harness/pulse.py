"""What this rank is doing. The main thread writes it; the heartbeat thread reads it."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Pulse:
    phase: str = "setup"
    step: int = 0
    beats: int = 0
    stop_signal: int = 0
    saves_on_stop: bool = False  # until there is something to save, a signal ends the job at once
    device_is_busy: Callable[[], bool] = bool  # NCCL calls return at once, so a rank may wait for them on any line
    mirror: Any = None  # shared with the supervisor, which so knows the exact step of a rank that is frozen or dead
    # The latest collective operations, numbered. Healthy ranks all have the same name at the same number.
    events: deque[tuple[int, str]] = field(default_factory=lambda: deque([(0, "start")], maxlen=4096))


PULSE = Pulse()


def heartbeat() -> None:
    """Tell the watchdog that this rank is making progress. Call it inside long computations of your own."""
    PULSE.beats += 1


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Name what the block does. After an exception the name stays, for the report."""
    outer = PULSE.phase
    _enter(name)
    yield
    _enter(outer)


def _enter(name: str) -> None:
    PULSE.phase = name
    heartbeat()
    if PULSE.mirror is not None:
        PULSE.mirror.value = f"step {PULSE.step} ({name})".encode()
