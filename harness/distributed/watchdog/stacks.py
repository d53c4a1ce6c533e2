"""Where a process stands: the user's line in a stack, and the stack of a process that cannot answer."""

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

from harness import pulse
from harness.compat.interpreter import collection_paused, thread_frames

# faulthandler dumps the stack on this signal. Schedulers do not send it, and by default it is ignored.
DUMP_SIGNAL = signal.SIGURG
RANK_ENTRY = "run_rank"  # the outermost function of a rank's process

# A stack that ends in one of these packages is inside a collective call. Ours are marked by pulse.waits_for_ranks.
COLLECTIVE_PACKAGES = ("torch.distributed", "torch.nn.parallel", "fairscale")
# A stack that ends in one of these may be too: backward reduces gradients, and a wait for the GPU may be for NCCL.
MAYBE_COLLECTIVE_PACKAGES = ("torch.autograd", "torch.cuda")

_HARNESS = str(Path(pulse.__file__).parent) + os.sep
_LIBRARIES = re.compile(r"/(site|dist)-packages/(torch|fairscale|hydra|omegaconf)/")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class Frame(NamedTuple):
    """One line of a stack. A dumped stack does not tell the module."""

    file: str
    line: int
    function: str
    module: str = ""

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line} in {self.function}" + (f": {source}" if source else "")

    def is_in(self, *packages: str) -> bool:
        """Whether the frame's module is one of these, or lies below one."""
        return any(self.module == package or self.module.startswith(package + ".") for package in packages)


def _frames(walked: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    return [Frame(f.f_code.co_filename, line, f.f_code.co_name, f.f_globals.get("__name__", "")) for f, line in walked]


def of_frame(frame: FrameType | None) -> list[Frame]:
    """A live stack, outermost first."""
    return _frames(traceback.walk_stack(frame))[::-1]


def of_error(error: BaseException) -> list[Frame]:
    """The stack that raised the error, outermost first."""
    return _frames(traceback.walk_tb(error.__traceback__))


def of_threads() -> dict[int, list[Frame]]:
    """Every thread's stack, by its id."""
    # In Python 3.11, a collection that starts while another thread's frames are read can deadlock or crash.
    with collection_paused():
        return {ident: of_frame(top) for ident, top in thread_frames().items()}


def of_main_thread(threads: dict[int, list[Frame]]) -> list[Frame]:
    """The main thread's stack among `of_threads`, continued into the thread on which torch runs a CUDA backward."""
    stack = threads[threading.main_thread().ident or 0]
    if stack and stack[-1].is_in("torch.autograd"):
        ours = {thread.ident for thread in threading.enumerate() if not thread.name.startswith("Dummy")}
        return stack + [frame for ident, other in threads.items() if ident not in ours for frame in other]
    return stack


def user_frames(stack: list[Frame]) -> list[Frame]:
    """The frames of the user's own code; failing that, of other packages; failing that, of the harness."""
    ours = {f for f in stack if f.file.startswith(_HARNESS) and not f.file.startswith(_HARNESS + "models")}
    entry = max((i for i, frame in enumerate(stack) if frame in ours and frame.function == RANK_ENTRY), default=-1)
    stack = stack[entry + 1 :]  # a forked rank inherits the launcher's frames
    others = [f for f in stack if f not in ours and not _LIBRARIES.search(f.file) and not _is_standard(f.file)]
    own = [f for f in others if "-packages/" not in f.file]
    return own or others or [f for f in stack if f in ours and not f.is_in("harness.distributed")] or stack


def is_users_file(file: str | None) -> bool:
    """Whether a source file belongs neither to Python, nor to an installed package, nor to the harness."""
    return bool(file and not (_is_standard(file) or "-packages/" in file or file.startswith(_HARNESS)))


def _is_standard(file: str) -> bool:
    return file.startswith("<") or (file.startswith(sysconfig.get_path("stdlib")) and "-packages/" not in file)


def place(stack: list[Frame]) -> str:
    """The one line of a stack that its user would want to see."""
    frames = user_frames(stack)
    return str(frames[-1]) if frames else "an unknown line"


def is_in_collective(stack: list[Frame]) -> bool:
    """Whether the stack ends in code that blocks on other ranks."""
    return any(
        top.is_in(*COLLECTIVE_PACKAGES) or pulse.is_marked_as_waiting(top.file, top.function) for top in stack[-1:]
    )


def may_be_waiting(stack: list[Frame]) -> bool:
    """Whether a rank that has stalled with this stack could be waiting for another, and so is not to blame."""
    return is_in_collective(stack) or any(top.is_in(*MAYBE_COLLECTIVE_PACKAGES) for top in stack[-1:])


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
    return _last_dumped(end_of_log(log_file).partition("Fatal Python error")[2])


def end_of_log(log_file: Path) -> str:
    """The last that a rank has printed. Empty if its log cannot be read."""
    with contextlib.suppress(OSError), log_file.open("rb") as file:
        file.seek(max(0, log_file.stat().st_size - 100_000))
        return file.read().decode(errors="replace")
    return ""


def _last_dumped(text: str) -> list[Frame]:
    main_thread = text.rpartition("(most recent call first):")[2]  # faulthandler prints it last
    return [Frame(file, int(line), name) for file, line, name in _DUMPED_FRAME.findall(main_thread)][::-1]


def users_line() -> str:
    """The line of the user's code that led to this call."""
    return place(of_frame(inspect.currentframe()))
