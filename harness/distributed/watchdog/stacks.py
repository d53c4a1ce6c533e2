"""Reads stacks, to find the user's line in them and to tell whether a rank is waiting for other ranks.

The stack of a process that is frozen or has crashed is read from what faulthandler writes to the rank's log.
"""

import contextlib
import ctypes
import inspect
import linecache
import os
import re
import signal
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

from harness import liveness
from harness.compat.interpreter import collection_paused, thread_frames

# faulthandler dumps the stack on this signal. Job schedulers do not send SIGURG, and a process without a handler
# ignores it.
DUMP_SIGNAL = signal.SIGURG
RANK_ENTRY = "run_rank"  # the outermost function of a rank's process

# A stack that ends in one of these packages is inside a collective call. The harness's own blocking functions are
# marked with `liveness.waits_for_ranks` instead.
COLLECTIVE_PACKAGES = ("torch.distributed", "torch.nn.parallel", "fairscale")
# A stack that ends in one of these packages may be inside a collective call. A backward pass reduces gradients, and a
# wait for the GPU may be a wait for NCCL.
MAYBE_COLLECTIVE_PACKAGES = ("torch.autograd", "torch.cuda")

# These modules only forward the call of an operator, such as one of DTensor's collectives. `is_in_collective` skips
# their frames, and looks at the calling frame instead.
_PASSING_ON = ("torch._ops", "torch._library", "harness.engines.native.watch")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_HARNESS = str(Path(liveness.__file__).parent) + os.sep
_LIBRARIES = re.compile(r"/(site|dist)-packages/(torch|fairscale|hydra|omegaconf)/")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class Frame(NamedTuple):
    """One line of a stack. `module` is empty in a stack that faulthandler dumped."""

    file: str
    line: int
    function: str
    module: str = ""

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line} in {self.function}" + (f": {source}" if source else "")

    def is_in(self, *packages: str) -> bool:
        """Return whether the frame's module is one of `packages`, or lies below one of them."""
        return any(f"{self.module}.".startswith(f"{package}.") for package in packages)


def _frames(walked: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    return [Frame(f.f_code.co_filename, line, f.f_code.co_name, f.f_globals.get("__name__", "")) for f, line in walked]


def of_frame(frame: FrameType | None) -> list[Frame]:
    """Return the live stack that ends in `frame`, outermost first."""
    return _frames(traceback.walk_stack(frame))[::-1]


def of_error(error: BaseException) -> list[Frame]:
    """Return the stack that raised `error`, outermost first."""
    return _frames(traceback.walk_tb(error.__traceback__))


def of_threads() -> dict[int, list[Frame]]:
    """Return every thread's stack, keyed by the thread's id."""
    # In Python 3.11, a garbage collection that starts while another thread's frames are read can deadlock or crash.
    with collection_paused():
        return {ident: of_frame(top) for ident, top in thread_frames().items()}


def of_main_thread(threads: dict[int, list[Frame]]) -> list[Frame]:
    """Return the main thread's stack from `threads`, a result of `of_threads`.

    torch runs a CUDA backward on a native thread of its own. During a backward, that thread's frames are appended.
    """
    stack = threads[threading.main_thread().ident or 0]
    if stack and stack[-1].is_in("torch.autograd"):
        python_threads = {thread.ident for thread in threading.enumerate() if not thread.name.startswith("Dummy")}
        return stack + [frame for ident, other in threads.items() if ident not in python_threads for frame in other]
    return stack


def user_frames(stack: list[Frame]) -> list[Frame]:
    """Return the frames of `stack` that are most useful to the user.

    The result is the frames of the user's own code. If there are none, it is the frames of packages other than torch,
    fairscale, Hydra and OmegaConf. The next choice is the harness's frames outside `harness.distributed`, and the last
    choice is the whole stack.
    """
    internal = {f for f in stack if f.file.startswith(_HARNESS) and not f.file.startswith(_HARNESS + "models")}
    entry = max((i for i, frame in enumerate(stack) if frame in internal and frame.function == RANK_ENTRY), default=-1)
    stack = stack[entry + 1 :]  # a forked rank inherits the launcher's frames
    external = [f for f in stack if f not in internal and not _LIBRARIES.search(f.file) and not _is_standard(f.file)]
    users = [f for f in external if "-packages/" not in f.file]
    return users or external or [f for f in stack if f in internal and not f.is_in("harness.distributed")] or stack


def is_users_file(file: str | None) -> bool:
    """Return whether the source `file` belongs neither to Python, nor to an installed package, nor to the harness."""
    return bool(file and not (_is_standard(file) or "-packages/" in file or file.startswith(_HARNESS)))


def _is_standard(file: str) -> bool:
    return file.startswith("<") or (file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file)


def place(stack: list[Frame]) -> str:
    """Return the one line of `stack` to show to the user: the innermost of its `user_frames`."""
    frames = user_frames(stack)
    return str(frames[-1]) if frames else "an unknown line"


def is_in_collective(stack: list[Frame]) -> bool:
    """Return whether `stack` ends in code that blocks until other ranks arrive."""
    last = next((frame for frame in reversed(stack) if not frame.is_in(*_PASSING_ON)), None)
    return last is not None and (
        last.is_in(*COLLECTIVE_PACKAGES) or liveness.is_marked_as_waiting(last.file, last.function)
    )


def may_be_waiting(stack: list[Frame]) -> bool:
    """Return whether a rank that has stalled with `stack` could be waiting for another rank, and so is not to blame."""
    return is_in_collective(stack) or bool(stack and stack[-1].is_in(*MAYBE_COLLECTIVE_PACKAGES))


def of_process(pid: int, dump_file: Path) -> list[Frame]:
    """Return the main thread's stack in the rank or DataLoader worker with the process id `pid`.

    A signal makes faulthandler in that process append the stack to `dump_file`. This works even if the process is
    frozen, or if one of its threads never releases the GIL. The process also gets SIGCONT, in case it was stopped.
    """
    text = ""
    with contextlib.suppress(OSError), dump_file.open(errors="replace") as file:
        file.seek(0, os.SEEK_END)
        # Send the signal to the main thread where possible. With `os.kill`, another thread may write the dump. If the
        # process was stopped, its main thread then runs on after SIGCONT, and the dump shows a later line than the one
        # at which it had stopped.
        if tgkill := getattr(ctypes.CDLL(None), "tgkill", None):
            tgkill(pid, pid, DUMP_SIGNAL)
        else:
            os.kill(pid, DUMP_SIGNAL)
        os.kill(pid, signal.SIGCONT)
        for _ in range(20):
            time.sleep(0.05)
            more = file.read()
            if text and not more:
                break
            text += more
    return _last_dumped(text)


def of_fatal_error(log_file: Path) -> list[Frame]:
    """Return the main thread's stack at a segmentation fault or an abort, from the end of the rank's `log_file`."""
    return _last_dumped(end_of_log(log_file).partition("Fatal Python error")[2])


def end_of_log(log_file: Path) -> str:
    """Return the last 100 kB of a rank's `log_file`, or "" if the file cannot be read."""
    with contextlib.suppress(OSError), log_file.open("rb") as file:
        file.seek(max(0, log_file.stat().st_size - 100_000))
        return file.read().decode(errors="replace")
    return ""


def _last_dumped(text: str) -> list[Frame]:
    """Parse the main thread's stack from faulthandler's last dump in `text`, outermost first."""
    main_thread = text.rpartition("(most recent call first):")[2]  # faulthandler prints the main thread last
    return [Frame(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(main_thread)][::-1]


def users_line() -> str:
    """Return the line of the user's code that led to this call."""
    return place(of_frame(inspect.currentframe()))
