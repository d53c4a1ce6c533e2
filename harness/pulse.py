"""What this rank is doing, for the watchdog. The main thread reports through these functions; the state is private."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Reading(NamedTuple):
    """A rank's step and phase, and a counter that rises whenever it makes progress."""

    step: int
    phase: str
    progress: int


@dataclass
class _Pulse:
    step: int = 0
    phase: str = "setup"
    progress: int = 0
    mirror: Any = None
    # The latest collective operations, numbered. Healthy ranks all have the same action at the same number.
    actions: deque[tuple[int, str]] = field(default_factory=lambda: deque([(0, "start")], maxlen=4096))


_pulse = _Pulse()
_waiting_functions: set[tuple[str, str]] = set()


def heartbeat() -> None:
    """Tell the watchdog that this rank is making progress. Call it inside long computations of your own."""
    _pulse.progress += 1


def read() -> Reading:
    """Where the rank stands. Any thread may call it."""
    return Reading(_pulse.step, _pulse.phase, _pulse.progress)


def set_step(step: int) -> None:
    """Name the step that the rank is making, or has last made."""
    _pulse.step = step


def set_phase(name: str) -> None:
    """Name what the rank does from now on."""
    _pulse.phase = name
    heartbeat()
    if _pulse.mirror is not None:
        _pulse.mirror.value = f"{_pulse.step} {name}".encode()[: len(_pulse.mirror) - 1]


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Name what the block does. After an exception the name stays, for the report."""
    outer = _pulse.phase
    set_phase(name)
    yield
    set_phase(outer)


def mirror_to(shared_bytes: Any) -> None:
    """Keep the step and phase in shared memory too, where a supervisor can read them after the rank has died."""
    _pulse.mirror = shared_bytes


def read_mirror(shared_bytes: Any) -> tuple[int, str]:
    """The step and phase that a rank last wrote to its mirror."""
    step, _, name = shared_bytes.value.decode(errors="replace").partition(" ")
    return int(step) if step.isdigit() else 0, name or "start"


def announce(action: str) -> int:
    """Record that this rank enters a collective operation, and return its number. Sends nothing.

    `action` completes the sentence "rank 1 went to ...".
    """
    number = _pulse.actions[-1][0] + 1
    _pulse.actions.append((number, action))
    heartbeat()
    return number


def action_at(number: int) -> str | None:
    """What this rank announced under that number. None if it has not got there yet, or did so long ago."""
    actions = list(_pulse.actions)
    return actions[number - actions[0][0]][1] if actions[0][0] <= number <= actions[-1][0] else None


def waits_for_ranks(function: Function) -> Function:
    """Mark a function that itself blocks in native code until other ranks arrive.

    The watchdog blames a stalled rank unless its innermost Python frame is such a function, or lies in one of the
    libraries that `watchdog.stacks` lists. The mark costs nothing when the function is called.
    """
    _waiting_functions.add((function.__code__.co_filename, function.__code__.co_name))
    return function


def is_marked_as_waiting(file: str, function: str) -> bool:
    """Whether that function has the mark `waits_for_ranks`."""
    return (file, function) in _waiting_functions
