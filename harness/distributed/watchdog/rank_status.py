"""The content of a heartbeat: what a rank reports about itself a few times a second."""

from dataclasses import dataclass

INTERVAL_S = 0.25  # how often a rank sends a heartbeat, and how often a supervisor reads the store


@dataclass(frozen=True)
class RankStatus:
    """One heartbeat.

    Attributes:
        serial: A counter that makes each heartbeat differ from the one before.
        host: The name of the rank's machine.
        step: The step that the rank is making, or has last made.
        phase: What the rank is doing, such as "forward".
        idle_s: The time since the rank last made progress.
        waiting: Whether the rank seems to be waiting for other ranks.
        place: The line of code that the rank is at. While the rank makes progress, this is a placeholder text.
        gpu_hangs: Whether the rank's GPU has work left, and is known not to be inside a collective call. The hang
            detector also sets this field for a GPU whose `gpu_marks` lag behind those of the other GPUs.
        samples: The effective number of observations from which `wait_fraction` is estimated.
        wait_fraction: The fraction of its recent steps' time that the rank spent in collective calls.
        gpu_marks: How many marks, which are numbered CUDA events, the rank's GPU has passed; see `gpu.py`. It is None
            unless the GPU has work left and the rank is about to time out.
    """

    serial: int
    host: str
    step: int
    phase: str
    idle_s: float
    waiting: bool
    place: str
    gpu_hangs: bool = False
    samples: int = 0
    wait_fraction: float = 0.0
    gpu_marks: int | None = None
