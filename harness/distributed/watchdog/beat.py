"""What a rank says about itself a few times a second."""

from dataclasses import dataclass

INTERVAL_S = 0.25  # between a rank's heartbeats, and between a supervisor's looks at the store


@dataclass(frozen=True)
class Beat:
    """One heartbeat."""

    serial: int  # differs from that of the beat before
    host: str
    step: int
    phase: str
    idle_s: float  # since the rank last made progress
    waiting: bool  # for other ranks, as far as it can tell
    place: str  # its line of code, once it is idle
    gpu_hangs: bool = False  # its GPU has work left, and none of it is a collective call that has begun
    samples: int = 0  # how often the rank was looked at during recent steps
    wait_share: float = 0.0  # in what share of those it was in a collective call
    gpu_marks: int | None = None  # how many marks its GPU has passed, if that has work left and the rank is overdue
