"""Records what this rank is doing, so that the watchdog can tell slow work from a hang and say where a rank hung.

The main thread reports its step, its phase and its progress through these functions. The heartbeat thread
(`distributed/watchdog/heartbeat.py`) reads those reports. A *phase* is a short name for the current work, such as
"forward" or "load".
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class Activity(NamedTuple):
    """A rank's step and phase, and a counter that rises whenever it makes progress."""

    step: int
    phase: str
    progress: int


@dataclass
class _State:
    step: int = 0
    phase: str = "setup"
    progress: int = 0
    mirror: Any = None  # see `mirror_to`
    # The latest actions passed to `announce`, each with its number. In a healthy job, all ranks have the same action
    # under the same number.
    actions: deque[tuple[int, str]] = field(default_factory=lambda: deque([(0, "start")], maxlen=4096))


_state = _State()
_waiting_functions: set[tuple[str, str]] = set()  # the file and name of each function marked `waits_for_ranks`


def heartbeat() -> None:
    """Tell the watchdog that this rank is making progress. Call it inside long computations of your own."""
    _state.progress += 1


def read() -> Activity:
    """Return this rank's current activity. Any thread may call this."""
    return Activity(_state.step, _state.phase, _state.progress)


def set_step(step: int) -> None:
    """Record `step` as the step that the rank is making, or has last made."""
    _state.step = step


def set_phase(name: str) -> None:
    """Record `name`, such as "forward", as what the rank does from now on. This also counts as progress."""
    _state.phase = name
    heartbeat()
    if _state.mirror is not None:
        _state.mirror.value = f"{_state.step} {name}".encode()[: len(_state.mirror) - 1]


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Set the phase to `name` inside the block.

    If the block raises, the outer phase is not restored, so that the error report can name the phase that failed.
    """
    outer = _state.phase
    set_phase(name)
    yield
    set_phase(outer)


def mirror_to(shared_bytes: Any) -> None:
    """Copy the step and phase into the shared array `shared_bytes` at each change of phase.

    The supervisor, which is the process that started this rank, can read the array even after the rank has died.
    """
    _state.mirror = shared_bytes


def read_mirror(shared_bytes: Any) -> tuple[int, str]:
    """Return the step and phase that a rank last wrote to `shared_bytes`, the array that it gave to `mirror_to`."""
    step, _, name = shared_bytes.value.decode(errors="replace").partition(" ")
    return int(step) if step.isdigit() else 0, name or "start"


def announce(action: str) -> int:
    """Record that this rank enters a collective operation, and return the operation's number. Nothing is sent.

    `action` is a verb phrase, such as "save". If the ranks enter different operations, the error message uses that
    phrase, as in "rank 1 went to save".
    """
    number = _state.actions[-1][0] + 1
    _state.actions.append((number, action))
    heartbeat()
    return number


def action_at(number: int) -> str | None:
    """Return the action that this rank announced under `number`.

    Return None if the rank has not reached that number yet, or if the action is too old to be still on record.
    """
    actions = list(_state.actions)
    return actions[number - actions[0][0]][1] if actions[0][0] <= number <= actions[-1][0] else None


def waits_for_ranks(function: Function) -> Function:
    """Mark `function` as one that blocks in native code until other ranks arrive, and return it unchanged.

    When a job stalls, the watchdog uses the mark to tell the stuck rank from the ranks that wait for it. A rank counts
    as waiting if its innermost Python frame is a marked function, or lies in one of the libraries that
    `watchdog.stacks` lists. The mark costs nothing when the function is called.
    """
    _waiting_functions.add((function.__code__.co_filename, function.__code__.co_name))
    return function


def is_marked_as_waiting(file: str, function: str) -> bool:
    """Return whether the function named `function` in the source file `file` is marked `waits_for_ranks`."""
    return (file, function) in _waiting_functions
