"""Where a process stands: the user's line in a stack, and the stack of a process that cannot answer."""

import contextlib
import ctypes
import linecache
import os
import re
import signal
import sysconfig
import time
import traceback
from pathlib import Path
from types import FrameType
from typing import NamedTuple

# faulthandler dumps the stack on this signal. Schedulers do not send it, and by default it is ignored.
DUMP_SIGNAL = signal.SIGURG

_HARNESS = str(Path(__file__).parents[2]) + os.sep
_LIBRARIES = re.compile(r"/(site|dist)-packages/(torch|fairscale|hydra|omegaconf)/")
_WAITS = re.compile(
    r"/torch/(distributed|nn/parallel|autograd|cuda)/|/fairscale/"
    r"|/harness/(distributed|engines|compat|training/(step|stats|validation|buffers))"
)
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line} in {self.function}" + (f": {source}" if source else "")


def of_frame(frame: FrameType | None) -> list[Frame]:
    """A live stack, outermost first."""
    return [Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_stack(frame)][::-1]


def of_error(error: BaseException) -> list[Frame]:
    return [Frame(f.f_code.co_filename, line, f.f_code.co_name) for f, line in traceback.walk_tb(error.__traceback__)]


def user_frames(stack: list[Frame]) -> list[Frame]:
    """The frames of the user's own code; failing that, of other packages; failing that, of the harness."""
    entry = max(
        (i for i, frame in enumerate(stack) if frame.file == _HARNESS + "distributed/launch/rank.py"), default=-1
    )
    stack = stack[entry + 1 :]  # a forked rank inherits the launcher's frames
    ours = [f for f in stack if f.file.startswith(_HARNESS) and not f.file.startswith(_HARNESS + "models")]
    others = [f for f in stack if f not in ours and not _LIBRARIES.search(f.file) and not _is_standard(f.file)]
    own = [f for f in others if "-packages/" not in f.file]
    return own or others or [f for f in ours if "/distributed/" not in f.file] or stack


def _is_standard(file: str) -> bool:
    return file.startswith("<") or (file.startswith(sysconfig.get_path("stdlib")) and "-packages/" not in file)


def place(stack: list[Frame]) -> str:
    frames = user_frames(stack)
    return str(frames[-1]) if frames else "an unknown line"


def is_waiting(stack: list[Frame]) -> bool:
    """Whether the stack ends in code that blocks on other ranks."""
    return bool(stack) and _WAITS.search(stack[-1].file) is not None


def of_process(pid: int, dump_file: Path) -> list[Frame]:
    """The main thread's stack in a rank or loader worker, even one that is frozen or holds the GIL."""
    text = ""
    with contextlib.suppress(OSError), dump_file.open(errors="replace") as file:
        file.seek(0, os.SEEK_END)
        # To the main thread, where possible: a frozen one would run on while another thread took the signal.
        to_thread = getattr(ctypes.CDLL(None), "tgkill", None)
        to_thread(pid, pid, DUMP_SIGNAL) if to_thread else os.kill(pid, DUMP_SIGNAL)
        os.kill(pid, signal.SIGCONT)
        for _ in range(20):
            time.sleep(0.05)
            more = file.read()
            if text and not more:
                break
            text += more
    return _last_dumped(text)


def of_fatal_error(log_file: Path) -> list[Frame]:
    """The main thread's stack at a segmentation fault or abort, from the end of the rank's log."""
    with contextlib.suppress(OSError), log_file.open("rb") as file:
        file.seek(max(0, log_file.stat().st_size - 100_000))
        return _last_dumped(file.read().decode(errors="replace").partition("Fatal Python error")[2])
    return []


def _last_dumped(text: str) -> list[Frame]:
    main_thread = text.rpartition("(most recent call first):")[2]  # faulthandler prints it last
    return [Frame(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(main_thread)][::-1]
